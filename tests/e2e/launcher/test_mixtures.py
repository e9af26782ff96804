"""A run copies and pins what each source needs, and `resume`, forks, `eval` and `preview` know the sources."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from launcher.commands.preview import print_preview
from launcher.config import paths, settings
from tests.support import games, tiny
from tests.support.stopped import StoppedMixture, rows
from trainer.core import files
from trainer.rewards import Score
from trainer.rewards.faults import Cause
from trainer.rewards.pool import RewardPool

REWARD = """
import pathlib
from helper import SIGN
W = int((pathlib.Path(__file__).parent / "weight.txt").read_text())
def score(**arguments): return SIGN * W
async def group(solution_strs): return [SIGN * W * len(text) for text in solution_strs]
"""
KEY = "k7Qw2ZpL9xRv"
RECIPE = f"""
model: {{path: model}}
data:
  train:
    - {{path: a.jsonl, reward: "a/reward.py:score", reward_kwargs: {{api_key: {KEY}}}, weight: 2}}
    - {{path: b.jsonl, reward: "b/reward.py:score", prompt_template: "B: {{{{ prompt }}}}"}}
  eval: [{{path: b.jsonl}}]
algorithm: {{prompts_per_step: 2}}
"""


@pytest.fixture(autouse=True)
def sources(user):
    user.write("r.yaml", RECIPE)
    for name, sign in (("a", 1), ("b", -1)):
        for file, text in {"/reward.py": REWARD, "/helper.py": f"SIGN = {sign}", "/weight.txt": "2"}.items():
            user.write(name + file, text)
        user.write(f"{name}.jsonl", rows(f"{name}1", f"{name}2"))


def test_each_sources_code_and_files_are_copied_until_they_are_refreshed(user):
    run = StoppedMixture(user).save(2)
    for name, text in {"a/helper.py": "SIGN = 10", "b/weight.txt": "5", "b.jsonl": rows("new")}.items():
        user.write(name, text)
    said = user("resume", "a").stderr
    assert all(text in said for text in ("files have been edited", "weight.txt has changed", "b.jsonl has changed"))
    assert [row.ground_truth for row in run.training_data().datasets[1]] == ["b1", "b2"]
    assert run.scores() == {"data.train.a": 2, "data.train.b": -2, "data.eval.b": -2}
    user.write("c/reward.py", "def compute_score(**arguments): return 7")
    assert "add --refresh-code" in user("resume", "a", "data.eval.b.reward=c/reward.py", code=2).stderr
    user("resume", "a", "data.eval.b.reward=c/reward.py", "--refresh-code")
    assert run.scores(code=2) == {"data.train.a": 20, "data.train.b": -5, "data.eval.b": 7}


def test_a_resume_keeps_the_mixture_but_takes_a_new_secret_and_a_fork_can_change_it(user):
    run = StoppedMixture(user, "data.train.a.weight=3").save(2)
    assert (run.folder / "config.yaml").stat().st_mode & 0o077 == 0
    assert (
        "data.train.a.weight=1.0: the run has trained with 3.0"
        in user("resume", "a", "data.train.a.weight=1", code=2).stderr
    )
    assert "names or order of its sources (b) have changed" in user("resume", "a", "data.train.a=null", code=2).stderr
    user("resume", "a", f"data.train.a.reward_kwargs.api_key={KEY}2")
    assert KEY not in files.read_text(run.folder / "run.json")
    user("submit", "from=a", "name=b", "data.train.b.weight=9")
    assert [entry.weight for entry in settings.load(user.folder / "runs/b/config.yaml").data.train] == [3, 9]
    user("eval", "a", "name=c", "data.eval=[{path: a.jsonl, name: b}]")
    (view,) = settings.load(user.folder / "runs/c/config.yaml").views
    assert (
        view.reward.endswith("b/reward.py:score")
        and len(list(user.folder.glob("runs/c/code/1/reward-*/helper.py"))) == 1
    )


def test_epochs_become_steps_in_a_submission_a_resume_and_a_fork(user):
    run = StoppedMixture(user).save(4)

    def length(name="a"):
        train = settings.load(user.folder / "runs" / name / "config.yaml").train
        assert files.read_json(user.folder / "runs" / name / "run.json")["steps"] == train.steps
        return train.epochs, train.steps

    for arguments, expected in {"train.epochs=3.2": (3.2, 7), "log.samples=2": (3.2, 7)}.items():
        user("resume", "a", arguments)
        assert length() == expected
    assert (
        "ends at step 4, but the fork starts after step 4" in user("submit", "from=a", "train.epochs=2", code=2).stderr
    )
    said = user("submit", "from=a", "name=b", "algorithm.prompts_per_step=1").stderr
    assert "now takes 13 steps, and not 7" in said and length("b") == (3.2, 13)
    user("resume", run.folder, "train.steps=9")
    assert length() == (None, 9)


def test_preview_shows_each_source_with_its_own_template_reward_and_environment(user, capsys):
    tiny.make_tokenizer().save_pretrained(user.folder / "model")
    game = [
        "data.train.game.path=a.jsonl",
        f"data.train.game.environment={games.write(user.folder, games.COUNT, 'Count')}",
    ]
    print_preview(["recipe=r.yaml", "data.train.b.reward=b/reward.py:group", *game], 1, ["x", "yyy"])
    a, b, played, held_out = capsys.readouterr().out.split("data.")[1:]
    assert a.startswith("train.a: 2 rows") and a.count("--- reward: 2.0") == 2
    assert "within this group of 2: -2.0" in b and "within this group of 2: -6.0" in b
    assert "--- total reward" in played and held_out.replace("eval.", "train.") == b


class Judge(BaseHTTPRequestHandler):
    """Grades each response by its length, or answers with the status that the model's name gives."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        material = request["messages"][1]["content"]
        assert "\\u" not in material  # a model reads letters, and not their escapes
        grades = [len(text) for text in json.loads(material)["responses"]]
        self.send_response(int(request["model"]))
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": json.dumps({"grades": grades})}}]}).encode())

    def log_message(self, *arguments):
        pass


def test_the_shipped_judge_grades_a_group_and_lets_errors_out():
    pool = RewardPool(f"{paths.shipped('recipes')}/rewards/judge.py:grade", None, 1, 60)
    with ThreadingHTTPServer(("127.0.0.1", 0), Judge) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        cases = [("200", "<think>hm</think> añc"), ("429", "a"), ("200", "a" * 11)]
        calls = [{"solution_strs": ["", text], "url": url, "model": status} for status, text in cases]
        graded, refused, beyond = (pool.submit(call, 0, []).result(120) for call in calls)
        server.shutdown()
    pool.close(wait=True)
    assert graded == [Score(0.0), Score(0.3)] and refused.cause is Cause.OUTAGE and "not all from 0 to 10" in beyond
