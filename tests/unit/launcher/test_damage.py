"""A damaged record gives no traceback, and hides no other run."""

import json
import random

import pytest

from launcher.commands import display
from launcher.commands.suite import verdicts
from launcher.commands.suite.record import Member, Record
from launcher.runs import Run, registry, status
from trainer.core import files
from trainer.core.errors import UserError

VALUES = [None, True, -1, 10**400, 1.5, float("nan"), "", "x", "\0", "²", [], [None], ["x"], [{}], {}, {"a": 1}]
RECORD = {"cluster": "local", "steps": 2, "gates": ["train/reward@last > 0"], "workdir": "/", "code": 1}
ROW = {"train/reward": 0.5, "time/step": 1, "time/unix": 1500, "time/total_gpu_seconds": 9}
FILES = {
    "run.json": json.dumps({"version": 1, "history": [{"time": 1}]} | RECORD),
    "jobs": "local-7 process elsewhere 7\n",
    "cancelled": "local-6\n",
    "job.sbatch": "rl_run=/gone/run\n",
    "metrics.jsonl": "".join(json.dumps({"step": step} | ROW) + "\n" for step in (1, 2)),
    "attempts/0001/attempt": "job=local-7\npid=7\nnodes=n\nranks=1\nrestart=0\nstart=1000\n"
    "end=2000\ncause=crash\nnext=none\n",
    "attempts/0001/failure": "cause=crash\nerror=it broke\nrank=0\nnode=n\n",
    "attempts/0001/progress": "first_step=0\nstep=2\nseconds_left=0.0\n",
    "attempts/0001/saved": "step=1\n",
    "attempts/0001/notices": "a notice\n",
}


def make(user, name):
    for path, text in FILES.items():
        user.write(f"runs/{name}/{path}", text)
    registry.remember(run := Run(user.folder / "runs" / name))
    return run


def changed(value, rng):
    """Return a JSON value with one part replaced or removed."""
    if not (value and isinstance(value, dict | list)) or rng.random() < 0.1:
        return rng.choice(VALUES)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.2:
        del value[key]
    else:
        value[key] = changed(value[key], rng)
    return value


def damaged(content, rng):
    """Return the bytes of a file after a cut, a hole, a flipped bit, noise, or a wrong value in one line."""
    start, end = sorted(rng.randrange(len(content)) for _ in range(2))
    lines = content.decode().splitlines()
    line = lines[index := rng.randrange(len(lines))]
    if line.startswith("{"):
        lines[index] = json.dumps(changed(json.loads(line), rng))
    else:
        lines[index] = f"{line.partition('=')[0]}={rng.choice(VALUES)}"
    return rng.choice(
        [
            content[:start],
            content[:start] + bytes(end - start) + content[end:],
            content[:start] + bytes([content[start] ^ 1 << rng.randrange(8)]) + content[start + 1 :],
            rng.choice([b"", rng.randbytes(50), b"[" * 20000 + b"\n"]),
            *["".join(line + "\n" for line in lines).encode()] * 4,
        ]
    )


def test_random_damage_to_one_run_spoils_nothing_else(user):
    good, bad, rng = make(user, "good"), make(user, "bad"), random.Random(0)
    expected = status.query([good])[0]
    paths = [*(bad.folder / name for name in FILES), user.folder / "state/slurm-rl/runs.jsonl"]
    for path in paths * 30:
        content = path.read_bytes()
        path.write_bytes(damaged(content, rng))
        bad.completed.unlink(missing_ok=True)
        if rng.random() < 0.5:
            bad.completed.touch()
        found = {one.run: one for one in status.query(registry.all_runs())}
        assert found["good"] == expected
        try:
            status.with_gates(bad, found["bad"])
        except UserError as error:
            assert path.name == "run.json" and str(path) in str(error)
        display.details(found["bad"])
        json.dumps(found["bad"], default=vars, allow_nan=False)
        path.write_bytes(content)


def test_random_damage_to_a_suites_record_is_named_or_harmless(user):
    published = {"tokens_per_second_per_gpu": 5.0, "source": "a paper"}
    record = Record("s", "/", [], members=[Member("a", published, True, [str(make(user, "a").folder)])])
    record.set_folder(user.folder / "elsewhere")
    record.create()
    record.path.write_text(json.dumps(json.loads(record.path.read_text())))
    rng, refused = random.Random(0), 0
    for path in [record.path, record.path, user.folder / "state/slurm-rl/suites.jsonl"] * 40:
        content = path.read_bytes()
        path.write_bytes(damaged(content, rng))
        try:
            found = Record.find("s")
            verdicts.print_table(found, verdicts.outcomes_of(found.members))
        except UserError:
            refused += 1
        path.write_bytes(content)
    assert 0 < refused < 120


def test_status_names_an_empty_note_and_lists_every_run(user):
    make(user, "good")
    (note := make(user, "bad").folder / "attempts/0001/attempt").write_text("")
    listing = user("status")
    assert "good" in listing.stdout and "bad" in listing.stdout
    assert f"{note}: is damaged" in listing.stderr and "good" not in listing.stderr


def test_a_key_that_run_json_has_lost_is_reported_as_damage(user):
    run = make(user, "a")
    run.write_record({key: value for key, value in run.record().items() if key != "workdir"})
    with pytest.raises(UserError, match=r"run\.json: is damaged"):
        run.record()["workdir"]


def test_a_line_that_is_appended_to_a_torn_one_survives(user):
    run = make(user, "a")
    (run.folder / "jobs").write_text("12 subm")
    run.append("jobs", "13 submitted")
    assert run.has_job("13") and not run.has_job("12")


def test_rows_are_read_backwards_as_they_are_forwards(tmp_path):
    rng, path = random.Random(0), tmp_path / "rows.jsonl"
    for _ in range(30):
        text = "".join(json.dumps({"a": "x" * rng.choice([0, 9, 9000, 40000])}) + "\n" for _ in range(5))
        path.write_text(text[: rng.choice([-1, None, rng.randrange(len(text))])])
        assert list(files.last_rows(path)) == files.read_rows(path)[::-1]


def test_a_checkpoint_that_its_attempt_had_no_time_to_note_counts_once_the_next_has_used_it(user):
    make(user, "run")
    user.write("runs/run/attempts/0002/attempt", FILES["attempts/0001/attempt"])
    user.write("runs/run/attempts/0002/progress", "first_step=2\nstep=2\nseconds_left=0.0\n")
    attempts = json.loads(user("status", "run", "--json").stdout)["attempts"]
    assert [attempt["steps_gained"] for attempt in attempts] == [2, 0]
