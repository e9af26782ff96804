"""Models and data from the hub: choosing files, pinning, `fetch` and offline profiles."""

import fcntl
import json
import shutil

import pytest
from huggingface_hub import constants

from launcher.checks import fetch, hub_cache, inputs
from launcher.checks import model as model_checks
from launcher.checks import rows as row_checks
from tests.support.hub import served
from trainer.core.errors import UserError
from trainer.data import open_split
from trainer.models import hub as models_hub

CARD = """---
configs:
- config_name: main
  data_files: [{split: train, path: main/train-*}, {split: test, path: main/test-*}]
- config_name: other
  data_dir: more
---
"""
ONLINE = ("recipe=r.yaml", "model.path=org/model", "data.train=org/sums", "cluster=h100", "gpus=1")
OFFLINE = (*ONLINE, "cluster.offline=true")


def rows(*prompts):
    return "".join(json.dumps({"prompt": prompt, "answer": "1"}) + "\n" for prompt in prompts)


SUMS = {
    "README.md": CARD,
    "main/train-00000-of-00002.jsonl": rows("a"),
    "main/train-00001-of-00002.jsonl": rows("b"),
    "main/test-00000-of-00001.jsonl": rows("c"),
    "more/validation.csv": "prompt,answer\nd,1",
    "more/train.jsonl": rows("e"),
}


@pytest.fixture
def hub(user, monkeypatch):
    with served() as hub:
        # The client has read its environment already.
        for name, value in {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(user.folder / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        model = {
            "config.json": (user.folder / "model/config.json").read_text(),
            "model.safetensors": "weights",
            "tokenizer.json": json.dumps({"model": {"vocab": {"a": 0}}}),
            "chat_template.jinja": "{{ messages }}",
        }
        for name in ("org/model", "org/teacher", "org/chat"):
            hub.publish(name, model)
        hub.publish("datasets/org/sums", SUMS)
        hub.publish("datasets/org/contest", {"data/all.jsonl": rows("f"), "dataset_infos.json": "{}"})
        shards = {f"data/{name}-00000-of-00001.jsonl": rows(name) for name in ("train", "train_1M")}
        hub.publish("datasets/org/sized", shards)
        yield hub


def prompts(settings, split):
    return [row.messages[0]["content"] for row in open_split(settings, split)]


@pytest.mark.parametrize(
    ("split", "spec", "expected"),
    [
        ("train", "org/sums", ["a", "b"]),
        ("eval", "org/sums", ["c"]),
        ("train", "org/sums:test", ["c"]),
        ("eval", "org/sums:other", ["d"]),
        ("eval", "org/sums:other:train", ["e"]),
        ("eval", "org/contest", ["f"]),
        ("train", "org/sized", ["train"]),
        ("train", "[org/sized:train_1M,org/contest]", ["train_1M", "f"]),
    ],
)
def test_a_config_and_a_split_choose_the_files_and_no_others_are_fetched(user, hub, split, spec, expected):
    assert prompts(user.settings("recipe=r.yaml", f"data.{split}={spec}"), split) == expected
    assert len(list(user.folder.glob("cache/*/snapshots/*/*/*"))) == len(expected)


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (
            "data.train=org/sums:dev",
            "data.train=org/sums: has no split `dev`; write org/sums:main:SPLIT with one of tr",
        ),
        ("data.train=org/sums:mian:train", "has no config `mian`"),
        ("data.train=org/contest data.eval=org/contest", "has no split that is meant for data.eval"),
        ("data.train=org/sums@v9", "cannot be fetched from the hub at revision v9"),
        ("data.train=org/none", "data.train=org/none: is not a local folder, and cannot be fetched"),
        ("algorithm.name=distillation teacher.path=org/none", "teacher.path=org/none: is not a local folder"),
    ],
)
def test_what_the_hub_lacks_is_named(user, hub, arguments, says):
    assert says in user.refused("recipe=r.yaml", *arguments.split())


