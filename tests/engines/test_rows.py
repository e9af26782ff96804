"""The job checks the rows itself, so that no row ends a run after its first step."""

from tests.support import tiny
from tests.support.chats import ask, reply

SFT = {"algorithm": {"name": "sft", "prompts_per_step": 1}, "rollout": {}, "reward": "math"}


def test_a_bad_row_ends_the_job_before_step_1(new_run, tmp_path):
    rows = [{"messages": [ask(), reply(**keys)]} for keys in ({}, {}, {}, {"reasoning_content": "four and four."})]
    run = new_run(
        SFT | {"data": {"train": tiny.make_data(tmp_path / "rows.jsonl", rows), "shuffle": False}, "eval": {}}
    )
    failure = run.go(1, ends=2).note("failure")
    assert failure["cause"] == "user_error" and "rows.jsonl:4: the chat template leaves out" in failure["error"]
    assert not run.metrics()
