"""Checks `environment` and `tools` at submission, by parsing their files. The files are not run.

Where a base class from another file or a decorator hides the facts, nothing is reported. The job then checks them.
"""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from trainer.config import Config
from trainer.core.errors import UserError
from trainer.core.schema import suggest
from trainer.data.remarks import Taken
from trainer.environments import specs
from trainer.environments.specs import CONSTRUCTOR_ARGUMENTS, NOT_TOOLS, Source, Target
from trainer.rewards import may_bind

Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = Function | ast.ClassDef
# The arguments that `reset` can get from any row.
ALWAYS_GIVEN = frozenset(("seed", "options", "prompt", "ground_truth", "data_source", "extra_info"))


@dataclass(frozen=True)
class _Class:
    """What a file shows of a class. A member is None unless it is a method without decorators."""

    members: dict[str, Function | None]
    complete: bool  # it can have no other members

    def lacks(self, name: str) -> bool:
        return self.complete and name not in self.members


def check(config: Config) -> None:
    """Raise UserError for the first mistake in the environment or the tools."""
    names: list[tuple[Target, str]] = []
    if target := specs.environment_target(config):
        names += [(target, name) for name in _check_environment(target, config)]
    for target in specs.tool_targets(config):
        names += [(target, name) for name in _check_tool(target)]
    seen = set()
    for target, name in names:
        if name in seen:
            raise target.error(f"is a second tool named `{name}`; rename or remove one of them")
        seen.add(name)


def files(config: Config) -> list[Path]:
    """Return each file that the settings name, and each Python file that a tool configuration names beside it."""
    targets = [specs.environment_target(config), *specs.tool_targets(config)]
    configurations = [Path(spec) for spec in config.tools if specs.is_configuration(spec)]
    return list(dict.fromkeys([*(target.file for target in targets if target and target.file), *configurations]))


def required_columns(config: Config, source: Source = specs.unchanged) -> set[str]:
    """Return the parameters of `reset` that a row must have, as columns or as entries of `extra_info`."""
    reset = _environment(config, source).members.get("reset")
    return set(required(reset)) - ALWAYS_GIVEN if reset else set()


def taken_columns(config: Config, source: Source = specs.unchanged) -> Taken:
    """Return the columns that the environment gets. Where the file does not tell, it may get all."""
    kind = _environment(config, source)
    names, everything = set[str](), False
    for name, whole_row in (("reset", "options"), ("__init__", "extras")):
        if method := kind.members.get(name):
            own = {each.arg for each in parameters(method)[1:]}
            everything |= whole_row in own or (name == "reset" and bool(method.args.kwarg))
            names |= own if name == "reset" else set()
        else:
            everything |= not kind.lacks(name)
    return Taken(frozenset(names), everything)


def may_write_prompt(config: Config, source: Source = specs.unchanged) -> bool:
    """Return whether the environment may supply the text of a prompt."""
    kind = _environment(config, source)
    return not (kind.lacks("reset") and kind.lacks("init"))


def takes_text(config: Config) -> bool | None:
    """Return whether the environment has `step`, or None if its file does not tell."""
    kind = _environment(config, specs.unchanged)
    return True if "step" in kind.members else False if kind.complete else None


def verl_tools(config: Config) -> list[Target]:
    """Return the entries of `tools` that are verl's tool classes."""
    targets = specs.tool_targets(config)
    return [each for each in targets if each.module or isinstance(definition(each)[1], ast.ClassDef)]


def _environment(config: Config, source: Source) -> _Class:
    if not (target := specs.environment_target(config, source)):
        return _Class({}, complete=True)
    tree, node = definition(target)
    return _class(tree, node) if isinstance(node, ast.ClassDef) else _Class({}, complete=False)


def _check_environment(target: Target, config: Config) -> Iterator[str]:
    """Check the environment's class, and yield the names of its tools."""
    tree, node = definition(target)
    if isinstance(node, Function) and not node.decorator_list:
        raise target.error("is not a class; name a class, or give a function in `tools`")
    if not isinstance(node, ast.ClassDef):
        return
    kind = _class(tree, node)
    _check_constructor(target, kind, config)
    for name, given in (("step", 1), ("get_reward", 0), ("close", 0)):
        if (method := kind.members.get(name)) and (unfilled := required(method)[given:]):
            gets = "only the reply" if given else "no arguments"
            raise target.error(f"`{name}` needs `{unfilled[0]}`, but gets {gets}; keep that in `reset`")
    if not kind.lacks("step"):
        return
    public = {name: each for name, each in kind.members.items() if name[0] != "_" and name not in NOT_TOOLS}
    if not (public or config.tools):
        raise target.error("has neither `step` nor a public method to be a tool; add one, or set tools")
    if kind.lacks("get_reward") and config.scores and not config.calls_reward:
        raise target.error("has neither `step` nor `get_reward`, so nothing gives a reward; add one, or set reward")
    for name, method in public.items():
        if method:
            _check_hints(target, method, skipped=1)
            yield name


