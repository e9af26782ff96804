"""Runs a chat template in the Jinja dialect of transformers, without importing transformers.

The login node and the job therefore render alike, and the date that a template prints can be fixed.
"""

import functools
import json
from collections.abc import Iterator
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, sandbox, utils

from trainer.core.errors import UserError

MAX_LITERAL_LENGTH = 64


@functools.lru_cache(16)
def compiled(text: str) -> jinja2.Template:
    """Return the template, ready to render. The caller supplies `strftime_now`."""
    try:
        return _environment().from_string(text)
    except jinja2.TemplateSyntaxError as error:
        raise invalid(error) from None


def invalid(error: jinja2.TemplateSyntaxError) -> UserError:
    """Return the error for a chat template that cannot be parsed."""
    return UserError(f"data.chat_template: line {error.lineno} is not valid Jinja ({error.message}); fix it")


@functools.lru_cache(16)
def tested_literals(text: str) -> frozenset[str]:
    """Return the short strings that the template may look for in a message, as opposed to those that it only writes."""
    found = _literals(_environment().parse(text))
    return frozenset(literal for literal in found if literal.strip() and len(literal) <= MAX_LITERAL_LENGTH)


def _literals(node: nodes.Node) -> Iterator[str]:
    for child in node.iter_child_nodes():
        if not isinstance(child, nodes.Const):
            yield from _literals(child)
        elif isinstance(child.value, str) and not isinstance(
            node, nodes.Output | nodes.Add | nodes.Concat | nodes.Getitem
        ):
            yield child.value


class _Generation(ext.Extension):
    """The `{% generation %}` block, which writes its body and has no other effect here."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares it

    def parse(self, parser: parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Namespace(utils.Namespace):
    """A namespace without private names, through which a template from the hub could reach Python's internals."""

    def __init__(self, /, *arguments: Any, **values: Any) -> None:
        super().__init__()
        for name, value in dict(*arguments, **values).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise sandbox.SecurityError(f"a namespace cannot hold the private name {name!r}")
        super().__setitem__(name, value)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter would escape HTML and sort the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _dict(*arguments: Any, **values: Any) -> dict[Any, Any]:
    """Stand in for `dict`, so that a template gets no class."""
    return dict(*arguments, **values)


@functools.cache
def _environment() -> jinja2.Environment:
    made = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, ext.loopcontrols]
    )
    made.filters["tojson"] = _to_json
    vars(_dict)["fromkeys"] = dict.fromkeys
    made.globals |= {"raise_exception": _raise_exception, "namespace": _Namespace, "dict": _dict}
    return made
