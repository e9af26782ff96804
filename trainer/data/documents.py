"""Finds the rows in a file that holds one JSON value."""

from typing import Any

# Keys that may stand beside the list of rows, because they only describe the data set.
DESCRIPTIONS = {"version", "name", "title", "description", "license", "source", "url", "citation", "split", "schema"}
DESCRIPTIONS |= {"meta", "metadata", "info", "count", "total", "created"}
# Under these keys a list of objects is the data set, and not a column of a single row.
WRAPPERS = {"data", "rows", "records", "examples", "items", "instances", "train", "test", "validation"}
MESSAGE_KEYS = {"role", "content", "from"}


def rows(document: Any) -> list[Any]:
    """Return the rows of an array, of an object such as `{"data": [...]}`, or of an object that is itself one row.

    Raises ValueError for an object in another known layout. The message continues a sentence after the file's name.
    """
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    content = {key: value for key, value in document.items() if key.lower() not in DESCRIPTIONS}
    lists = [key for key, value in content.items() if _is_rows(value) or (value == [] and key in WRAPPERS)]
    if len(content) == len(lists) == 1:
        return content[lists[0]]
    for key in (key for key in lists if key in WRAPPERS and content[key]):
        others = ", ".join(f"`{other}`" for other in content if other != key)
        raise ValueError(
            f"is one JSON object with rows under `{key}`, but it also has {others:.80}, which would not be read; "
            f"write the rows alone, as `jq .{key}` does"
        )
    if _is_columns(content):
        raise ValueError(
            "is one JSON object of columns, not a list of rows; write the rows, as pandas does with "
            'to_json(orient="records")'
        )
    columns = {frozenset(value) if isinstance(value, dict) else None for value in content.values()}
    if len(content) > 1 and len(columns) == 1 and None not in columns:
        raise ValueError("is one JSON object with a key for each row; write the rows alone, as `jq '[.[]]'` does")
    return [document]


def _is_rows(value: Any) -> bool:
    """Return whether `value` is a list of objects that are not the messages of a conversation."""
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict) and not value[0].keys() & MESSAGE_KEYS


def _is_columns(content: dict[str, Any]) -> bool:
    """Return whether this is a table as pandas writes it by default or with orient="split", or a dict of lists."""
    columns = list(content.values())
    numbered = all(isinstance(column, dict) and column and all(map(str.isdigit, column)) for column in columns)
    listed = all(isinstance(column, list) and column and not isinstance(column[0], dict) for column in columns)
    return bool(columns) and (numbered or listed)