def test_everything_is_pinned_and_a_later_commit_changes_nothing(user, hub):
    more = ("algorithm.name=distillation", "teacher.path=org/teacher", "data.chat_template=org/chat")
    pinned = model_checks.check(user.settings(*ONLINE, *more, "data.eval=[org/sums,data.jsonl]"), dry=False)
    commit = hub.heads["datasets/org/sums"]
    assert (pinned.model.revision, pinned.teacher.revision) == (hub.heads["org/model"], hub.heads["org/teacher"])
    assert pinned.data.chat_template == f"org/chat@{hub.heads['org/chat']}"
    assert pinned.data.train == f"org/sums:main:train@{commit}"
    assert pinned.data.eval == [f"org/sums:main:test@{commit}", str(user.folder / "data.jsonl")]
    assert not list(user.folder.glob("cache/**/*.safetensors"))
    hub.publish("datasets/org/sums", SUMS | {"main/train-00000-of-00002.jsonl": rows("new")})
    assert (prompts(pinned, "train"), prompts(user.settings(*ONLINE), "train")) == (["a", "b"], ["new", "b"])


def test_a_dry_run_asks_the_hub_nothing(user, hub):
    notices = user("submit", "--dry-run", *ONLINE).stderr
    assert "model.path=org/model is not in the hub's cache" in notices and "data.train=org/sums is not" in notices
    assert hub.requests == []


@pytest.mark.parametrize("lost", ["model.safetensors", "tokenizer.json", "train-00001-of-00002.jsonl"])
@pytest.mark.parametrize("listed", [True, False], ids=["listed", "older client"])
def test_an_offline_profile_takes_only_what_is_wholly_fetched(user, hub, capsys, lost, listed):
    arguments = (*OFFLINE, f"cluster.env.HF_HOME={user.folder}/theirs")
    assert "run `python -m launcher fetch`" in user.refused(*arguments)
    assert hub.requests == []
    fetch.fetch_all(arguments)
    pins = capsys.readouterr().out.split()
    assert pins == [
        f"data.train=org/sums:main:train@{hub.heads['datasets/org/sums']}",
        f"model.revision={hub.heads['org/model']}",
    ]
    for folder in user.folder.glob("theirs/hub/*/trees") if not listed else ():
        shutil.rmtree(folder)
    hub.requests.clear()
    for script in (user.script(*arguments), user.script(*arguments, *pins)):
        assert "export HF_HUB_OFFLINE=1" in script and f"export HF_HUB_CACHE={user.folder}/theirs/hub" in script
    next(user.folder.glob(f"theirs/hub/*/snapshots/**/{lost}")).unlink()
    assert f"is not fully cached in {user.folder}/theirs/hub" in user.refused(*arguments)
    assert hub.requests == [] and not (user.folder / "cache").exists()


@pytest.mark.parametrize("revision", ["", "--revision main", "--revision=main"])
def test_a_model_that_vllm_serves_is_fetched_and_pinned(user, hub, revision):
    judge = (f"services.judge.command=vllm serve org/chat {revision} --port {{port}}", "services.judge.gpus=1")
    fetch.fetch_all(OFFLINE)
    assert "services.judge.command=org/chat: is not fully cached" in user.refused(*OFFLINE, *judge)
    fetch.fetch_all([*OFFLINE, *judge])
    pinned = model_checks.check(user.settings(*OFFLINE, *judge), dry=False)
    command = ["vllm", "serve", "org/chat", "--port", "{port}", f"--revision={hub.heads['org/chat']}"]
    assert pinned.services["judge"].command == command
    hub.publish("org/chat", {"config.json": "{}"})
    online = pinned.changed({"cluster.offline": False})
    assert model_checks.check(online, dry=False).services["judge"].command == command
    assert hub_cache.environment(user.settings("recipe=r.yaml", "cluster=h100", "cluster.offline=true", *judge))


