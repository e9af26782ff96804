"""Writes the puzzles of a reasoning-gym generator to a file, which is then read, cached and pinned like any other.

Some generators iterate over sets or use the global random generator, so they run once, in a process with fixed seeds.
"""

import atexit
import contextlib
import dataclasses
import fcntl
import functools
import hashlib
import importlib.metadata
import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import trainer
from trainer.config import GYM_REWARD
from trainer.config.entries import GYM, INSTALL_GYM
from trainer.core import seeds
from trainer.core.errors import UserError
from trainer.core.schema import suggest

DEFAULT_ROWS = {"train": 5000, "eval": 200}
# Item i of seed s is item 0 of seed s + i. So each chunk takes the next seeds, and the splits begin far apart.
CHUNK, FIRST_SEED = 200, {"train": 0, "eval": 2**30}
HELD_OUT_ONE_IN = 4
MAX_MISSES = 1000  # items in a row that give no new row, after which the generator counts as exhausted
BOOKKEEPING = ("source_dataset", "source_index", "difficulty")  # in an item's metadata
PROGRAM = "from trainer.data.generated import main; main()"


def file(spec: str, split: str, folder: Path, keep: bool) -> Path:
    """Return the file with a generator's rows. If `folder` lacks it, write it there, or without `keep` elsewhere."""
    name, _, options = spec.removeprefix(GYM).partition(":")
    setting = f"data.{split}={GYM}{name}"
    try:
        version = importlib.metadata.version("reasoning-gym")
    except importlib.metadata.PackageNotFoundError:
        raise UserError(f"{setting}: {sys.executable} lacks the package reasoning-gym; {INSTALL_GYM}") from None
    digest = hashlib.sha256(repr((spec, split, version, Path(__file__).read_bytes())).encode()).hexdigest()[:16]
    path = folder / f"{name}-{split}-{digest}.jsonl"
    if not (keep or path.exists()):
        path = _scratch() / path.name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_suffix(".lock").open("a") as lock:
            with contextlib.suppress(OSError):  # without locks, each process writes the same content
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists() and (problem := _generate(name, options, split, path)):
                raise UserError(f"{setting}: {problem}")
    return path


def wanted_rows(spec: str, split: str) -> int:
    return json.loads(spec.split(":", 2)[2])["rows"] or DEFAULT_ROWS[split]


@functools.cache
def _scratch() -> Path:
    folder = tempfile.mkdtemp(prefix="slurm-rl-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _generate(name: str, options: str, split: str, path: Path) -> str | None:
    """Write the file in another process, and return what went wrong, if anything."""
    python_path = os.pathsep.join(filter(None, [str(Path(trainer.__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-W", "ignore", "-c", PROGRAM, name, options, split, str(draft)],
            env=os.environ | {"PYTHONHASHSEED": "0", "PYTHONPATH": python_path},
            capture_output=True,
            text=True,
        )
        if done.returncode:
            return done.stderr.strip().rpartition("\n")[2] or f"the generator ended with status {done.returncode}"
        draft.rename(path)
    finally:
        draft.unlink(missing_ok=True)
    return None


def main() -> None:
    name, options, split, path = sys.argv[1:]
    given = json.loads(options)
    try:
        found = rows(name, given["arguments"], split, given["rows"] or DEFAULT_ROWS[split])
        with Path(path).open("w") as stream:
            stream.writelines(json.dumps(row) + "\n" for row in found)
    except UserError as error:
        sys.exit(str(error))
    except Exception as error:
        sys.exit(f"the generator failed ({error!r:.300}); check its generator_kwargs")


def rows(name: str, arguments: dict[str, Any], split: str, count: int) -> Iterator[dict[str, Any]]:
    """Yield up to `count` different puzzles, none of which the other split can have.

    A hash of the question decides which split may have it. Many generators word a puzzle in several ways, so if the
    metadata identifies the puzzle, its hash must agree.
    """
    _check(name, arguments)
    probe = [item for _, item in itertools.islice(_items(name, arguments, 0), CHUNK)]
    contents, questions = len(set(map(_content, probe))), len({item["question"] for item in probe})
    by_content = contents >= max(questions / 8, 20)
    seen, misses = set[str](), 0
    for generator, item in _items(name, arguments, FIRST_SEED[split]):
        keys = [item["question"], *[_content(item)] * by_content]
        held_out = {seeds.derive(0, key) % HELD_OUT_ONE_IN == 0 for key in keys}
        if held_out == {split == "eval"} and item["question"] not in seen:
            seen.add(item["question"])
            misses = 0
            yield _row(name, arguments, generator, item)
        if len(seen) == count or (misses := misses + 1) > MAX_MISSES:
            break
    if not seen:
        raise UserError(f"has too few different puzzles to give data.{split} any; widen its generator_kwargs")


def _check(name: str, arguments: dict[str, Any]) -> None:
    from reasoning_gym.factory import DATASETS

    if name not in DATASETS or name == "composite":
        known = sorted(DATASETS.keys() - {"composite"})
        raise UserError(f"there is no such generator; {suggest(name, known) or 'choose one of ' + ', '.join(known)}")
    fields = [field.name for field in dataclasses.fields(DATASETS[name][1]) if field.name not in ("seed", "size")]
    for key in sorted(arguments.keys() - set(fields)):
        remedy = suggest(key, fields) or f"it takes {', '.join(fields) or 'none'}"
        raise UserError(f"has no `{key}` among its generator_kwargs; {remedy}")


def _items(name: str, arguments: dict[str, Any], first_seed: int) -> Iterator[tuple[Any, dict[str, Any]]]:
    import reasoning_gym

    for seed in itertools.count(first_seed, CHUNK):
        random.seed(seed)
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(seed)
        generator = reasoning_gym.create_dataset(name, size=CHUNK, seed=seed, **arguments)
        yield from ((generator, generator[index]) for index in range(CHUNK))


def _content(item: dict[str, Any]) -> str:
    return json.dumps({key: value for key, value in item["metadata"].items() if key not in BOOKKEEPING}, default=str)


def _row(name: str, arguments: dict[str, Any], generator: Any, item: dict[str, Any]) -> dict[str, Any]:
    stored = json.loads(json.dumps(item, default=str))
    if stored != item and len({generator.score_answer(item["answer"], each) for each in (item, stored)}) > 1:
        raise UserError("its puzzles are scored differently once they are stored as JSON; choose another generator")
    puzzle = json.dumps({"generator": name, "arguments": arguments, "item": stored})
    prompt = [{"role": "user", "content": item["question"]}]
    return {"prompt": prompt, "ground_truth": stored["answer"], GYM_REWARD: puzzle}  # the reward reads its own column
