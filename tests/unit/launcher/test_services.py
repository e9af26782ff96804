"""What the launcher checks, sizes and pins for a run with services."""

import json
import os
import sys
from pathlib import Path

import pytest

from launcher.checks import inputs
from launcher.config.settings import load
from launcher.runs import snapshot
from trainer.records import catalog
from trainer.records.inputs import Inputs

RUN = ("recipe=task/r.yaml",)
RECIPE = """\
extends: ../r.yaml
reward: reward.py:score
services:
  judge: {command: [python, judge.py, --port, {port}], ready: /health}
"""


@pytest.fixture(autouse=True)
def task(user):
    user.write("task/r.yaml", RECIPE)
    user.write("task/judge.py", "import rules\nopen('rubric.txt')\n")
    user.write("task/rules.py", "LIMIT = 1\n")
    user.write("task/rubric.txt", "be kind")
    user.write("task/reward.py", "def score(**arguments):\n    return 'RL_SERVICE_JUDGE_URL'\n")


def test_a_service_stays_in_its_recipes_folder(user):
    judge = user.settings(*RUN).services["judge"]
    assert (judge.command, judge.folder) == (["python", "judge.py", "--port", "{port}"], str(user.folder / "task"))
    changed = user.settings(*RUN, "services.judge.command=python 'a b.py'", "services.new.command=[cat]").services
    assert (changed["judge"].command, changed["judge"].folder) == (["python", "a b.py"], judge.folder)
    assert changed["new"].folder == str(user.folder)
    assert user.settings(*RUN, "services.judge=null").services == user.settings(*RUN, "services=null").services == {}


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("services.judge.redy=/", "services.judge.redy=/: unknown key; did you mean services.judge.ready?"),
        ("services.other.ready=/", "services.other.command: is required"),
        ("services.command=[cat]", "a service needs a name"),
        ("services.2nd.command=[cat]", "services.2nd: the name becomes part of a variable"),
        ("services.JUDGE.command=[cat]", "would share $RL_SERVICE_JUDGE_URL"),
        ("services.judge.ready=health", "write it like /health"),
        ("services.judge.command=[]", "at least 1 item"),
        ("services.judge.command=[cat, $PORT]", "write {port}"),
        ("services.judge.command=cat a > b", "is not run by a shell"),
        ("services.judge.command=[python, jugde.py]", "did you mean judge.py?"),
        ("services.judge.command=[judge.py]", "write [python, judge.py]"),
        ("services.judge.command=[no-such-program]", "`no-such-program` is not a program"),
        ("services.judge.command=[python judge.py]", "an item of its own"),
        ("services.judge.command=cat a >log", "`>log` would be an argument"),
        ("services.judge.command=cd sub; cat", "`sub;` would be an argument"),
        ("services.judge.command=cat 'a", "no closing quotation); write it as a list"),
        ("services.judge.command=cat -b 127.0.0.1:$PORT", "`$PORT` would be passed as it is; write {port}"),
        ("services.judge.command=cat $SCRATCH/a", "`$SCRATCH` would be passed as it is; write [bash, -c"),
        ("services.judge.command=[DEBUG=1,cat] gpus=1", "put `env` before it"),
        ("services.judge.command=python judge.py --port 8000", "has the port 8000"),
        ("services.judge.command=uvicorn judge:app", "add '--port={port}'"),
        ("services.judge.command=vllm serve org/judge", "add '--port={port}'"),
        ("services.judge.command=vllm serve ./gone --port {port}", "there is no model at"),
        ("services.judge.command=[vllm,serve,a/b,--port,'{port}'] cluster=h100", "set services.judge.gpus=1"),
        ("recipe=qwen2.5-7b-judge services.judge.gpus=1 cluster=h100", "set services.judge.gpus=2"),
        ("services.judge.command=python -m jugde", "there is no module `jugde`"),
        ("services.judge.command=cat server.js", "there is no file"),
        ("services.judge.env.HF_TOKEN=$HF_TOKEN", "a service inherits the job's variables"),
        ("services.judge.env.PORT=1", "is set by slurm-rl"),
        ("services.judge.python=env/bin/python", "is not a program"),
        ("services.judge.folder=gone", "is not a folder"),
        ("services.judge.container=gone.sif", "there is no such file"),
        ("services.judge.gpus=8 cluster=h100", "take 8 of a node's 8 GPU(s)"),
        ("services.judge.gpus=2 cluster=h100 gpus=8", "(besides 2 for services); use 6 or 12"),
        ("services.judge.gpus=2 services.judge.shared=true cluster=h100 nodes=2", "used on only one"),
        ("algorithm.name=sft reward=math", "has no effect with algorithm.name=sft"),
    ],
)
def test_mistakes_are_refused_before_the_queue(user, argument, words):
    arguments = [argument] if argument.count("=") == 1 else argument.split()
    assert words in user.refused(*RUN * (not argument.startswith("recipe=")), *arguments)


@pytest.mark.parametrize("style", ["|", ">"])
def test_a_command_may_be_written_as_for_a_shell(user, style):
    lines = f"    command: {style}\n      python judge.py \\\n      --data=~/a ~/b\n    env: {{A: ~/c, B: {{port}}}}\n"
    user.write("task/r.yaml", f"extends: ../r.yaml\nservices:\n  judge:\n{lines}")
    judge, home = user.settings(*RUN).services["judge"], Path.home()
    assert judge.command == ["python", "judge.py", f"--data={home}/a", f"{home}/b"]
    assert judge.env == {"A": f"{home}/c", "B": "{port}"}


