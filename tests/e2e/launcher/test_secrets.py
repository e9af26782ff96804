"""Secrets in the settings keep working, and only their owner can read them."""

import json
import time

import pytest

from launcher.config import settings
from trainer.core import secrets


@pytest.mark.parametrize(
    ("values", "found"),
    [
        ({"reward_kwargs": {"api_key": "open sesame", "judge": {"apiKey": 123456}}}, {"open sesame", "123456"}),
        (
            {"env": {"OPENAI_KEY": "abcd", "WANDB_API_KEY": "e1f2", "AWS_SECRET_ACCESS_KEY": "g/h+"}},
            {"abcd", "e1f2", "g/h+"},
        ),
        (
            {"token": "a1b2c3", "judge_key": "XyZw", "headers": {"Authorization": "Basic abc"}},
            {"a1b2c3", "XyZw", "Basic abc"},
        ),
        (["export HF_TOKEN=abcd; export DB_PASSWORD='a b c'", 'X_TOKEN="q1w2" run'], {"abcd", "a b c", "q1w2"}),
        (["serve", "--api-key", "abcd", "--port", "8000", "--hf-token=efgh"], {"abcd", "efgh"}),
        (["curl -H 'Authorization: Bearer abc.def.ghi' --password hunter"], {"abc.def.ghi", "hunter"}),
        ({"url": "https://me:pa55@host/v1?api_key=k3y1&n=2"}, {"pa55", "k3y1"}),
        (["reward_kwargs={api_key: abcd, n: 1}", "reward_kwargs.api_key=a,b;c d"], {"abcd", "a,b;c d"}),
        ({"note": "hf_" + "a" * 30}, {"hf_" + "a" * 30}),
        ({"a": "sk-" + "aB3" * 16, "b": "sk-proj-" + "a_B-" * 12}, {"sk-" + "aB3" * 16, "sk-proj-" + "a_B-" * 12}),
        (["name=hf_finetuning_experiments_with_a_long_name", "sk-qwen-7b-baseline-seed-1", "/x/hf_" + "a" * 34], set()),
        ({"answer_key": "answer_v1", "api_key": "EMPTY", "OPENAI_API_KEY": "EMPTY"}, set()),
        ({"eos_token": "<|im_end|>", "answer_key": "final_answer", "max_tokens": 4096, "pass_rate": "0.125"}, set()),
        ({"MAX_TOKENS": "4096", "HF_TOKEN_PATH": "/a/token", "AUTH_USER": "root", "hf_token": True}, set()),
        (["export HF_TOKEN=$(cat ~/token)", 'export A_KEY="$B"', "Find the key: A1B2. Then stop."], set()),
    ],
)
def test_secrets_are_known_by_name_or_form(values, found):
    assert secrets.find(values) == found
    assert not any(secret in json.dumps(secrets.masked(values)) for secret in found)
    assert found or secrets.masked(values) == values


def test_a_secret_that_is_an_ordinary_word_is_masked_only_beside_its_name():
    secrets.learn({"password": "parsnip"})
    assert secrets.mask("runs/parsnip-1\nexport DB_PASSWORD=parsnip\n") == "runs/parsnip-1\nexport DB_PASSWORD=***\n"


@pytest.mark.parametrize("piece", ["a=", "a: ", "password=", "key='"])
def test_the_time_to_search_a_long_line_is_linear(piece):
    def seconds(count):
        start = time.process_time()
        secrets.find(piece * (count // len(piece)))
        return time.process_time() - start

    assert seconds(120_000) < 10 * seconds(24_000) + 0.1


def given(tag):
    return (
        *("recipe=r.yaml", "cluster=h100", "reward=kw.py:score", f"reward_kwargs.api_key=FAKE1{tag}"),
        *(f"cluster.setup=[export HF_TOKEN=FAKE2{tag}]", f"cluster.env.OPENAI_KEY=FAKE3{tag}'&<"),
        f"rollout.vllm.hf_token=FAKE4{tag}",
    )


def readable_with_secrets(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.stat().st_mode & 0o077)
    return [str(path) for path in files if b"FAKE" in path.read_bytes() or "FAKE" in str(path)]


@pytest.fixture
def queueing(user):
    user.on_path("sbatch", "echo Submitted batch job $RANDOM")
    user.on_path("squeue", "exit 0")
    user.write("kw.py", "def score(**arguments): return 0")
    return user


def test_no_output_report_or_shared_file_holds_a_secret(queueing):
    user = queueing
    printed = [
        user("submit", "--dry-run", *given("d")).output,
        user("submit", *given("e"), "rollout.hf_token=FAKE5", code=2).output,
    ]
    printed += [user("submit", *given(name), f"name={name}").output for name in "ab"]
    printed.append(user("submit", *given("s")[:3], "--sweep", "reward_kwargs.api_key=FAKE6,FAKE7", "name=sweep").output)
    printed += [user("resume", "a", "reward_kwargs.api_key=FAKE8").output, user("report", "a", "b").output]
    user.write("runs/b/attempts/0001/attempt", "job=1\nstart=1\nranks=1\nnodes=n\n")
    user.write("runs/b/logs/attempt-0001.log", "+ export HF_TOKEN=FAKE2b\n").chmod(0o600)
    printed.append(log := user("logs", "b").output)
    assert "HF_TOKEN=***" in log and "HF_TOKEN=***" in printed[0] and "only you can read" in printed[2]
    assert "FAKE" not in "".join(printed)
    assert not readable_with_secrets(user.folder)
    assert settings.load(user.folder / "runs/a/config.yaml").reward_kwargs == {"api_key": "FAKE8"}
    assert "export HF_TOKEN=FAKE2a" in (user.folder / "runs/a/job.sbatch").read_text()


def test_a_run_without_secrets_stays_readable_and_a_private_reward_stays_private(queueing):
    user = queueing
    user.write("kw.py", "KEY = 'FAKE'\ndef score(**arguments): return len(open('key.txt').read())").chmod(0o600)
    user.write("key.txt", "FAKE").chmod(0o600)
    user("submit", *given("a")[:3], "name=a")
    usual = user.write("usual", "").stat().st_mode
    assert {(user.folder / "runs/a" / name).stat().st_mode for name in ("config.yaml", "job.sbatch")} == {usual}
    assert (user.folder / "runs/a/code/1/reward-files/files/key.txt").exists()
    assert not readable_with_secrets(user.folder)


def test_copies_are_private_because_only_a_folder_may_protect_the_originals(queueing):
    user = queueing
    user.write("private/kw.py", "KEY = 'FAKE'\ndef score(**arguments): return len(open('private/key.txt').read())")
    user.write("private/key.txt", "FAKE")
    user.write("private/rows.jsonl", '{"prompt": "FAKE", "answer": "1"}\n').parent.chmod(0o700)
    user("submit", *given("a")[:2], "name=a", "reward=private/kw.py:score", "data.train=private/rows.jsonl")
    run = user.folder / "runs/a"
    copies = [path for name in ("kw.py", "key.txt", "rows.jsonl") for path in run.rglob(name)]
    assert len({path.name for path in copies}) == 3
    for path in copies:
        assert any(not folder.stat().st_mode & 0o077 for folder in path.parents if folder.is_relative_to(run))
