"""A run pins its inputs, and `resume` and forks never replace or misread its results."""

import json
import os
import random
import shutil
import signal

import pytest

from launcher.checks.inputs import paths as input_paths
from launcher.config import settings
from launcher.runs import reward_code, reward_files
from tests.support.launcher import VISION_RUN, write_vision_task
from tests.support.stopped import Stopped, rows
from trainer.core import files
from trainer.core.errors import StorageError
from trainer.core.pinned import Pinned, Sampling
from trainer.records.inputs import Inputs

TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}"
REWARD = "import pathlib\nW = (pathlib.Path(__file__).parent / 'weights.json').read_text()\ndef score(**k): return 0"


def test_changed_data_templates_and_reward_files_have_no_effect_and_are_named(user):
    for name, text in {"set/x.jsonl": rows("1"), "set/y.jsonl": rows("2"), "held.jsonl": rows("3")}.items():
        user.write(name, text)
    for name, text in {"chat.jinja": TEMPLATE, "reward.py": REWARD, "weights.json": "1"}.items():
        user.write(name, text)
    given = (
        "data.train=set/*.jsonl",
        "data.eval=held.jsonl",
        "data.chat_template=chat.jinja",
        "reward=reward.py:score",
    )
    run = Stopped(user, *given).save(2)
    assert "changed" not in user("resume", "a").stderr
    assert run.inputs.reward_folder(run.config) == run.folder / "code/1/reward"

    (user.folder / "set/y.jsonl").unlink()
    edits = {"set/x.jsonl": rows("1", "9"), "set/new.jsonl": rows("8"), "held.jsonl": rows("7"), "weights.json": "2"}
    for name, text in (edits | {"chat.jinja": "{% broken"}).items():
        user.write(name, text)
    said = user("resume", "a").stderr
    assert all(
        str(user.folder / name) in said
        for name in ("set/x.jsonl", "set/y.jsonl", "held.jsonl", "chat.jinja", "weights.json")
    )
    assert (run.rows(), run.rows("eval")) == ([("x", "1"), ("y", "2")], [("held", "3")])
    assert files.read_text(run.inputs.with_template(run.config).data.chat_template) == TEMPLATE
    folder = run.inputs.reward_folder(run.config)
    assert [(folder / name).read_text() for name in ("weights.json", "reward.py", "held.jsonl")] == [
        "1",
        REWARD,
        rows("7"),
    ]

    assert "its content has changed" in user("resume", "a", given[0], code=2).stderr
    assert "weights.json" not in user("resume", "a", given[1], "--refresh-code").stderr
    assert run.rows("eval") == [("held", "7")]
    assert (run.folder / "code/2/reward-files/files/weights.json").read_text() == "2"


@pytest.mark.parametrize("name", ["vision/model.safetensors", "vision/chat_template.jinja", "set/b.png"])
def test_a_changed_model_or_image_is_refused_by_name_once_the_run_has_trained(user, name):
    write_vision_task(user)
    run = Stopped(user, *VISION_RUN[1:])

    def change():
        with (user.folder / name).open("a") as stream:
            stream.write(TEMPLATE)

    change()
    user("resume", "a")
    run.save(2)
    user.write("vision/notes.json", "{}")
    os.utime(user.folder / name, (1, 1))
    assert "changed" not in user("resume", "a").stderr
    change()
    assert f"{user.folder / name} has changed since the run was submitted" in user("resume", "a", code=2).stderr
    forked = user("submit", "from=a", "--dry-run").stderr
    assert ("now come from the changed files" in forked) == name.startswith("vision")


def test_large_files_are_sampled_and_not_copied(tmp_path):
    small, large = tmp_path / "small", tmp_path / "large"
    small.write_text("small")
    large.write_bytes(content := random.Random(0).randbytes(100_000))
    Pinned.take(tmp_path / "pin", tmp_path, [large, small], copy_bytes=1000, sampling=Sampling(10_000, 3))
    pinned = Pinned.read(tmp_path / "pin")
    assert pinned.locations == {large: large, small: tmp_path / "pin/files/small"}
    os.utime(large, (1, 1))
    assert vars(pinned.changes()) == {"changed": [], "rewritten": [large]}
    large.write_bytes(content[:-1] + b"!")
    assert pinned.changes().changed == [large]
    (tmp_path / "pin/files/small").unlink()
    with pytest.raises(StorageError, match="is damaged"):
        Pinned.read(tmp_path / "pin")


