"""The row check: every part of every row reaches the model, or a message says that it does not.

Rendering all rows of a large data set would take minutes. A template treats rows of the same shape alike, so only the
first row with each trait is rendered.
"""

from collections.abc import Callable, Iterator
from typing import Any

from trainer.core.errors import UserError
from trainer.data import row_parts
from trainer.data.dataset import Dataset
from trainer.data.messages import Message
from trainer.data.rendering import Renderer, RowError
from trainer.data.rows import Row
from trainer.data.turns import Turns

ALWAYS_CHECKED_MESSAGES = 200  # the first rows are all checked, up to this many messages
MAX_REMEMBERED_SHAPES = 10_000


def check(
    dataset: Dataset, split: str, renderer: Renderer, conversations: bool, encode: Callable[[int], object] | None = None
) -> list[str]:
    """Raise UserError for the first row that the model cannot be given, and return notices of smaller losses.

    `encode`, if there is a tokenizer, is also called with the index of each row that is rendered.
    """

    def find() -> list[tuple[int, str]]:
        literals, turns, first = renderer.literals, Turns(renderer), dict[str, tuple[int, str]]()
        for index in dataset.derived(("examples", literals), lambda: examples(dataset, literals)):
            row = dataset[index]
            try:
                losses = row_parts.check(renderer, row, conversations) | row_parts.confused_roles(renderer, row)
                if encode:
                    encode(index)
                elif conversations:
                    renderer.check_tokens(turns.conversation(row)[0])
            except RowError as error:
                raise UserError(f"data.{split}: {dataset.where(index)}: {error}") from None
            for kind, loss in losses.items():
                first.setdefault(kind, (index, loss))
        return list(first.values())

    found = dataset.derived(("losses", renderer.identity, encode is not None), find)
    return [f"data.{split}: {dataset.where(index)}: {loss}, here and in any similar rows" for index, loss in found]


def examples(dataset: Dataset, literals: list[str]) -> list[int]:
    """Return the indices of the rows that have a trait which no earlier row has, or that set a record in size."""
    chosen, shapes, traits, largest, messages = [], set[Any](), set[Any](), dict[Any, int](), 0
    for index in range(len(dataset)):
        row = dataset[index]
        new = messages < ALWAYS_CHECKED_MESSAGES
        messages += len(row.messages)
        # A template may keep only so many characters or tools, or only what is near the start or the end.
        sizes: list[tuple[Any, int]] = [(message["role"], len(message["content"])) for message in row.messages]
        sizes.append(("tools", len(row.tools or ())))
        if (shape := _shape(row, literals)) not in shapes:
            if len(shapes) < MAX_REMEMBERED_SHAPES:
                shapes.add(shape)
            known, kinds = len(traits), shape[0]
            traits.update(_traits(*shape))
            new |= len(traits) > known
            sizes += [((kind, "before"), count) for count, kind in enumerate(kinds)]
            sizes += [((kind, "after"), count) for count, kind in enumerate(reversed(kinds))]
        for name, size in sizes:
            if size > largest.get(name, 0):
                largest[name], new = size, True
        if new:
            chosen.append(index)
    return chosen


def _shape(row: Row, literals: list[str]) -> tuple[Any, ...]:
    """Return what a template can branch on: each message's kind, the literals in its text, and the tools' forms."""
    kinds, found = [], []
    for message in row.messages:
        text = message["content"].strip()
        kinds.append((message["role"], bool(text), len(message) > 2 and _other_keys(message)))
        found.append(tuple([(each, text.startswith(each), text.endswith(each)) for each in literals if each in text]))
    return tuple(kinds), tuple(found), row.tools and frozenset(map(_form, row.tools)), bool(row.images)


def _other_keys(message: Message) -> tuple[Any, ...]:
    return tuple((key, _form(value)) for key, value in message.items() if key not in ("role", "content"))


def _form(value: Any) -> Any:
    """Return a value's type, with the keys of a call or a tool, but not the names of its parameters."""
    if isinstance(value, dict):
        return frozenset(
            (key, _form(item) if key == "function" else len(item) if isinstance(item, dict) else not item)
            for key, item in value.items()
        )
    return (len(value), frozenset(map(_form, value))) if isinstance(value, list) else (type(value), not value)


def _traits(kinds: tuple[Any, ...], found: tuple[Any, ...], tools: Any, images: bool) -> Iterator[Any]:
    """Split a shape into its local traits, of which even long and varied conversations have few."""
    yield from tools or ()
    roles = [None, *(kind[0] for kind in kinds), None]
    last_user = max((at for at, role in enumerate(roles) if role == "user"), default=0)
    for at, (kind, literals) in enumerate(zip(kinds, found, strict=True), 1):
        position = (*roles[at - 1 : at + 2], at >= last_user, bool(tools), images)
        yield position, kind, tuple(literal for literal, *_ in literals if not literal.isidentifier())
        yield from ((kind[0], at >= last_user, literal) for literal in literals)