def test_a_job_without_the_hub_reads_what_was_fetched(user, hub, monkeypatch):
    fetch.fetch_all(OFFLINE)
    pinned = model_checks.check(user.settings(*OFFLINE), dry=False)
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert (prompts(pinned, "train"), hub.requests) == (["a", "b"], [])


def test_a_cache_that_a_container_sees_at_another_path_is_filled_outside_it(user, hub):
    image = ("cluster.container.image=i.sqsh", f"cluster.container.mounts={user.folder}/out:/inside")
    arguments = (*OFFLINE, *image, "cluster.env.HF_HOME=/inside/hf")
    fetch.fetch_all(arguments)
    assert (user.folder / "out/hf/hub/models--org--model").is_dir()
    assert hub_cache.environment(model_checks.check(user.settings(*arguments), dry=False)) == {
        "HF_HUB_CACHE": "/inside/hf/hub"
    }


def test_a_container_gets_the_cache_the_globbed_files_and_the_datas_copy(user, hub):
    user.write("parts/a.jsonl", rows(*map(str, range(10_000))))
    settings = user.settings(*ONLINE, "cluster.container.image=i.sqsh", "data.eval=parts/*.jsonl")
    row_checks.check(settings)
    assert set(inputs.paths(settings)) == {user.folder / name for name in ("cache", "parts", "runs/.data")}


def test_an_offline_profile_cannot_be_contradicted(user):
    with pytest.raises(UserError, match=r"cluster\.offline=true sets it to 1"):
        user.settings(*OFFLINE, "cluster.env.HF_HUB_OFFLINE=0")


@pytest.fixture
def gated(user, hub, monkeypatch):
    """Makes org/model gated, and returns the shell's token file."""
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(user.folder / "home/token"))
    monkeypatch.delenv("HF_TOKEN", raising=False)
    model_checks.check(user.settings(*ONLINE), dry=False)  # as when another user has put the config into a shared cache
    hub.gates["org/model"] = "hf_right"
    return user.write("home/token", "")


def test_weights_that_the_hub_would_withhold_are_found_at_submission(user, gated):
    assert "model.path=org/model: is gated or private, and no token was found" in user.refused(*ONLINE)
    gated.write_text("hf_wrong")
    assert "the hub refuses your token" in user.refused(*ONLINE)
    gated.write_text("hf_right")
    assert model_checks.check(user.settings(*ONLINE), dry=False).model.revision


def test_the_token_in_the_profiles_hub_folder_is_used_at_submission(user, gated):
    user.write("theirs/token", "hf_right\n")
    fetch.fetch_all([*ONLINE, f"cluster.env.HF_HOME={user.folder}/theirs"])
    assert list(user.folder.glob("theirs/hub/**/model.safetensors"))


def test_a_large_download_is_announced_until_it_has_been_fetched(user, hub, capsys):
    hub.claimed_bytes = 2**30
    for announced in (True, False):
        model_checks.check(user.settings(*ONLINE), dry=False)
        assert ("GPUs would wait for the download" in capsys.readouterr().err) == announced
        fetch.fetch_all(ONLINE)


def test_a_cache_on_a_file_system_without_locks_is_filled(user, hub, monkeypatch):
    def unsupported(*arguments):
        raise OSError(524, "Unknown error 524")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    folder = models_hub.fetch(user.settings(*ONLINE).model)
    assert (folder / "model.safetensors").read_text() == "weights"


def test_a_download_reports_progress_within_a_file(user, hub, monkeypatch):
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 1)
    reports = []
    cache = models_hub.Cache(on_progress=lambda: reports.append(len(list(user.folder.glob("cache/**/*.incomplete")))))
    models_hub.fetch(user.settings(*ONLINE).model, cache=cache, patterns=["model.safetensors"])
    assert reports.count(1) >= len("weights")  # each came while the file was still being written