def test_the_files_that_a_reward_could_name_are_found(user):
    source = """
import helper
open(HERE / "rubrics" / name), open(f"{HERE}/{source}.yaml"), os.path.join(HERE, "words"), row["data"], HERE / "runs"
Path(__file__).with_suffix(".toml"), "a sentence. With / marks", "", "/", ".", "../outside.txt", "x" * 300
"""
    wanted = ["given.txt", "lists/stop.txt", "r.yaml", "reward.toml", "rubrics/deep/a.md", "words"]
    for name in [*wanted, "data/big", "runs/old/log", "other.txt"]:
        user.write(name, "")
    user.write("helper.py", "open('lists/stop.txt')")
    arguments = {"lists": [str(user.folder / "given.txt")], "count": 3}
    code = reward_files.Code(user.folder, reward_code.modules(user.write("reward.py", source)), [arguments])
    names = reward_files.find(code, user.folder, user.folder / "runs")
    found = {path for pattern in names.certain + names.guessed for path in names.matches(pattern)}
    assert sorted(found) == [user.folder / name for name in wanted]


READER = """
import pathlib, sys
HERE = pathlib.Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))
from shared import VALUE
LOG = HERE / "calls.log"
def compute_score(given, nested, trace, **_):
    with LOG.open("a") as log, open(trace, "w"):
        log.write("called")
    (HERE / "cache").mkdir(exist_ok=True)
    (HERE / "cache" / f"{len(LOG.read_text())}.json").write_text("{}")
    paths = [HERE / "beside.txt", "lists/relative.txt", given, nested["all"][0], *sorted((HERE / "rubrics").glob("*"))]
    return {"score": 0, "read": " ".join([VALUE, *(open(path).read() for path in paths)])}
"""


def test_a_reward_reads_the_copies_by_any_kind_of_path_and_what_it_writes_is_no_change(user):
    read = ["task/in/beside.txt", "lists/relative.txt", "task/in/given.txt", "nested.txt", "task/in/rubrics/a.md"]
    for name in [*read, "task/in/calls.log", "task/in/cache/0.json", "trace.txt"]:
        user.write(name, "old")
    user.write("task/shared.py", "VALUE = 'imported'")
    user.write("task/in/reward.py", READER)
    arguments = {"given": str(user.folder / read[2]), "nested": {"all": [str(user.folder / read[3])]}}
    given = f"reward_kwargs={json.dumps(arguments | {'trace': 'trace.txt'})}"
    run = Stopped(user, "reward=task/in/reward.py", given).save(2)
    original = {"read": "imported old old old old old"}
    assert run.score() == original and "changed" not in user("resume", "a").stderr

    user.write("task/in/rubrics/b.md", "added")
    assert "b.md has changed since the run was submitted, so the run uses its copy" in user("resume", "a").stderr
    assert run.score() == original
    for name in read:
        user.write(name, "new")
    assert run.score() == original
    assert (user.folder / "task/in/calls.log").read_text() == "old" + 3 * "called"


@pytest.mark.parametrize("path", ["'{}/w.txt'", "pathlib.Path('{}') / 'w.txt'"])
def test_a_changed_file_that_the_code_names_by_an_absolute_path_is_refused(user, path):
    user.write(
        "reward.py", f"import pathlib\ndef compute_score(**_): return len(open({path.format(user.folder)}).read())"
    )
    user.write("w.txt", "old")
    Stopped(user, "reward=reward.py").save(2)
    file = user.write("w.txt", "new")
    said = user("resume", "a", code=2).stderr
    assert f"{file} has changed since the run was submitted; restore" in said and "uses its copy" not in said


def sparse(path, size):
    with path.open("wb") as stream:
        stream.truncate(size)
    return path


def test_a_large_file_that_is_only_guessed_is_not_copied_and_its_change_is_a_notice(user):
    user.write("reward.py", "def compute_score(data_source, **_): return data_source.endswith('.bin')")
    file = sparse(user.folder / "other.bin", reward_files.GUESS_BYTES + 1)
    run = Stopped(user, "reward=reward.py").save(2)
    assert (run.folder / "code/1/reward-files/files/other.bin").is_symlink()
    file.write_text("new")
    assert f"{file} has changed since the run was submitted; the reward may not read" in user("resume", "a").stderr


