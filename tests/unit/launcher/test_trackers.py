"""The settings of W&B and MLflow, and what is checked before the queue."""

import os

import pytest

from launcher.checks import trackers
from tests.support.wandb_server import KEY
from trainer.core.errors import UserError

WANDB, MLFLOW = "log.wandb.project=p", "log.mlflow.experiment=e"
IMAGE = ("cluster=h100", "cluster.container.image=/image.sqsh")


@pytest.fixture
def settings(user, monkeypatch):
    """Compose settings. A word in capitals before `=` is a variable of the user's shell."""
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_", "NETRC"))]:
        monkeypatch.delenv(name)
    (user.folder / "work").mkdir()
    monkeypatch.setenv("HOME", str(user.folder / "home"))
    monkeypatch.chdir(user.folder / "work")

    def compose(*words):
        variables = [word for word in words if word.partition("=")[0].isupper()]
        for word in variables:
            monkeypatch.setenv(*word.split("=", 1))
        return user.settings("recipe=../r.yaml", *(word for word in words if word not in variables))

    return compose


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["log.wandb.projekt=p"], "log.wandb.projekt=p: unknown key; did you mean log.wandb.project?"),
        (["log.wandb=p"], "is a section; set one of its keys, such as log.wandb.project"),
        (["log={wandb: {}}"], "add log.wandb.project=NAME"),
        (["log.wandb.entity=team"], "has no effect unless log.wandb.project is set"),
        (["log.mlflow.uri=http://127.0.0.1:9"], "has no effect unless log.mlflow.experiment is set"),
        (["log.wandb.project=team/p"], "a team goes in log.wandb.entity"),
        ([WANDB], "there is no API key for api.wandb.ai; run `wandb login`"),
        ([WANDB, "WANDB_MODE=ofline"], "WANDB_MODE=ofline: is not supported"),
        ([WANDB, "WANDB_BASE_URL=http://me:s3cret-word@127.0.0.1:9"], "use WANDB_API_KEY instead"),
        ([WANDB, f"cluster.env.WANDB_API_KEY={KEY}"], "would be stored in the run"),
        ([WANDB, f"cluster.setup=export WANDB_API_KEY={KEY}"], "export WANDB_API_KEY in your shell"),
        ([WANDB, f"cluster.setup=wandb login {KEY}"], "export WANDB_API_KEY in your shell"),
        ([MLFLOW, "cluster.env.MLFLOW_TRACKING_TOKEN=s3cret-word"], "would be stored in the run"),
        ([MLFLOW, "cluster.env.MLFLOW_TRACKING_URI=http://s3cret-word@127.0.0.1"], "would be stored in the run"),
        ([MLFLOW, "log.mlflow.uri=postgresql://me:s3cret-word@127.0.0.1/db"], "as MLFLOW_TRACKING_URI instead"),
        ([MLFLOW, "log.mlflow.uri=https://s3cret-word@127.0.0.1"], "as MLFLOW_TRACKING_URI instead"),
        ([MLFLOW, "log.mlflow.uri=mysql://127.0.0.1/db?password=s3cret-word"], "as MLFLOW_TRACKING_URI instead"),
        ([MLFLOW, "MLFLOW_TRACKING_URI=localhost:5000"], "must begin with http://"),
        ([MLFLOW, "log.mlflow.uri=sqlite://mlflow.db"], "names no file"),
        ([MLFLOW, "log.mlflow.uri=../r.yaml/store"], "is not a folder that you can write to"),
        ([MLFLOW, "log.mlflow.mode=online"], "needs an address"),
    ],
)
def test_a_mistake_is_named_without_its_secret(settings, words, said):
    with pytest.raises(UserError) as refusal:
        trackers.check(settings(*words))
    assert said in (message := str(refusal.value))
    assert "\n" not in message and KEY not in message and "s3cret-word" not in message


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([f"cluster.setup=export WANDB_API_KEY={KEY}"], ""),  # no tracker is on
        ([WANDB, f"WANDB_API_KEY={KEY}"], ""),
        ([WANDB, "log.wandb.entity=team", "log.wandb.mode=disabled"], ""),
        ([WANDB, "WANDB_MODE=disabled"], "is not used, because WANDB_MODE=disabled"),
        ([WANDB, "WANDB_MODE=offline"], "upload the run later with `wandb sync "),
        ([WANDB, "cluster.offline=true"], "W&B is offline"),
        ([WANDB, f"WANDB_API_KEY={KEY}", "WANDB_DIR=/scratch"], "WANDB_DIR: not used"),
        ([WANDB, "cluster.setup=export WANDB_API_KEY=$(cat ~/key)"], "unless the profile provides the key"),
        ([MLFLOW], "a store of this run's own"),
        ([MLFLOW, "MLFLOW_TRACKING_URI=https://me:s3cret-word@127.0.0.1"], ""),
        ([MLFLOW, "log.mlflow.uri=postgresql://me@127.0.0.1:5432/db"], ""),
    ],
)
def test_what_can_work_is_accepted(settings, capsys, words, said):
    trackers.check(settings(*words))
    printed = capsys.readouterr().err
    assert said in printed if said else not printed


