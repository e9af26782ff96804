"""Runs with a service that dies, with real ranks and a real server."""

import os

import pytest

from tests.support import services, tiny
from tests.support.games import SHORT
from tests.support.harness import rank, until


def judged(folder, **settings):
    reward = tiny.make_reward(folder / "reward.py", services.REWARD)
    return {"reward": reward, "services": {"judge": services.judge(folder, **settings)}}


def test_a_service_that_keeps_dying_ends_the_run_with_a_save_and_the_resumed_run_is_the_same(
    new_run, unbroken, tmp_path
):
    run = new_run(judged(tmp_path, dies_at=35, deaths=3, max_restarts=1))
    first = run.start(2)
    assert sorted(first.finish()) == [1, 75]
    failure = first.note("failure")
    assert failure["cause"] == "service_failed" and "the judge is out of order" in failure["error"]
    assert "exited with status 3" in first.notices and run.checkpoints() and "Traceback" not in first.log
    until(lambda: not services.processes(tmp_path))
    assert "is restarted (1 of 1)" in run.go(2).notices
    assert not services.processes(tmp_path)
    run.assert_equals(unbroken(2))


def column(key, run):
    return [row.get(key) for row in run.metrics()]


def on_own_node():
    os.environ.update(RL_NODE=f"node-{rank()}", LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")


@pytest.mark.full
@pytest.mark.parametrize(("shared", "more"), [(True, {}), (False, {}), (True, {"rollout.gpus": 1})])
def test_nodes_share_a_service_or_have_their_own(new_run, tmp_path, shared, more):
    more |= {"train.steps": 3}
    run, whole = new_run(judged(tmp_path, dies_at=20, deaths=1, shared=shared) | more), new_run(more)
    assert "is restarted" in run.go(2, hook=on_own_node).notices
    assert len(list(run.dir.glob("logs/service-judge.*"))) == 2 - shared and not list(run.dir.glob(".service-token*"))
    whole.go(2)
    run.assert_equals(whole)


@pytest.mark.full
@pytest.mark.parametrize("name", ["Game", "Once"])
def test_episodes_go_on_after_a_restart_that_outlasts_every_other_limit(new_run, tmp_path, name):
    (tmp_path / "game.py").write_text(services.GAME)
    changes = SHORT | {"environment": f"{tmp_path}/game.py:{name}", "reward": "none", "rollout.lock_step": True}
    changes |= {"scoring": {"outage_minutes": 0, "timeout_seconds": 4}}
    slow = {"command": ["bash", "-c", "sleep 5; exec python judge.py"]}
    whole = new_run(changes | {"services": {"judge": services.judge(tmp_path)}})
    whole.go()
    run = new_run(changes | {"services": {"judge": services.judge(tmp_path, dies_at=70, deaths=1, **slow)}})
    assert "is restarted" in run.go().notices
    if name == "Game":
        run.assert_equals(whole)
    else:  # its episodes have started again, and so shared other batches in vLLM
        assert column("train/reward", run) == column("train/reward", whole)
        assert any(column("train/restarted_episodes", run)) and not any(column("train/reward_faults", run))


@pytest.mark.full
def test_no_process_outlives_ranks_that_are_killed(new_run, tmp_path):
    attempt = new_run(judged(tmp_path) | {"train.steps": 10_000}).start()
    until(lambda: "is ready on port" in attempt.log)
    assert len(services.processes(tmp_path)) == 2
    attempt.kill()
    until(lambda: not services.processes(tmp_path))
