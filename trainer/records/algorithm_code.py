"""Finds the user's own loss and advantage function, and checks them at submission by parsing their files."""

import ast
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from trainer.config import AlgorithmConfig
from trainer.core.errors import UserError
from trainer.core.schema import suggest
from trainer.environments import check as parsing
from trainer.environments.specs import Source, Target, unchanged

# The arguments that each function is offered, by its setting.
ARGUMENTS = {
    "loss": ("logprobs", "old_logprobs", "advantages", "entropy", "rollout_logprobs", "reference_logprobs"),
    "advantage": ("rewards", "lengths", "truncated"),
}


def targets(settings: AlgorithmConfig, source: Source = unchanged) -> dict[str, Target]:
    """Return the user's functions, under `loss` and `advantage`. `source` maps a file to the copy to read."""
    specs = {"loss": settings.loss if settings.custom_loss else None, "advantage": settings.advantage}
    return {
        key: Target(f"algorithm.{key}={spec}", spec.rpartition(":")[2], source(Path(spec.rpartition(":")[0])))
        for key, spec in specs.items()
        if spec
    }


def check(settings: AlgorithmConfig) -> None:
    """Raise UserError if a function is missing, or could not be called with the arguments that it will be offered."""
    for key, target in targets(settings).items():
        extra = getattr(settings, f"{key}_kwargs")
        for name in extra.keys() & ARGUMENTS[key]:
            raise UserError(f"algorithm.{key}_kwargs.{name}={extra[name]}: is filled in for each call; remove it")
        node = parsing.definition(target)[1]
        if node is None or node.decorator_list:  # only the job can tell
            continue
        if not isinstance(node, parsing.Function):
            raise target.error("is a class; name a function")
        if key == "loss":
            _check_loss(target, node, settings)
        _check_parameters(target, node, ARGUMENTS[key], extra, f"algorithm.{key}_kwargs")


def _check_loss(target: Target, function: parsing.Function, settings: AlgorithmConfig) -> None:
    if isinstance(function, ast.AsyncFunctionDef):
        raise target.error("is `async`, but a loss runs inside the forward pass; make it a plain function")
    if "reference_logprobs" in parsing.required(function, skipped=0) and not settings.needs_reference:
        raise target.error("needs `reference_logprobs`; add algorithm.keep_reference=true")


def _check_parameters(
    target: Target, function: parsing.Function, offered: Collection[str], extra: Mapping[str, Any], extra_key: str
) -> None:
    for parameter in function.args.posonlyargs:
        raise target.error(f"takes `{parameter.arg}` only by position, but is called by keyword; remove the `/`")
    names = [each.arg for each in parsing.parameters(function)]
    for name, value in extra.items():
        if name not in names and not function.args.kwarg:
            remedy = suggest(name, set(names) - set(offered)) or "remove it"
            raise UserError(f"{extra_key}.{name}={value}: {target.name} does not take it; {remedy}")
    for name in parsing.required(function, skipped=0):
        if name not in offered and name not in extra:
            raise target.error(
                f"needs `{name}`, but is offered only {', '.join(offered)}; rename it, or add {extra_key}.{name}=VALUE"
            )
