"""Checks `agent` at submission, by parsing its file. The file is not run."""

import ast

from trainer.config import Config
from trainer.core.errors import UserError
from trainer.data.remarks import Taken
from trainer.environments import specs
from trainer.environments.check import Function, definition, parameters, required
from trainer.environments.specs import Source

ACCESS = ("base_url", "api_key")
# The arguments that an agent can get from any row.
ALWAYS_GIVEN = {*ACCESS, "model", "seed", "messages", "prompt", "ground_truth", "data_source", "extra_info"}


def check(config: Config) -> None:
    """Raise UserError for the first mistake in an agent that is a function."""
    if not (target := specs.agent_target(config)):
        return
    if isinstance(definition(target)[1], ast.ClassDef):
        raise target.error("is a class; name a function, or give it as `environment`")
    if not (function := _function(config, specs.unchanged)):
        return
    for parameter in function.args.posonlyargs:
        raise target.error(f"takes `{parameter.arg}` only by position, but is called by keyword; remove the `/`")
    taken = taken_columns(config)
    for name in ACCESS:
        if not taken.has(name):
            raise target.error(f"does not take `{name}`, so it cannot reach the policy; add that parameter")
    for key in ("system_prompt", "prompt_template"):
        if getattr(config.data, key) and not taken.has("messages"):
            raise UserError(f"data.{key}: has no effect, because the agent does not take `messages`; remove it")
    returns = [node for node in ast.walk(function) if isinstance(node, ast.Return) and node.value]
    if not returns and config.scores and not config.calls_reward:
        raise target.error("returns nothing, so nothing gives a reward; return the reward, or set reward")


def required_columns(config: Config, source: Source) -> set[str]:
    """Return the agent's parameters that a row must have, as columns or as entries of `extra_info`."""
    function = _function(config, source)
    return set(required(function, skipped=0)) - ALWAYS_GIVEN if function else set()


def taken_columns(config: Config, source: Source = specs.unchanged) -> Taken:
    """Return the columns that the agent gets. A command gets all, and so may a function with a decorator."""
    if not (function := _function(config, source)):
        return Taken(frozenset(), True)
    return Taken(frozenset(each.arg for each in parameters(function)), bool(function.args.kwarg))


def _function(config: Config, source: Source) -> Function | None:
    target = specs.agent_target(config, source)
    node = definition(target)[1] if target else None
    return node if isinstance(node, Function) and not node.decorator_list else None