def test_a_copied_reward_file_whose_edit_the_sample_misses_is_read_from_its_copy(user):
    source = "def compute_score(**_): return {'score': 0, 'byte': open('table.bin', 'rb').read(5001)[-1]}"
    user.write("reward.py", source)
    file = sparse(user.folder / "table.bin", Sampling().whole_bytes + 1)
    run = Stopped(user, "reward=reward.py")
    with file.open("r+b") as stream:
        os.pwrite(stream.fileno(), b"!", 5000)
    assert run.score() == {"byte": 0}


def test_a_submission_that_is_interrupted_while_it_pins_leaves_no_run(user):
    def interrupt(number, frame):
        if (user.folder / "runs/a/code").exists():
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            raise KeyboardInterrupt

    user.write("reward.py", "def compute_score(**_): return len(open('table.bin').read())")
    sparse(user.folder / "table.bin", 32 << 20)
    user.on_path("sbatch", "echo Submitted batch job 1")
    before = signal.signal(signal.SIGVTALRM, interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.001, 0.001)
    try:
        user("submit", "recipe=r.yaml", "cluster=h100", "name=a", "reward=reward.py", code=1)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    assert not list(user.folder.glob("runs/*"))


def test_only_a_sure_secret_may_change_once_the_run_has_trained(user):
    user.write("reward.py", "def compute_score(**_): return 0")
    Stopped(user, "reward=reward.py", "reward_kwargs={api_key: k1k1k1, token: t1t1t1, answer_key: Col7x}").save(2)
    user("resume", "a", "reward_kwargs.api_key=k2k2k2", "reward_kwargs.token=t2t2t2")
    said = user("resume", "a", "reward_kwargs.answer_key=Col8x", code=2).stderr
    assert "reward_kwargs.answer_key: the run has trained with another value" in said


def test_resume_refuses_to_train_steps_again_whose_checkpoints_are_lost(user):
    run = Stopped(user).save(4).save(6).complete()
    shutil.rmtree(run.folder / "checkpoints/step-000006")
    assert "completed step 6, but has no checkpoint of it" in user("resume", "a", "train.steps=7", code=2).stderr
    shutil.rmtree(run.folder / "checkpoints/step-000004")
    assert "had saved step 6" in user("resume", "a", "train.steps=7", code=2).stderr
    (run.folder / "completed").unlink()
    assert "had saved step 6" in user("resume", "a", code=2).stderr


def test_training_further_keeps_the_completed_model(user):
    run = Stopped(user).save(6).complete()
    assert "the model of step 6 is kept" in user("resume", "a", "train.steps=7").stderr
    assert (run.folder / "exports/step-000006/model.safetensors").read_text() == "trained"


def test_a_fork_says_when_a_later_or_better_step_has_no_checkpoint(user):
    run = Stopped(user).save(2, **{"eval/reward": 0.2}).save(4, **{"eval/reward": 0.1})
    values = {2: 0.2, 3: 0.9, 4: 0.1, 5: None}
    user.write(
        run.folder / "metrics.jsonl",
        "".join(json.dumps({"step": s, "eval/reward": v}) + "\n" for s, v in values.items()),
    )
    latest, best, exact = (user("submit", "--dry-run", f"from={spec}").stderr for spec in ("a", "a@best", "a@4"))
    assert "takes step 4, the newest with a checkpoint; the run has reached step 5" in latest
    assert "takes step 2, with eval/reward 0.2; step 3 had 0.9" in best
    assert "takes step" not in exact


def test_a_dry_run_refuses_a_name_that_is_taken(user):
    Stopped(user)
    assert "runs/a exists" in user("submit", "--dry-run", "recipe=r.yaml", "name=a", code=2).stderr


