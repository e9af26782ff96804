"""A damaged row cache is never served."""

import random
from pathlib import Path

import pytest

from trainer.config import Config
from trainer.core.errors import StorageError
from trainer.data import open_split, store

ROWS = [("a", 1), ("b", [2.5, None])]


def fill(writer):
    for row in ROWS:
        writer.add(row)
    return {"repeats": 7}


def overwrite(path, position, content):
    with path.open("r+b") as stream:
        stream.seek(position)
        stream.write(content)


def test_a_flipped_bit_in_any_byte_is_repaired(tmp_path):
    chance, path = random.Random(0), tmp_path / "a.rows"
    store.shared(path, fill)
    sound = path.read_bytes()
    for position, byte in enumerate(sound):
        overwrite(path, position, bytes([byte ^ 1 << chance.randrange(8)]))
        rows = store.shared(path, fill)
        assert ([rows[0], rows[1]], rows.summary["repeats"], path.read_bytes()) == (ROWS, 7, sound), position


@pytest.mark.parametrize("damage", [lambda path: overwrite(path, 0, bytes(60)), lambda path: path.write_bytes(b"")])
def test_of_the_ranks_that_have_the_file_open_one_rebuilds_it(tmp_path, capsys, damage):
    path, calls = tmp_path / "a.rows", []
    ranks = [store.shared(path, lambda writer: calls.append(1) or fill(writer)) for _ in range(3)]
    damage(path)
    assert [rank[1] for rank in ranks] == [ROWS[1]] * 3 and len(calls) == 2
    assert f"{path}: row 1 was damaged" in capsys.readouterr().err


def test_a_rank_that_cannot_write_the_shared_file_makes_its_own(tmp_path):
    path = tmp_path / "a.rows"
    rows = store.shared(path, fill)
    overwrite(path, 9, b"?")
    path.with_suffix(".lock").unlink()
    path.with_suffix(".lock").mkdir()
    assert rows[0] == ROWS[0]


def test_damage_changes_neither_the_fingerprint_nor_what_a_dry_run_reads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rows.jsonl").write_text(f'{{"prompt": "first", "answer": "{"2" * 300_000}"}}\n')
    config = Config(model={"path": "m"}, data={"train": "rows.jsonl"})
    first = open_split(config, "train")
    (memo,), (path,) = (Path("runs/.data").glob(pattern) for pattern in ("*.digest", "*.rows"))
    overwrite(memo, 0, b"1" if memo.read_text()[0] == "0" else b"0")
    overwrite(path, 1000, b"3")
    again = open_split(config, "train", keep=False)
    assert (again.fingerprint, again[0].ground_truth) == (first.fingerprint, "2" * 300_000)


def test_rows_are_rebuilt_only_from_the_same_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = Path("rows.jsonl")
    data.write_text(f'{{"prompt": "first", "answer": "{"1" * 300_000}"}}\n')
    rows = open_split(Config(model={"path": "m"}, data={"train": str(data)}), "train")
    (path,) = Path("runs/.data").glob("*.rows")
    overwrite(path, 1000, b"3")
    assert rows[0].ground_truth == "1" * 300_000
    overwrite(path, 1000, b"3")
    data.write_text('{"prompt": "other", "answer": "2"}\n')
    with pytest.raises(StorageError, match=r"row 0 is damaged.*rows\.jsonl: changed"):
        rows[0]
    assert not path.exists()
