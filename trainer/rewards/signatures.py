"""The arguments of a reward function, which scores either one response or a whole group."""

import ast
import contextlib
import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self

ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
GROUP_ARGUMENTS = ("data_sources", "solution_strs", "ground_truths", "extra_infos")  # of verl's batch reward manager
MESSAGES = "messages"  # the prompt, which a function gets only if it requires it


@dataclass(frozen=True)
class Signature:
    """How a reward function is called. The default is for one whose parameters are not known."""

    named: frozenset[str] = frozenset()  # the parameters that can be given by keyword
    required: tuple[str, ...] = ()
    takes_any: bool = True
    is_async: bool = False

    @classmethod
    def of(cls, function: Callable[..., Any]) -> Self:
        is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        with contextlib.suppress(TypeError, ValueError):
            every = inspect.signature(function).parameters.values()
            named = [each for each in every if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
            required = tuple(each.name for each in named if each.default is each.empty)
            takes_any = any(each.kind is each.VAR_KEYWORD for each in every)
            return cls(frozenset(each.name for each in named), required, takes_any, is_async)
        return cls(is_async=is_async)

    @classmethod
    def parsed(cls, function: ast.FunctionDef | ast.AsyncFunctionDef) -> Self:
        arguments = function.args
        positional = arguments.posonlyargs + arguments.args
        required = positional[: len(positional) - len(arguments.defaults)]
        required += [each for each, value in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True) if not value]
        named = frozenset(each.arg for each in arguments.args + arguments.kwonlyargs)
        is_async = isinstance(function, ast.AsyncFunctionDef)
        return cls(named, tuple(each.arg for each in required), bool(arguments.kwarg), is_async)

    @property
    def takes_group(self) -> bool:
        return "solution_strs" in self.named and "solution_str" not in self.named

    def select(self, arguments: Mapping[str, Any], messages: Any) -> dict[str, Any]:
        """Return what the function is called with. One for groups takes only those of the four lists that it names."""
        unwanted = () if self.takes_any or not self.takes_group else set(GROUP_ARGUMENTS) - self.named
        selected = {name: value for name, value in arguments.items() if name not in unwanted}
        return {MESSAGES: messages} | selected if MESSAGES in self.required else selected

    def problem(self, extra: Collection[str]) -> str | None:
        """Return why the function cannot be called with the `reward_kwargs` named in `extra`, if it cannot."""
        offered = (*(GROUP_ARGUMENTS if self.takes_group else ARGUMENTS), *extra)
        given = self.select(dict.fromkeys(offered), None)
        unfilled = [name for name in self.required if name not in self.named.intersection(given)]
        unwanted = [] if self.takes_any else [name for name in given if name not in self.named]
        if not (unfilled or unwanted):
            return None
        problem = f"needs `{unfilled[0]}`" if unfilled else f"does not take `{unwanted[0]}`"
        return (
            f"{problem}; it is called with the keyword arguments ({', '.join(offered)}), so change its signature or "
            "reward_kwargs"
        )
