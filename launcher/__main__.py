"""The entry point of `python -m launcher`."""

import atexit
import gc

# A command spends most of its time on imports. Those objects all stay alive, so garbage collection is wasted on them.
gc.set_threshold(200_000)
atexit.register(gc.freeze)

from launcher.cli import main  # noqa: E402

main(prog_name="python -m launcher")
