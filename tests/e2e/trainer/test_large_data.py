"""Data files at the size limits, and the row cache that the ranks share."""

import os
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet
import pytest

from tests.support import tiny
from trainer.config import Config
from trainer.core.errors import UserError
from trainer.data import formats, open_split


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def opened(train, **data):
    return open_split(Config(model={"path": "m"}, data={"train": train, **data}), "train")


@pytest.mark.parametrize(
    ("name", "limit", "says"),
    [
        ("r.jsonl", formats.MAX_ROW_BYTES, "r.jsonl:1 is longer than"),
        ("r.json", formats.MAX_JSON_BYTES, "is one JSON array of over"),
    ],
)
def test_a_line_or_an_array_that_is_too_long_is_refused(name, limit, says):
    Path(name).write_text("[")
    os.truncate(name, limit + 1)  # a sparse file, which takes no space
    with pytest.raises(UserError, match=says):
        opened(name)


def test_a_parquet_file_with_too_many_rows_is_refused():
    pyarrow.parquet.write_table(pyarrow.table({"prompt": pyarrow.nulls(formats.MAX_ROWS + 1)}), "r.parquet")
    with pytest.raises(UserError, match=r"r\.parquet has over 50,000,000 rows"):
        opened("r.parquet")


def test_a_large_file_is_read_once_until_it_or_the_settings_change(tmp_path, monkeypatch):
    tiny.make_data(Path("rows.jsonl"), 10_000)
    first, real_open = opened("rows.jsonl"), Path.open

    def open_another_file(path, *arguments, **options):
        assert path.name != "rows.jsonl"
        return real_open(path, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", open_another_file)
        assert opened("rows.jsonl")[9999] == first[9999]
    assert opened("rows.jsonl", system_prompt="s")[0].messages[0]["content"] == "s"
    file, before = tmp_path / "rows.jsonl", (tmp_path / "rows.jsonl").stat()
    file.write_text(file.read_text().replace("0 + 0?", "0 - 0?"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert opened("rows.jsonl")[0].messages[0]["content"] == "0 - 0?"
    for copy in tmp_path.glob("runs/.data/*.rows"):
        os.truncate(copy, copy.stat().st_size // 2)
    assert opened("rows.jsonl")[9999].ground_truth == str(9999 * 10_000)


def test_of_ranks_that_start_together_one_parses():
    tiny.make_data(Path("rows.jsonl"), 30_000)
    rank = """
import sys
from trainer.config import Config
from trainer.data import open_split
# Only a rank that parses the rows writes a draft of the cache.
sys.addaudithook(lambda event, args: event == "open" and str(args[0]).endswith(".draft") and print("parsed"))
print(flush=True), input()
print(len(open_split(Config(model={"path": "m"}, data={"train": "rows.jsonl"}), "train")))
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen([sys.executable, "-c", rank], **pipes) for _ in range(3)]
    for process in ranks:
        process.stdout.readline()
    for process in ranks:
        print(file=process.stdin, flush=True)
    assert sorted(process.communicate()[0] for process in ranks) == ["30000\n", "30000\n", "parsed\n30000\n"]
