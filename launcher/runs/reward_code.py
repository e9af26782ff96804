"""Reads a user's code without running it: the modules that it imports, and the paths that it reads and writes."""

import ast
import contextlib
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

JOINING_CALLS = {"Path", "join", "joinpath", "str", "abspath", "realpath", "resolve", "absolute"}
PATH_CALLS = {"Path", "join", "joinpath", "with_name", "open", "listdir", "scandir"}
WRITING_METHODS = {"write_text", "write_bytes", "touch", "mkdir"}
WRITING_CALLS = {"makedirs", "mkdir", "basicConfig", "FileHandler", "RotatingFileHandler", "TimedRotatingFileHandler"}
WRITING_MODE = re.compile(r"[bt]?([wax]|r[bt]?\+)[bt+]*")
MAX_DEPTH = 12  # of the expressions and variables through which a path is followed


def modules(file: Path, folder: Path | None = None) -> set[Path]:
    """Return `file` and the modules and packages beside it that it imports, directly or indirectly.

    If `file` is a part of a package, `folder` is where that package lies.
    """
    folder = folder or file.parent
    found = {file, *(folder / file.relative_to(folder).parts[0]).rglob("*.py")}
    waiting = list(found)
    while waiting:
        for name in Module(waiting.pop()).imported() - {"trainer"}:
            new = {*folder.glob(f"{name}.py"), *(folder / name).rglob("*.py")} - found
            found |= new
            waiting += new
    return found


def looks_like_path(text: str) -> bool:
    return "." in text or "/" in text


class Module:
    """One file of a user's code. Its paths are globs, with `*` for each part that is known only when it runs."""

    def __init__(self, file: Path) -> None:
        self._nodes: list[ast.AST] = []
        with contextlib.suppress(SyntaxError, ValueError):  # the job reports a file that cannot be imported
            self._nodes = list(ast.walk(ast.parse(file.read_bytes())))
        values: dict[str, ast.expr] = {}
        bindings: Counter[str] = Counter()
        for node in self._nodes:
            if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
                values[_name(node.targets[0] if isinstance(node, ast.Assign) else node.target)] = node.value
            elif isinstance(node, ast.arguments):
                defaults = zip(reversed(node.args), reversed(node.defaults), strict=False)
                values |= {argument.arg: default for argument, default in defaults}
            elif isinstance(node, ast.arg):
                bindings[node.arg] += 1
            elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
                bindings[_name(node)] += 1
        self._variables = {name: value for name, value in values.items() if bindings[name] == 1}

    def imported(self) -> set[str]:
        names = set()
        for node in self._nodes:
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names.add(node.module)
        return {name.partition(".")[0] for name in names}

    def named(self) -> Iterator[tuple[str, bool]]:
        """Yield each text that looks like a path or is used as one, and whether the code spells it out in full.

        A plain word elsewhere is more likely a dict's key.
        """
        for node in self._nodes:
            used: list[ast.expr] = []
            if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):
                used = [node.right]
            elif isinstance(node, ast.Call) and _name(node.func) in PATH_CALLS:
                used = node.args
            yield from (
                (part.value, True) for part in used if isinstance(part, ast.Constant) and type(part.value) is str
            )
            if isinstance(node, ast.Constant | ast.JoinedStr | ast.BinOp) or used:
                text = self._text(node, {})
                if looks_like_path(text):
                    yield text, isinstance(node, ast.Constant) or "*" not in text.removeprefix("*/")

    def written(self, arguments: Mapping[str, object]) -> Iterator[str]:
        """Yield the files that the code opens for writing and the folders that it makes, given its arguments."""
        for call in (node for node in self._nodes if isinstance(node, ast.Call)):
            name, keywords = _name(call.func), {keyword.arg: keyword.value for keyword in call.keywords}
            first = [*call.args[:1], *(keywords[key] for key in ("file", "filename") if key in keywords)]
            owner = [call.func.value] if isinstance(call.func, ast.Attribute) else []
            targets = owner * (name in WRITING_METHODS) + first * (name in WRITING_CALLS)
            if name == "open":
                modes = [*call.args[:2], *(keywords[key] for key in keywords.keys() & {"mode"})]
                if mode := next((each for each in modes if WRITING_MODE.fullmatch(self._text(each, {}))), None):
                    targets = [each for each in first if each is not mode] or owner
            for target in targets:
                text = self._text(target, arguments)
                if not text.startswith("*") or self._levels(target) is not None:  # else it may be a temporary folder
                    yield text

    def levels(self) -> int:
        """Return how many times the code goes up from `__file__`, at most."""
        return max((self._levels(node) or 0 for node in self._nodes if isinstance(node, ast.expr)), default=0)

    def _levels(self, node: ast.AST, depth: int = MAX_DEPTH) -> int | None:
        inner: ast.expr | None = None
        steps = 0
        match node:
            case ast.Name("__file__"):
                return 0
            case ast.Subscript(ast.Attribute(inner, "parents"), ast.Constant(int(index))):
                steps = index + 1
            case ast.Attribute(inner, "parent"):
                steps = 1
            case ast.JoinedStr([ast.FormattedValue(inner), *_]):
                steps = self._ups([node])
            case ast.Name() | ast.Attribute():
                inner = self._variables.get(_name(node))
            case ast.BinOp(inner, _, right):
                steps = self._ups([right])
            case ast.Call(function, [inner, *rest]) if _name(function) in {"dirname", *JOINING_CALLS} - {"joinpath"}:
                steps = (_name(function) == "dirname") + self._ups(rest)
            case ast.Call(ast.Attribute(inner), rest):
                steps = self._ups(rest)
        below = self._levels(inner, depth - 1) if inner and depth else None
        return None if below is None else below + steps

    def _ups(self, parts: Sequence[ast.AST]) -> int:
        return sum(self._text(part, {}).split("/").count("..") for part in parts)

    def _text(self, node: ast.AST, arguments: Mapping[str, object], depth: int = MAX_DEPTH) -> str:
        parts: list[ast.expr | str]
        match node:
            case ast.Constant(str(text)):
                return text
            case ast.Attribute(_, "pardir"):
                return ".."
            case ast.Name(key) | ast.Subscript(_, ast.Constant(str(key))) if isinstance(arguments.get(key), str):
                return str(arguments[key])
            case ast.Name() | ast.Attribute() if _name(node) in self._variables:
                parts = [self._variables[_name(node)]]
            case ast.JoinedStr(values):
                parts = [*values]
            case ast.FormattedValue(value):
                parts = [value]
            case ast.BinOp(left, ast.Div() | ast.Add() as operator, right):
                parts = [left, "/" * isinstance(operator, ast.Div), right]
            case ast.Call(ast.Attribute(_, "with_name" | "with_suffix" as method), [last]):
                parts = ["*/" if method == "with_name" else "*", last]
            case ast.Call(function, values) if _name(function) in JOINING_CALLS:
                if isinstance(function, ast.Attribute) and function.attr in ("joinpath", "resolve", "absolute"):
                    values = [function.value, *values]
                parts = [part for value in values for part in ("/", value)][1:]
            case _:
                return "*"
        if not depth:
            return "*"
        texts = (part if isinstance(part, str) else self._text(part, arguments, depth - 1) for part in parts)
        return re.sub(r"\*+", "*", "".join(texts))


def _name(node: ast.AST) -> str:
    return getattr(node, "attr", getattr(node, "id", ""))
