"""The commands apply the trackers' checks and defaults."""

from launcher.commands import tiny
from tests.support.wandb_server import KEY

IMAGE = ("cluster=h100", "cluster.container.image=/image.sqsh")


def test_submit_checks_the_trackers_and_stores_no_key(user, monkeypatch, tmp_path_factory):
    for name in ("MLFLOW_TRACKING_URI", "WANDB_BASE_URL", "WANDB_MODE"):
        monkeypatch.delenv(name, raising=False)
    assert "needs an address" in user.refused("recipe=r.yaml", "log.mlflow.experiment=e", "log.mlflow.mode=online")
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    store = tmp_path_factory.mktemp("store")
    trackers = ("log.wandb.project=p", "log.mlflow.experiment=e", f"log.mlflow.uri=sqlite:///{store}/m.db")
    script = user.script("recipe=r.yaml", *trackers, *IMAGE, "cluster.offline=true")
    assert "export WANDB_MODE=offline" in script and f"{store}:{store}" in script and KEY not in script


def test_a_tiny_run_is_offline_and_doctor_refuses_trackers(user):
    user.write("tracked.yaml", "extends: quickstart\nmodel: {path: Qwen/Qwen3-30B-A3B}\nlog: {wandb: {project: p}}\n")
    assert "log.wandb.mode=offline" in tiny.tiny_arguments(["recipe=tracked.yaml"])
    assert "cannot be set" in user("doctor", "log.wandb.project=p", code=2).stderr