EPISODE_FILES = {
    "task/all.py": """
import pathlib, shared
class Game:
    def __init__(self, words):
        self.words = pathlib.Path(words).read_text()
    def reset(self, level):
        shared.LEVEL = level
        return " ".join([self.words, shared.RULES, open("here.txt").read()])
    def step(self, reply):
        return "", 0, True
def level() -> str:
    return str(shared.LEVEL)
def score(**arguments):
    return {"score": 0, "from": "old"}
""",
    "task/shared.py": "import pathlib\nRULES = pathlib.Path(__file__).with_name('rules.txt').read_text()",
    "task/rules.txt": "rules",
    "task/words.txt": "words",
    "here.txt": "here",
    "verl_tools/tools.yaml": "tools: [{class_name: own.look.Look, config: {file: facts.txt}, tool_schema: "
    "{type: function, function: {name: look, description: Look., parameters: {type: object, properties: {}}}}}]",
    "verl_tools/own/look.py": """
from verl.tools.base_tool import BaseTool
from .reading import read
class Look(BaseTool):
    async def execute(self, instance_id, parameters):
        return read(self.config["file"]), 0.0, {}
""",
    "verl_tools/own/reading.py": "import pathlib\ndef read(name):\n"
    "    return (pathlib.Path(__file__).parents[1] / name).read_text()",
    "verl_tools/facts.txt": "facts",
    "data.jsonl": '{"level": 3}',
}


def test_an_environment_and_its_tools_outlive_their_original_files(user):
    for name, text in EPISODE_FILES.items():
        user.write(name, text)
    given = [
        "environment=task/all.py:Game",
        "tools=task/all.py:level,verl_tools/tools.yaml",
        "reward=task/all.py:score",
    ]
    run = Stopped(user, *given, f"environment_kwargs.words={user.folder}/task/words.txt").save(2)
    expected = ["words rules here", "3", "facts"]
    assert {user.folder / "task", user.folder / "verl_tools"} <= set(input_paths(run.config))

    user.write("task/shared.py", "RULES = 'new'")
    assert "the environment's files have been edited" in user("resume", "a").stderr
    assert run.play("level", "look") == expected

    user.write("here.txt", "edited")
    shutil.rmtree(user.folder / "verl_tools")
    (user.folder / "task").rename(user.folder / "moved")
    said = user("resume", "a").stderr
    assert f"tools: {user.folder}/verl_tools/facts.txt has changed" in said and "environment: " in said
    assert run.play("level", "look") == expected and run.score() == {"from": "old"}

    (user.folder / "moved").rename(user.folder / "task")
    for command in (("resume", "a", "--refresh-code"), ("submit", "from=a"), ("eval", "a", "data.eval=data.jsonl")):
        assert f"cannot read {user.folder}/verl_tools/tools.yaml" in user(*command, code=2).stderr
    for name in (name for name in EPISODE_FILES if name.startswith("verl_tools")):
        user.write(name, EPISODE_FILES[name])
    user("resume", "a", "--refresh-code")
    run.inputs = Inputs(run.folder, run.folder / "code/2")
    assert run.play("look") == ["words new edited", "facts"]


def test_a_fork_into_an_environment_leaves_the_parents_reward_behind(user):
    user.write("game.py", "class Game:\n    def step(self, reply): ...")
    Stopped(user, "reward_kwargs.wrong=-1").save(2)
    said = user("submit", "from=a", "name=b", "environment=game.py:Game").stderr
    assert "the reward of a is not added to the environment's; to add it, set reward=math" in said
    user("submit", "from=a", "name=c", "environment=game.py:Game", "reward=math")
    forks = [settings.load(user.folder / "runs" / name / "config.yaml") for name in "bc"]
    assert [(fork.reward, fork.reward_kwargs) for fork in forks] == [("none", {}), ("math", {"wrong": -1})]


def test_a_fork_is_told_which_of_its_parents_settings_no_longer_apply(user):
    user.write("game.py", "class Game:\n    def step(self, reply): ...")
    Stopped(user, "algorithm.name=sft", "data.max_tokens=99").save(2)
    fork = ["submit", "from=a", "name=b", "environment=game.py:Game"]
    assert "or set algorithm.name, which comes from a" in user(*fork, code=2).stderr
    remedy = user(*fork, "algorithm.name=grpo", code=2).stderr.partition("it comes from a, so add ")[2].strip()
    assert remedy.startswith("data.max_tokens=")
    user(*fork, "algorithm.name=grpo", remedy)
    assert settings.load(user.folder / "runs/b/config.yaml").reward == "none"
