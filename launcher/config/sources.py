"""Changes single sources of a mixture by name, as `data.train.math.weight=2` does."""

from collections.abc import Callable
from typing import Any

from trainer.config.entries import Entry, is_entry, listed, name_of
from trainer.core.errors import UserError
from trainer.core.schema import suggest


def is_change(low: Any, high: Any) -> bool:
    """Return whether `high`, a value of `data.train` or `data.eval`, changes some of the sources in `low`."""
    has_sources = isinstance(low, str | list) or is_entry(low)
    return has_sources and isinstance(high, dict) and not is_entry(high)


def changed(key: str, sources: Any, changes: dict[str, Any], merge: Callable[[Any, Any], Any]) -> list[Any]:
    """Return `sources` with `changes`. A new name with a `path` adds a source, and None removes one or its key."""
    items = list(listed(sources))
    for name, change in changes.items():
        names = list(map(name_of, items))
        known = f"the sources are {', '.join(names)}"
        if not isinstance(change, dict | None):
            field = name if name in Entry.model_fields else "weight"
            raise UserError(f"{key}.{name}={change!s:.80}: write {key}.NAME.{field}=VALUE, where {known}")
        if name not in names and not is_entry(change):
            remedy = suggest(name, names) or f"{known}. To add one, give {key}.{name}.path"
            raise UserError(f"{key}.{name}: there is no source of that name; {remedy}")
        if name not in names:
            items.append({"name": name} | (change or {}))
        elif change is None:
            del items[names.index(name)]
        else:
            item = items[at := names.index(name)]
            own = (item if isinstance(item, dict) else {"path": item}) | {"name": name}
            items[at] = merge(
                {field: value for field, value in own.items() if change.get(field, "") is not None}, change
            )
    return items
