"""Reading logs that are long, or that have very long lines."""

import os
import random
import re
import tracemalloc
from pathlib import Path

import pytest

from launcher.commands import logs
from launcher.runs import Run

LIMIT = logs.MAX_LINE_BYTES


def write_run(folder, *texts):
    for number, text in enumerate(texts, 1):
        (folder / f"attempts/{number:04}").mkdir(parents=True, exist_ok=True)
        (folder / f"attempts/{number:04}/attempt").write_text("ranks=2\n")
        (folder / "logs").mkdir(exist_ok=True)
        (folder / f"logs/attempt-{number:04}.log").write_text(text)
    return Run(folder)


@pytest.fixture
def printed(capsys):
    def printed(run, rank=None, attempt=None, last=None):
        logs.print_logs(run, rank=rank, attempt=attempt, follow=False, last=last)
        return capsys.readouterr().out.splitlines()

    return printed


def test_a_huge_line_is_cut_without_being_held_in_memory(tmp_path, printed):
    run = write_run(tmp_path, f"{'a' * LIMIT}\n{'b' * (LIMIT + 1)}\nc\n")
    log = run.attempts()[0].log
    os.truncate(log, 32 << 20)  # a sparse file, which takes no space
    tracemalloc.start()
    try:
        lines = printed(run)
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()
    mark = f" [cut at 64 KiB; the whole line is in {log}]"
    assert lines == ["a" * LIMIT, "b" * LIMIT + mark, "c", r"\x00" * LIMIT + mark]


def test_a_growing_line_is_shown_once(tmp_path):
    run = write_run(tmp_path, "")
    tail, seen = logs.Tail(run), []
    for piece in ("a", "b\n" + "c" * LIMIT, "c" * 9, "c", "c" * 2 * LIMIT, "c\nd", "e\n"):
        with run.attempts()[0].log.open("a") as log:
            log.write(piece)
        seen.append([line[:2] for _, line in tail.lines(False)])
    assert seen == [[], ["ab"], ["cc"], [], [], [], ["de"]]


def test_the_tail_is_the_end_of_what_would_be_printed(tmp_path, printed):
    chance = random.Random(0)
    kinds = ["", "0: a", " 1: b", "1:", "slurm-rl: c", "srun: d", "0: " + "e" * LIMIT]
    for _ in range(25):
        texts = ("\n".join(chance.choices(kinds, [4] * 6 + [1], k=chance.randrange(7))) for _ in range(3))
        run = write_run(tmp_path, *texts)
        choice = {"rank": chance.choice([None, 0, 1]), "attempt": chance.choice([None, None, 2])}
        whole, last = printed(run, **choice), chance.randrange(9)
        assert printed(run, **choice, last=last) == whole[max(len(whole) - last, 0) :]


def test_tail_is_an_option_of_the_command(user):
    run = write_run(user.folder / "runs/a", "0: a\n1: b\n", "0: c\n1: d\n")
    run.write_record({"cluster": "h100", "steps": None, "history": [{"time": 0}]})
    run.completed.touch()
    assert user("logs", "a", "--tail", "3").stdout == "1: b\n0: c\n1: d\n"
    assert user("logs", "a", "--tail", "1", "--rank", "0", "--follow").stdout == "c\n"


def test_the_tail_reads_only_the_end(tmp_path, printed):
    def bytes_read():
        return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])

    run = write_run(tmp_path, "")
    with run.attempts()[0].log.open("r+") as log:
        log.seek(1 << 30)
        log.write("\na\nb\nc\n")
    before = bytes_read()
    assert printed(run, last=2) == ["b", "c"]
    assert bytes_read() - before < 1 << 20


def test_the_log_of_an_attempt_with_a_damaged_note_is_printed(tmp_path, printed):
    run = write_run(tmp_path, "0: a\n", "3: b\n")
    (tmp_path / "attempts/0002/attempt").write_text("")
    assert printed(run) == ["0: a", "3: b"] and printed(run, rank=3) == ["b"]
