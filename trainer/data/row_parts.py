"""Finds the parts of a row that a chat template does not write, by marking each part and looking for the marks."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from trainer.data.messages import (
    ARGUMENT_TEXTS,
    MASK_KEYS,
    OWN_KEYS,
    PREFILL_KEYS,
    REASONING_KEYS,
    Message,
    assistant_turns,
    trained_turns,
)
from trainer.data.rendering import Renderer, RowError
from trainer.data.rows import Row
from trainer.data.turns import surrounded

# These keys link a call to its result, or give a type. A template need not write them, and may branch on them.
STRUCTURE = {"id", "tool_call_id", "index", "type", "required"}
NO_SPACE = dict.fromkeys(map(ord, " \t\n\r\v\f\x1c\x1d\x1e\x1f\x85\xa0\u2028\u2029\u202f\u3000"))
FIRST_MARK = 7391_0000000  # each part is marked with a number of its own, counted from here
ANY_MARK = re.compile(r"7391\d{7}")


class Part(NamedTuple):
    """A piece of a row that the model should read."""

    name: str  # as in "the reasoning of an earlier turn"
    place: tuple[Any, ...]  # begins with the number of its message, or with 0 if it belongs to the tools
    value: Any
    needed: bool  # the row is refused without it
    learned: bool = False  # the row is also refused if it is changed
    prose: bool = False


Visit = Callable[[Part], Any]


def check(renderer: Renderer, row: Row, conversation: bool) -> dict[str, str]:
    """Raise RowError if the template leaves out a part that the row needs, and describe the other losses by kind."""
    calls = any("tool_calls" in message for message in row.messages)
    for name, used in {"tools": row.tools, "tool_calls": calls}.items():
        if used and name not in (renderer.source or "") and not renderer.tools_in_prompt:
            remedy = "set data.tools_in_prompt=true, or " if renderer.source else "set "
            raise RowError(
                f"the chat template never reads `{name}`; {remedy}data.chat_template to a template that does"
            )

    def render(row: Row) -> str:
        return renderer.render(renderer.adapted(row), row.tools) if conversation else renderer.prompt(row)

    parts: dict[tuple[Any, ...], Part] = {}
    _visited(row, conversation, lambda part: parts.setdefault(part.place, part).value)
    text = render(row)
    renderer.check_tokens(text)
    dropped = set(_dropped(list(parts), lambda visit: render(_visited(row, conversation, visit))))

    def matters(part: Part) -> bool:
        """Return whether other text of the same length renders differently, in case the marks made it too long."""
        other = part.value[:-1] + ("y" if part.value.endswith("x") else "x")
        return (
            render(_visited(row, conversation, lambda each: other if each.place == part.place else each.value)) != text
        )

    losses, squeezed = dict[str, str](), text.translate(NO_SPACE)
    for part in parts.values():
        written = part.prose and any(form.translate(NO_SPACE) in squeezed for form in _spellings(part.value))
        if part.place in dropped and not (written and part.needed and matters(part)):
            # A template may act on a flag without writing it.
            if not isinstance(part.value, str) and not part.needed and str(part.place[-1]) in (renderer.source or ""):
                continue
            problem, fatal = f"leaves out {part.name}", part.needed
        elif part.prose and not written:
            problem, fatal = f"shortens or rewrites {part.name}", part.learned
        else:
            continue
        shown = f"message {part.place[0]}: " * bool(part.place[0]) + f"`{' '.join(str(part.value)[:40].split())}`"
        if fatal:
            problem = "leaves out some of what the assistant says" if part.learned else problem
            raise RowError(
                f"the chat template {problem} ({shown}); change the row, or set data.chat_template to another template"
            )
        losses.setdefault(problem, f"the chat template {problem} ({shown})")
    return losses


def confused_roles(renderer: Renderer, row: Row) -> dict[str, str]:
    """Describe, by role, the messages that the template writes as if the assistant had said them."""
    messages, found = renderer.adapted(row), {}
    text = renderer.render(messages, row.tools)
    for role in sorted({message["role"] for message in messages} - {"user", "assistant"}):
        try:
            changed = [m | {"role": "assistant"} if m["role"] == role else m for m in messages]
            if renderer.render(changed, row.tools) == text:
                found[role] = f"the chat template writes a `{role}` message as it would the assistant's"
        except RowError:  # so it does tell the roles apart
            continue
    return found


def _dropped(places: list[tuple[Any, ...]], render: Callable[[Visit], str]) -> list[tuple[Any, ...]]:
    """Return the places of the parts whose marks do not show. A template that objects to a mark has read that part."""
    numbers = {place: FIRST_MARK + number for number, place in enumerate(places)}

    def mark(part: Part) -> Any:
        if (number := numbers.get(part.place)) is None:
            return part.value
        if type(part.value) in (int, float):
            return number
        return surrounded(part.value if isinstance(part.value, str) else "", *[f"zq{number}qz"] * 2)

    try:
        shown = set(ANY_MARK.findall(render(mark)))
    except RowError:
        half = len(places) // 2
        return _dropped(places[:half], render) + _dropped(places[half:], render) if half else []
    return [place for place, number in numbers.items() if str(number) not in shown]


def _spellings(text: str) -> Iterator[str]:
    """Yield the text as it is, and as a template that quotes it would write it."""
    yield text
    yield from (json.dumps(text.strip(), ensure_ascii=escape)[1:-1] for escape in (False, True))
    yield repr(text.strip())[1:-1]


def _visited(row: Row, conversation: bool, visit: Visit) -> Row:
    """Return the row with `visit(part)` in place of each of its parts."""
    trained = trained_turns(row.messages) if conversation else []
    last = assistant_turns(row.messages)[-1:] if conversation else [len(row.messages) - 1]
    messages = [
        _message(message, index + 1, index in trained, index in last, conversation, visit)
        for index, message in enumerate(row.messages)
    ]
    tools = row.tools and [_nested(tool, (0, number), "a tool", visit) for number, tool in enumerate(row.tools)]
    return row._replace(messages=messages, tools=tools)


def _message(message: Message, number: int, trained: bool, last: bool, conversation: bool, visit: Visit) -> Message:
    role, final = message["role"], last and (trained or not conversation)

    def prose(name: str, key: Any, text: str, needed: bool) -> str:
        return visit(Part(name, (number, key), text, needed, needed and trained, True)) if text.strip() else text

    def reasoning(text: str) -> str:  # templates remove it from earlier turns, as they do at inference
        return prose(f"the reasoning of {'the last' if final else 'an earlier'} turn", text, text, final)

    changed = dict(message)
    for key, value in message.items():
        if key == "content" and role == "assistant":
            thought, closing, said = value.rpartition("</think>")
            opening = "".join(thought.partition("<think>")[:2]) if thought.lstrip().startswith("<think>") else ""
            # Some templates count the text beside an earlier call as reasoning.
            said = prose("an assistant's text", 0, said, final or "tool_calls" not in message)
            changed[key] = opening + reasoning(thought.removeprefix(opening)) + closing + said
        elif key == "content":
            changed[key] = prose(f"a `{role}` message", 0, value, True)
        elif key in REASONING_KEYS and isinstance(value, str):
            changed[key] = reasoning(value)
        elif key == "tool_calls" and isinstance(value, list):
            changed[key] = [_nested(call, (number, key, at), "a tool call", visit) for at, call in enumerate(value)]
            if changed[key] != value:
                changed.pop(ARGUMENT_TEXTS, None)
        elif not (
            key in ("role", *PREFILL_KEYS, *STRUCTURE, *OWN_KEYS)
            or (key, role) == ("name", "tool")
            or (key in MASK_KEYS and not conversation)
            or value in ("", [], {})
        ):
            changed[key] = visit(Part(f"`{key}` of a `{role}` message", (number, 0, key), value, key == "tool_calls"))
    return changed


def _nested(value: Any, place: tuple[Any, ...], whole: str, visit: Visit, inside: bool = False) -> Any:
    """Visit the strings and numbers of a tool or a call. `inside` is true within a call's arguments."""
    key = place[-1]
    if isinstance(value, list):
        return [_nested(item, (*place, at), whole, visit, inside) for at, item in enumerate(value)]
    if isinstance(value, dict):
        inside, changed = inside or key == "arguments", {}
        for name, item in value.items():
            chosen = inside or key == "properties"  # the key is a parameter's name, and not a keyword
            new_name = visit(Part(f"a parameter of {whole}", (*place, name, None), name, False)) if chosen else name
            kept = name in STRUCTURE and not chosen
            changed[new_name] = item if kept else _nested(item, (*place, name), whole, visit, inside)
        return changed
    if type(value) not in (str, int, float) or value == "":
        return value
    if inside or key == "arguments":
        return visit(Part(f"an argument of {whole}", place, value, True))
    if key == "name":
        return visit(Part(whole, place, value, place[0] > 0))
    return visit(Part(f"{f'the `{key}`' if isinstance(key, str) else 'a value'} of {whole}", place, value, False))
