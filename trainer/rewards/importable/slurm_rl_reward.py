"""Loads the user's reward file in place of this module. `trainer.rewards.load` names the file.

Pickle finds a function by its module's name. So the reward needs a name that any child process can import, whatever its
file is called. A child may have the reward's folder first in its path, and so this imports nothing of `trainer`.
"""

import importlib.util
import os
import sys

spec = importlib.util.spec_from_file_location(__name__, os.environ["RL_REWARD_SOURCE"])
assert spec and spec.loader
module = sys.modules[__name__] = importlib.util.module_from_spec(spec)
module.__file__ = os.environ["RL_REWARD_FILE"]
spec.loader.exec_module(module)
