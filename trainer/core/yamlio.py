"""Reads and writes YAML so that the schema, and not the parser, decides the type of each value.

YAML 1.1 reads `4:00:00` as 14400 and `1e-6` as text, and YAML 1.2 reads the name `695e0514` as infinity. Here every
scalar stays text until it is validated.
"""

import re
from pathlib import Path
from typing import Any

import yaml

from trainer.core.errors import UserError

MAX_BYTES = 1 << 20
MAX_VALUES = 20_000
MAX_DEPTH = 16
BACKSLASH = "put text with a `\\` in single quotes"


class Plain(str):
    """A scalar written without quotes, which may stand for a number or a boolean."""


def load_file(path: Path) -> dict[str, Any]:
    """Return the mapping in a settings file. Raises UserError if the file is unreadable or is not a mapping."""
    try:
        with path.open("rb") as stream:
            raw = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"{path}: cannot be read ({error.strerror}); check the path") from None
    if len(raw) > MAX_BYTES:
        raise UserError(f"{path}: is over {MAX_BYTES >> 20} MiB, too large for settings; is it the right file?")
    value = load(raw, str(path))
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise UserError(f"{path}: holds {value!r:.60}, not settings; write `key: value` lines")
    return value


def load(text: str | bytes, source: str) -> Any:
    """Parse YAML, leaving every scalar as text. `source` names the input in messages."""
    try:
        node = _Composer(text, source).get_single_node()
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{source}{line}: is not valid YAML ({error.problem}); {_remedy(error)}") from None
    except yaml.YAMLError:
        raise UserError(f"{source}: is not readable text; save it as UTF-8") from None
    except (ValueError, OverflowError):  # PyYAML does not check the range of an escape such as \U99999999
        raise UserError(f"{source}: has an escape that is not a character; {BACKSLASH}") from None
    return None if node is None else _Builder(source).build(node, 0)


class _Composer(yaml.SafeLoader):
    """Parses YAML into nodes, and stops as soon as the text is past the limit on depth or on values."""

    def __init__(self, text: str | bytes, source: str) -> None:
        super().__init__(text)
        self.source, self.depth, self.values = source, 0, 0

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        self.values += index is not None  # a key has no index
        if self.values > MAX_VALUES:
            raise UserError(
                f"{self.source}: has over {MAX_VALUES:,} values, too many for settings; is it the right file?"
            )
        if self.depth > MAX_DEPTH:
            raise UserError(f"{self.source}:{self.line + 1}: nests deeper than {MAX_DEPTH} levels; flatten it")
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


def _remedy(error: yaml.MarkedYAMLError) -> str:
    """Return the remedy for a syntax error, naming a tab or a no-break space, which the user cannot see."""
    if "escape" in (error.problem or ""):
        return BACKSLASH
    if "another document" in (error.problem or ""):
        return "remove the `---` line, since a file holds one set of settings"
    mark = error.problem_mark
    lines = mark.buffer.splitlines()[: mark.line + 1] if mark and mark.buffer else []
    if "\t" in "".join(lines[-1:]):
        return "replace its tabs with spaces"
    for number, line in enumerate(lines, 1):
        if "\xa0" in line.partition("#")[0]:
            return f"replace the no-break space in line {number} with a plain one"
    return "fix the syntax"


def scalar(text: str) -> Plain | None:
    """Return an unquoted scalar as `Plain` text, or None if it is one of YAML's spellings of null."""
    return None if text in ("", "~", "null", "Null", "NULL") else Plain(text)


def infer(value: Any) -> Any:
    """Give unquoted scalars their YAML 1.2 types. This is for settings that have no schema here."""
    if isinstance(value, dict):
        return {key: infer(item) for key, item in value.items()}
    if isinstance(value, list):
        return [infer(item) for item in value]
    if not isinstance(value, Plain):
        return value
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    if re.fullmatch(r"[-+]?\d+", value):
        return int(value)
    if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", value):
        return float(value)
    return str(value)


def dump(value: Any) -> str:
    """Return `value` as YAML, quoting any text that could be read back as something else."""
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        # Only double quotes have escapes: elsewhere a line break such as U+0085 would be read back as a space.
        style = '"' if not text.isprintable() else "'" if re.match(r"[-+.]?\d", text) else None
        return self.represent_scalar("tag:yaml.org,2002:str", str(text), style=style)


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(Plain, _Dumper.represent_text)


class _Builder:
    """Converts parsed YAML nodes to Python values, and keeps what aliases expand to within the limits."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.values = 0
        self.characters = 0

    def fail(self, node: yaml.Node, problem: str) -> UserError:
        return UserError(f"{self.source}:{node.start_mark.line + 1}: {problem}")

    def build(self, node: yaml.Node, depth: int) -> Any:
        self.values += depth > 0
        self.characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if depth > MAX_DEPTH or self.values > MAX_VALUES or self.characters > MAX_BYTES:
            limits = f"{MAX_DEPTH} levels, {MAX_VALUES:,} values or {MAX_BYTES >> 20} MiB"
            raise self.fail(node, f"expands past {limits}; use fewer aliases")
        if not node.tag.startswith("tag:yaml.org,2002:") or "python" in node.tag:
            raise self.fail(node, f"the tag {node.tag} is not supported; write a plain value")
        if isinstance(node, yaml.ScalarNode):
            return self.text(node) if node.style else scalar(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, depth + 1) for item in node.value]
        return self.mapping(node, depth)

    def text(self, node: yaml.ScalarNode) -> str:
        # JSON writes an emoji as two escapes, which PyYAML does not join.
        text = node.value.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")
        if "\0" in text:
            raise self.fail(node, f"holds a NUL, which is not allowed; {BACKSLASH}")
        if re.search("[\ud800-\udc7f\udd00-\udfff]", text):  # the others stand for bytes of a name that is not UTF-8
            raise self.fail(node, f"holds half of a surrogate pair; remove it, or {BACKSLASH}")
        return text

    def mapping(self, node: yaml.Node, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key, item in node.value:
            value = self.build(item, depth + 1)
            if not isinstance(key, yaml.ScalarNode):
                raise self.fail(key, "a key must be a plain name")
            if key.tag == "tag:yaml.org,2002:merge":
                for part in value if isinstance(value, list) else [value]:
                    if not isinstance(part, dict):
                        raise self.fail(key, "`<<` needs a mapping")
                    merged = part | merged
            elif (name := self.text(key)) in own:
                raise self.fail(key, f"`{name:.80}` is given twice; keep one")
            else:
                own[name] = value
        return merged | own