def test_a_login_counts_for_its_own_server_and_where_the_job_can_read_it(settings, user):
    user.write("home/.netrc", f"machine 127.0.0.1:9\n  login user\n  password {KEY}\n")
    with pytest.raises(UserError, match="there is no API key"):
        trackers.check(settings(WANDB))
    user.write("home/.config/wandb/settings", "[default]\nbase_url = http://127.0.0.1:9\n")
    trackers.check(settings(WANDB))
    with pytest.raises(UserError, match="the container cannot read the API key"):
        trackers.check(settings(WANDB, *IMAGE))
    trackers.check(settings(WANDB, *IMAGE, f"cluster.container.mounts=[{user.folder}/home]"))


def test_a_missing_client_is_refused_unless_the_nodes_have_a_python_of_their_own(settings, user):
    user.write("hidden/sitecustomize.py", "import sys\nsys.modules['mlflow'] = None\n")
    hidden = f"cluster.env.PYTHONPATH={user.folder}/hidden"
    with pytest.raises(UserError, match=r"log.mlflow.experiment=e: .* lacks `mlflow`; .*'\.\[mlflow\]'"):
        trackers.check(settings(MLFLOW, hidden))
    trackers.check(settings(MLFLOW, hidden, *IMAGE))


def test_a_run_from_before_the_trackers_needs_new_code_for_them(settings, user):
    trackers.check(settings(), user.folder)
    with pytest.raises(UserError, match=r"log\.mlflow\.experiment=e: .* add --refresh-code"):
        trackers.check(settings(MLFLOW), user.folder)


@pytest.mark.parametrize(
    ("words", "offline"),
    [
        ([], True),
        (["log.wandb.mode=online"], False),
        (["WANDB_MODE=online"], False),
        (["cluster.env.WANDB_BASE_URL=http://127.0.0.1:9"], False),
    ],
)
def test_offline_nodes_keep_wandb_offline_unless_the_user_knows_better(settings, words, offline):
    variables = trackers.environment(settings(WANDB, "cluster.offline=true", *words))
    assert variables == ({"WANDB_MODE": "offline"} if offline else {})


def test_a_container_mounts_the_folder_of_a_local_store(settings, user):
    for uri in (f"sqlite:///{user.folder}/model/m.db", f"file://{user.folder}/model/new", f"{user.folder}/model"):
        assert trackers.paths(settings(MLFLOW, f"log.mlflow.uri={uri}")) == [user.folder / "model"]
    assert trackers.paths(settings(MLFLOW, "log.mlflow.uri=http://127.0.0.1:9")) == []


def test_a_tiny_run_sends_only_to_a_tracker_that_the_command_line_names(settings):
    both = settings(WANDB, MLFLOW, "log.mlflow.uri=http://127.0.0.1:9")
    assert trackers.tiny_overrides(both, []) == {"log.wandb.mode": "offline", "log.mlflow.mode": "offline"}
    assert trackers.tiny_overrides(both, ["log.mlflow.uri"]) == {"log.wandb.mode": "offline"}
    assert trackers.tiny_overrides(settings(), []) == {}
