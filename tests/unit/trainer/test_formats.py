"""Data files as people and programs really save them: each gives its rows, or a message that names the cause."""

import csv
import gzip
import io
import json
import lzma
import random
import tarfile

import pytest

from trainer.data import formats

ROWS = [{"prompt": "a", "answer": "1"}, {"prompt": "b", "answer": "2"}]
CHAT = {"messages": [{"role": "user", "content": "a"}]}
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"


@pytest.fixture
def read(tmp_path):
    def read(name, content):
        content = content if isinstance(content, str | bytes) else json.dumps(content)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return [record for _, record in formats.read(tmp_path / name)]

    return read


def tar_archive():
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("rows.jsonl"))
    return stream.getvalue()


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    ("document", "rows"),
    [
        ({"data": ROWS}, ROWS),
        ({"version": "1.1", "data": ROWS}, ROWS),
        ({"problems": ROWS}, ROWS),
        ({"data": [CHAT]}, [CHAT]),
        ({"data": []}, []),
        (CHAT, [CHAT]),
        (ROWS[0] | {"tests": ROWS}, [ROWS[0] | {"tests": ROWS}]),
    ],
)
def test_a_json_object_holds_the_rows_or_is_one_row(read, document, rows, indent):
    text = json.dumps(document, indent=indent)
    assert read("r.json", text) == read("r.json.gz", gzip.compress(f"\ufeff\n{text}\n".encode())) == rows


@pytest.mark.parametrize(
    ("name", "content", "says"),
    [
        *((f"r.{suffix}", POINTER, "Git LFS pointer") for suffix in ("jsonl", "json", "csv", "parquet", "jsonl.gz")),
        ("r.arrow", POINTER, "is .arrow"),
        ("r.csv", "/annex/objects/SHA256E-s5--00.csv\n", "git-annex pointer"),
        ("r.csv", "\n\n<!DOCTYPE html>\n<html>", "is a web page"),
        ("r.json", "```json\n[]\n```", "Markdown fence"),
        ("r.csv", b"PK\x03\x04\x14\0", "Excel workbook"),
        ("r.jsonl", lzma.compress(b"{}"), "is compressed"),
        ("r.tar.gz", gzip.compress(tar_archive(), mtime=0), "is a tar archive"),
        ("r.json", b"PAR1\x15\x04", "name the file .parquet"),
        ("r.csv", ROWS[0], "name the file .json"),
        ("r.txt", "prompt,answer\na,1\n", "name the file .csv"),
        ("r.csv", "prompt\na".encode("utf-32"), "is UTF-32"),
        ("r.jsonl", str(ROWS[0]), "Python's single quotes"),
        ("r.json", str(ROWS), "Python's single quotes"),
        ("r.jsonl", json.dumps(ROWS[0], indent=1), "spread over several lines"),
        ("r.json", json.dumps(ROWS[0], indent=1) * 2, "one object per line"),
        ("r.json", {"train": ROWS, "test": ROWS}, "also has `test`, which would not be read"),
        ("r.json", {"system": "s", "data": ROWS}, "also has `system`"),
        ("r.json", {"prompt": {"0": "a", "1": "b"}, "answer": {"0": 1, "1": 2}}, "object of columns"),
        ("r.json", {"prompt": ["a", "b"], "answer": [1, 2]}, "object of columns"),
        ("r.json", {"columns": ["prompt"], "index": [0], "data": [["a"]]}, "object of columns"),
        ("r.json", {"q1": ROWS[0], "q2": ROWS[1]}, "a key for each row"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_a_file_that_is_something_else_is_named(read, name, content, says):
    with pytest.raises(formats.FormatError, match=says):
        read(name, content)


@pytest.mark.parametrize(("name", "delimiter"), [("r.tsv", "\t"), ("r.csv", ","), ("r.csv", ";")])
@pytest.mark.parametrize(
    ("table", "end"),
    [
        ('prompt|answer\n"Hamlet has how many acts?|5\nWhat is 2+2?|4\nHow many feet is 24"|2\n', 4),
        ('prompt|answer\r\nThe sign for inches?|"\r\nAnd for seconds?|"\r\nWhat is 2+2?|4\r\n', 3),
        ('id|prompt|answer\n1|"Why|x\n\n2|b|y\n3|6"|c\n4|"two\nlines"|z\n', 5),
        ('prompt|answer\n"Hamlet has how many acts?|5\nHow long is a foot?|12"\n', 3),
    ],
)
def test_a_stray_quote_never_swallows_rows(read, name, delimiter, table, end):
    with pytest.raises(formats.FormatError, match=f"runs on to line {end}") as caught:
        read(name, table.replace("|", delimiter))
    assert caught.value.location == 2


def test_cells_of_several_lines_are_kept(read):
    for name, delimiter in (("r.csv", ","), ("r.tsv", "\t")):
        for cell in ("Hello, you.\nWhat is 2+2?", "def f():\n\treturn 1", "a\nb"):
            text = f'prompt{delimiter}answer\n"{cell}"{delimiter}"{cell}"\n'
            assert read(name, text) == [{"prompt": cell, "answer": cell}]
    assert read("r.csv", '"prompt","answer"\n"f(1,2)\nis?",3\n') == [{"prompt": "f(1,2)\nis?", "answer": "3"}]
    assert read("r.tsv", "prompt\na, b\n") == [{"prompt": "a, b"}]


@pytest.mark.parametrize("delimiter", ",\t;")
def test_what_a_csv_writer_wrote_is_read_back(read, delimiter):
    chance, stream = random.Random(0), io.StringIO()
    pieces = ["a", "b c", ", ", ",", ";", "\t", '"', "\n"]
    rows = [{name: "x" + "".join(chance.choices(pieces, k=chance.randrange(8))) for name in "pq"} for _ in range(500)]
    csv.writer(stream, delimiter=delimiter).writerows([rows[0], *(row.values() for row in rows)])
    assert read("r.csv", stream.getvalue()) == rows
