"""`list`: the recipes and profiles that a name finds."""

from itertools import takewhile
from pathlib import Path

from launcher import console
from launcher.config import paths


def show() -> None:
    for kind, key in (("recipes", "recipe"), ("clusters", "cluster")):
        names = paths.names(kind)
        for name in names:
            lines = paths.find(kind, key, name, Path.cwd()).read_text("utf-8-sig", "replace").splitlines()
            comment = " ".join(line[1:].strip() for line in takewhile(lambda line: line.startswith("#"), lines))
            print(
                console.plain(f"{key}={name:{max(map(len, names))}}  {comment.partition('. ')[0].rstrip('.')}".rstrip())
            )
