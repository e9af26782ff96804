"""A job with an environment is preempted in the middle of its episodes, and equals one that is left alone."""

import json

from tests.support import chaos, games, tiny
from tests.support.cluster import causes
from tests.support.jobs import TWO_NODES

# In the second step of the first attempt, every episode waits in its third turn until the attempt is ended.
HELD = f"""{games.COUNT}

import os, pathlib

class Held(Count):
    turns = 0

    def step(self, reply):
        run, attempt = (pathlib.Path(os.environ[name]) for name in ("RL_RUN_DIR", "RL_ATTEMPT_DIR"))
        self.turns += 1
        second_step = (run / "metrics.jsonl").read_text().count("\\n") == 2
        while run.name == "hit" and attempt.name == "0001" and second_step and self.turns == 3:
            (attempt / "held").touch()
            time.sleep(0.1)
        return super().step(reply)
"""


def test_a_preemption_within_episodes_changes_nothing(slurm, user, model):
    data = tiny.make_data(user.folder / "rows.jsonl", [{"prompt": f"{n}?"} for n in range(6)])
    settings = [
        *(*TWO_NODES, "cluster.partition=requeue-grace", f"model.path={model}", f"data.train={data}"),
        *(f"data.eval={data}", f"environment={games.write(user.folder, HELD, 'Held')}", "log.samples=all"),
        *("algorithm.prompts_per_step=4", "algorithm.samples_per_prompt=4", "train.steps=3", "train.lr=3e-3"),
        *("rollout.max_new_tokens=3", "rollout.max_turns=4", "rollout.lock_step=true", "scoring.timeout_seconds=600"),
    ]
    whole = user.submit(*settings, "name=whole", "--wait")
    run = user.submit(*settings, "name=hit")
    (user.folder / "held.py").write_text("raise SystemExit('edited after the submission')")
    run.until((run.folder / "attempts/0001/held").exists, 300)
    slurm.preempt(run.job_id)

    assert causes(run.end()) == ["preempted", "completed"]
    (line,) = (line for line in run.log(2).splitlines() if "unfinished episodes" in line)
    assert " 0 finished" not in line and " 0 unfinished" not in line
    chaos.assert_same(run, whole)
    printed = [user("samples", each.name, "--json").stdout for each in (run, whole)]
    assert printed[0] == printed[1] and len(records := printed[0].splitlines()) == 3 * 16
    assert sum(row["turns"] for row in map(json.loads, records[:16])) == 16 * run.metrics()[1]["train/turns"]