def test_a_service_may_find_its_imports_and_its_variables_by_itself(user):
    user.write("task/judge.py", "import no_such_package\n")
    assert user.script(*RUN, "services.judge.env.PYTHONPATH=lib")
    assert user.script(*RUN, "services.judge.command=bash -c 'cat --port 1 > $LOG & python judge.py'")


def test_a_program_that_its_own_python_lacks_is_not_taken_from_the_ranks(user, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    user.write("env/bin/python", "").chmod(0o755)
    arguments = ("services.judge.python=env/bin/python", "services.judge.command=uvicorn judge:app --port {port}")
    assert "so the ranks' own would run" in user.refused(*RUN, *arguments)


def test_a_reward_whose_service_is_gone_gets_a_notice(user):
    assert "names RL_SERVICE_JUDGE_URL, which no" in user("submit", "--dry-run", *RUN, "services=null").stderr


def test_a_script_that_cannot_run_is_refused_and_a_misspelt_variable_is_named(user):
    user.write("task/reward.py", "def score(**arguments):\n    return 'RL_SERVICE_JUGDE_URL'\n")
    assert "did you mean RL_SERVICE_JUDGE_URL?" in user("submit", "--dry-run", *RUN).stderr
    user.write("task/judge.py", "import no_such_package\n")
    assert f"imports `no_such_package`, which {sys.executable} lacks" in user.refused(*RUN)


def test_a_container_mounts_a_services_environment_but_not_the_systems_prefix(user):
    user.write("env/pyvenv.cfg", "")
    pythons = (
        "services.judge.python=env/bin/python",
        "services.b.command=[python]",
        "services.b.python=/usr/bin/python3",
    )
    mounted = list(map(str, inputs.paths(user.settings(*RUN, *pythons))))
    assert str(user.folder / "env") in mounted and "/usr" not in mounted


def test_the_job_and_the_plan_count_the_gpus_of_services(user):
    sized = (*RUN, "cluster=h100", "services.judge.gpus=2")
    script = user.script(*sized, "gpus=2")
    assert "--ntasks-per-node=2\n" in script and "--gres=gpu:4\n" in script and "\nrl_service_gpus=2\n" in script
    assert "--nodes=1-2\n" in user.script(*sized, "gpus=6..12")
    plan = json.loads(user("plan", "--json", *sized, "nodes=2").stdout)
    assert (plan["gpus"], plan["service_gpus"]) == (16, 4)
    assert plan["gpu_hours"] == pytest.approx(16 * plan["steps"] * plan["seconds_per_step"] / 3600)


@pytest.mark.parametrize("edited", ["judge.py", "rules.py", "rubric.txt"])
def test_a_service_starts_in_the_runs_copy_once_a_file_has_changed(user, edited):
    settings, home = user.settings(*RUN), user.folder / "task"
    snapshot.take(code := settings.run_dir / "code/1", settings, user.folder)
    inputs, before = Inputs(settings.run_dir, code), (home / edited).read_text()
    assert inputs.service(settings.services["judge"])[0] == home
    (home / edited).write_text("changed")
    assert (inputs.service(settings.services["judge"])[0] / edited).read_text() == before
    assert any(notice.startswith(f"services: {home / edited} has changed") for notice in inputs.verify(settings))


@pytest.mark.parametrize("word", ["{}", "--rubric={}", "cat {} x"])
def test_an_absolute_path_within_a_word_leads_to_the_runs_copy(user, word):
    file = user.folder / "task/rubric.txt"
    settings = user.settings(*RUN, f"services.judge.command=[cat, '{word.format(file)}']")
    snapshot.take(code := settings.run_dir / "code/1", settings, user.folder)
    file.write_text("changed")
    folder, service = Inputs(settings.run_dir, code).service(settings.services["judge"])
    assert service.command[1] == word.format(folder / file.name) and (folder / file.name).read_text() == "be kind"


def test_a_script_in_another_folder_is_pinned_in_any_language(user):
    script = user.write("web/judge.js", "old")
    settings = user.settings(*RUN, "services.judge.command=[node, ../web/judge.js]")
    snapshot.take(code := settings.run_dir / "code/1", settings, user.folder)
    script.write_text("new")
    folder, service = Inputs(settings.run_dir, code).service(settings.services["judge"])
    assert (folder / service.command[1]).read_text() == "old"


def test_only_the_keys_that_change_no_answer_may_change_after_a_checkpoint(user):
    settings = user.settings(*RUN)
    user.write("stored.yaml", json.dumps(settings.model_dump(mode="json")))
    assert load(user.folder / "stored.yaml").services == settings.services
    manifest = {"state": {"step": 1, "underway": {}}, "data": "", "settings": settings.identity()}
    catalog.check_continues(manifest, user.settings(*RUN, "services.judge.max_restarts=9"), "")
    for change in ("services.judge.command=[cat]", "services.judge.env.ready=1", "services.judge=null"):
        with pytest.raises(catalog.UserError, match=r"services\.judge\..*fork the run"):
            catalog.check_continues(manifest, user.settings(*RUN, change), "")