def _check_constructor(target: Target, kind: _Class, config: Config) -> None:
    constructor, given = kind.members.get("__init__"), config.environment_kwargs
    if not (constructor or kind.lacks("__init__")):
        return
    names = [each.arg for each in parameters(constructor)[1:]] if constructor else []
    takes_all = "env_config" in names or (constructor and constructor.args.kwarg)
    for key, value in given.items():
        if key not in names and not takes_all:
            remedy = suggest(key, names) or (f"it takes {', '.join(names)}" if names else "remove it")
            raise UserError(
                f"environment_kwargs.{key}={value}: the constructor of {target.name} does not take it; {remedy}"
            )
    for name in required(constructor) if constructor else []:
        if name not in given and name not in CONSTRUCTOR_ARGUMENTS:
            raise target.error(f"its constructor needs `{name}`; add environment_kwargs.{name}=VALUE")


def _check_tool(target: Target) -> Iterator[str]:
    """Check an entry of `tools`, and yield its name for the model if the file shows it."""
    if target.schema:
        yield target.schema["function"]["name"]
    if not target.file:  # only the job can tell whether a module is installed
        return
    tree, node = definition(target)
    if isinstance(node, ast.ClassDef):
        if _class(tree, node).lacks("execute"):
            raise target.error("is a class without verl's `execute`; name a function, or give it as `environment`")
    elif node and not node.decorator_list:
        if target.module:
            raise target.error("is not a class; name a subclass of BaseTool, or give a function as FILE.py:NAME")
        _check_hints(target, node, skipped=0)
        yield target.name


def _check_hints(target: Target, function: Function, skipped: int) -> None:
    for parameter in function.args.posonlyargs[skipped:]:
        problem = f"takes `{parameter.arg}` only by position, but is called by keyword; remove the `/`"
        raise target.error(f"`{function.name}` {problem}")
    for parameter in parameters(function)[skipped:]:
        if parameter.annotation is None:
            key = parameter.arg
            raise target.error(f"`{function.name}` has no type hint for `{key}`; add one, such as `{key}: str`")


def definition(target: Target) -> tuple[ast.Module, Definition | None]:
    """Return the parsed file, and the target's definition unless the file makes it in some other way."""
    file = target.file
    assert file
    try:
        tree = ast.parse(file.read_bytes(), str(file))
    except OSError as error:
        raise target.error(f"cannot read {file} ({error.strerror}); check the path") from None
    except (SyntaxError, ValueError) as error:
        raise target.error(f"is not valid Python ({error}); fix the file") from None
    if not any(_binds(statement, target.name) for statement in tree.body):
        defined = [node.name for node in tree.body if isinstance(node, Definition)]
        remedy = suggest(target.name, defined) or f"it defines {', '.join(defined) or 'none'}"
        raise target.error(f"{file.name} has no function or class `{target.name}`; {remedy}")
    return tree, _last_definition(tree.body, target.name)


def _binds(statement: ast.AST, name: str) -> bool:
    if isinstance(statement, Definition):
        return statement.name == name
    return may_bind(statement, name) or any(_binds(child, name) for child in ast.iter_child_nodes(statement))


def _last_definition(body: list[ast.stmt], name: str) -> Definition | None:
    last = next((statement for statement in reversed(body) if _binds(statement, name)), None)
    return last if isinstance(last, Definition) else None


def _class(tree: ast.Module, node: ast.ClassDef) -> _Class:
    if node.decorator_list or node.keywords:
        return _Class({}, complete=False)
    members: dict[str, Function | None] = {}
    complete = True
    for statement in node.body:
        if isinstance(statement, Function):
            members[statement.name] = None if statement.decorator_list else statement
        elif isinstance(statement, ast.Assign | ast.AnnAssign) and not isinstance(statement.value, ast.Constant | None):
            stored = (each for each in ast.walk(statement) if isinstance(each, ast.Name))
            members |= {each.id: None for each in stored if isinstance(each.ctx, ast.Store)}
        elif not isinstance(statement, ast.Assign | ast.AnnAssign | ast.Expr | ast.Pass | ast.ClassDef):
            complete = False
    for each in ast.walk(tree):  # as in `Game.step = play`
        if isinstance(each, ast.Attribute) and isinstance(each.ctx, ast.Store) and ast.unparse(each.value) == node.name:
            members[each.attr] = None
    bases = [ast.unparse(base) for base in node.bases if ast.unparse(base) != "object"]
    parent = _last_definition(tree.body[: tree.body.index(node)], bases[0]) if len(bases) == 1 else None
    if complete and isinstance(parent, ast.ClassDef):
        inherited = _class(tree, parent)
        return _Class(inherited.members | members, inherited.complete)
    return _Class(members, complete and not bases)


def parameters(function: Function) -> list[ast.arg]:
    return function.args.posonlyargs + function.args.args + function.args.kwonlyargs


def required(method: Function, skipped: int = 1) -> list[str]:
    """Return the parameters that have no default, after the `skipped` ones such as `self`."""
    arguments = method.args
    positional = arguments.posonlyargs + arguments.args
    keywords = [each for each, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True) if not default]
    return [each.arg for each in positional[skipped : len(positional) - len(arguments.defaults)] + keywords]
