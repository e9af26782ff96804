"""Calls a user's loss and a user's advantage function. They need tensors, so they run in the rank's own process."""

import contextlib
import math
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainer.algorithms.advantages import Outcome
from trainer.algorithms.losses import LossInputs, LossOutput
from trainer.core.errors import UserError
from trainer.environments import calls
from trainer.environments.modules import Modules
from trainer.environments.specs import Target
from trainer.rewards import faults

MODULES = Modules()  # one for the process, so that it keeps apart equally named modules of different folders


class UserFunction:
    """A function from a user's file. Its errors end the run, because another attempt would only repeat them."""

    def __init__(self, target: Target, extra: Mapping[str, Any]) -> None:
        """`extra` holds the keyword arguments that the settings add to each call."""
        self._target, self._extra = target, extra
        path = list(sys.path)
        with contextlib.chdir(Path.cwd()):  # loading may enter the run's copy of the user's folder
            self._function, self._folder = MODULES.load(target)
        # From now on the user's folder comes last, so that its files hide no module that the engines import later.
        sys.path[:] = dict.fromkeys(path + sys.path)

    def __call__(self, **arguments: Any) -> Any:
        try:
            return calls.call(self._function, {**arguments, **self._extra})
        except torch.OutOfMemoryError:
            raise
        except (Exception, SystemExit) as error:
            raise self.error(f"raised {faults.describe(error, self._folder, 'it')}") from error

    def error(self, problem: str) -> UserError:
        return self._target.error(f"{problem}; fix the file, then resume with --refresh-code")


def loss(inputs: LossInputs, function: UserFunction) -> LossOutput:
    """Call a user's loss on each sample of a micro-batch."""
    whole = {name: getattr(inputs, name) for name in ("logprobs", "old_logprobs", "advantages", "entropy")}
    whole |= {name: column for name, column in inputs.columns.items() if name.endswith("_logprobs")}
    per_token, metrics = [], defaultdict[str, list[Tensor]](list)
    for parts in zip(*(values.split(list(inputs.lengths)) for values in whole.values()), strict=True):
        # The function gets copies, so it may change them in place.
        result = function(**{name: part.clone() for name, part in zip(whole, parts, strict=True)})
        values, reported = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        if not (isinstance(values, Tensor) and values.shape == parts[0].shape):
            found = f"a tensor of shape {list(values.shape)}" if isinstance(values, Tensor) else f"{values!r:.60}"
            raise function.error(
                f"returned {found} for a sample of {len(parts[0])} token(s), but must return a tensor with the loss of "
                "each token, which algorithm.average then averages"
            )
        per_token.append(values.to(inputs.logprobs.device))
        for name, entries in _metrics(reported, function).items():
            metrics[name].append(entries.to(inputs.logprobs.device))
    # The backward pass must reach the model even if the function has returned constants.
    return torch.cat(per_token) + 0 * inputs.logprobs, {name: torch.cat(each) for name, each in metrics.items()}


def _metrics(reported: Any, function: UserFunction) -> dict[str, Tensor]:
    try:
        return {f"loss/{name}": torch.as_tensor(value).detach().double().flatten() for name, value in reported.items()}
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise function.error(
            f"returned {reported!r:.80} after the loss, where a dict of numbers or tensors is expected"
        ) from None


def advantages(outcomes: Sequence[Outcome], function: UserFunction) -> list[float]:
    """Call a user's advantage function on those of a group's responses that have a reward, if there are two or more."""
    scored = [each for each in outcomes if each.reward is not None]
    if len(scored) < 2:
        return [0.0] * len(outcomes)
    result = function(
        rewards=torch.tensor([each.reward for each in scored], dtype=torch.float64, device="cpu"),
        lengths=torch.tensor([each.length for each in scored], device="cpu"),
        truncated=torch.tensor([each.truncated for each in scored], device="cpu"),
    )
    try:
        values = [float(value) for value in result]
    except (TypeError, ValueError, RuntimeError):
        values = []
    if len(values) != len(scored) or not all(map(math.isfinite, values)):
        raise function.error(
            f"returned {result!r:.120} for the rewards {[each.reward for each in scored]!r:.120}, but must return one "
            "finite number for each reward"
        )
    remaining = iter(values)
    return [0.0 if each.reward is None else next(remaining) for each in outcomes]
