"""`preview` shows what the job would do with the rows."""

import json
import os
import re
import subprocess
import sys

import pytest

from launcher.commands.preview import print_preview
from launcher.commands.tiny import tiny_arguments
from tests.support import tiny
from tests.support.harness import ROOT
from trainer.core.errors import UserError

REWARD = """
async def compute_score(data_source, solution_str, ground_truth, extra_info, bonus):
    print("\\x1b[2J")
    while solution_str == "hang":
        pass
    return {"score": bonus + (solution_str == ground_truth), "source": data_source}
"""
OWN = ["recipe=r.yaml", "reward=score.py", "reward_kwargs.bonus=2"]


@pytest.fixture(autouse=True)
def ready(user):
    tiny.make_tokenizer().save_pretrained(user.folder / "model")
    (user.folder / "model/model.safetensors").unlink()
    prompts = ["1 + 1?", "1 + 1?", "9" * 50]
    user.write("data.jsonl", "\n".join(json.dumps({"prompt": prompt, "answer": "2"}) for prompt in prompts))
    user.write("score.py", REWARD)


def test_prompts_are_shown_counted_and_scored(capsys):
    print_preview(["recipe=r.yaml", "data.max_prompt_tokens=20", "data.system_prompt=hi"], 1, None)
    shown = capsys.readouterr().out
    assert "data.train: 3 rows, 1 repeated, 1 too long (over 20 tokens)" in shown
    assert "row 1 (data): 12 tokens\n<bos>hi\n1 + 1?\n=\n--- ground truth: '2'" in shown
    assert "--- reward: 1.0" in shown and "row 2" not in shown


def test_the_users_reward_scores_the_users_answer_and_cannot_drive_the_terminal(capsys):
    print_preview(OWN, 1, "2")
    shown = capsys.readouterr().out
    assert "--- reward: 3.0, source='data'" in shown and "\\x1b[2J" in shown and "\x1b" not in shown


def test_reasoning_that_the_template_opens_counts_for_the_format(user, capsys):
    user.write("opens.jinja", tiny.TEMPLATE.replace("={% endif %}", "=<think>\n{% endif %}"))
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    tokenizer.save_pretrained(user.folder / "model")
    print_preview(["recipe=r.yaml", "data.chat_template=opens.jinja", "reward=math_format"], 1, r"so</think>\boxed{2}")
    assert "--- reward: 1.0, acc=1.0, format=1.0" in capsys.readouterr().out


def test_a_reward_that_hangs_is_ended():
    with pytest.raises(UserError, match=r"took over 0\.2 s"):
        print_preview([*OWN, "scoring.timeout_seconds=0.2"], 1, "hang")


def test_sft_shows_what_is_trained_on_and_takes_no_answer(capsys):
    print_preview(["recipe=r.yaml", "algorithm.name=sft"], 1, None)
    assert "<bos>1 + 1?\n=⟦2<end>⟧\n" in capsys.readouterr().out
    with pytest.raises(UserError, match="scores no responses"):
        print_preview(["recipe=r.yaml", "algorithm.name=sft"], 1, "2")


def test_the_row_check_reports_rows_beyond_those_that_are_shown(user, capsys):
    rows = [{"prompt": "1", "answer": 1}, {"prompt": [{"role": "user", "content": "2", "name": "al"}], "answer": 2}]
    tiny.make_data(user.folder / "data.jsonl", rows)
    user.write("dated.jinja", "{{ strftime_now('%Y') }}" + tiny.TEMPLATE)
    print_preview(["recipe=r.yaml", "data.chat_template=dated.jinja", "data.date=1999-12-31"], 1, None)
    shown = capsys.readouterr()
    assert "\n1999<bos>1\n" in shown.out
    assert shown.err.count("data.jsonl:2: the chat template leaves out `name` of a `user` message") == 1


def test_a_huge_row_is_counted_as_too_long_within_4_gb(user):
    tiny.make_data(user.folder / "data.jsonl", [{"prompt": text, "answer": 1} for text in ("word " * 10_000_000, "a")])
    limited = ["bash", "-c", 'ulimit -v 4000000 && exec "$@"', "bash", sys.executable, "-m", "launcher"]
    # Each thread reserves address space, so their number must not depend on the machine.
    env = os.environ | {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    done = subprocess.run([*limited, "preview", "recipe=r.yaml"], capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stderr
    assert "2 rows, 0 repeated, 1 too long" in done.stdout


GAME = """
class Guess:
    def reset(self, number):
        self.number = number
        return "guess"

    def step(self, reply):
        right = int(reply) == self.number
        return "wrong", 1.0 if right else -0.25, right
"""


def test_a_game_is_played_with_the_given_turns_and_its_failure_is_an_error(user):
    user.write("game.py", GAME)
    user.write("data.jsonl", '{"number": 7}')
    game = ("preview", "recipe=r.yaml", "environment=game.py:Guess")
    played = user(*game, "--answer", "3", "--answer", "7")
    shown = played.stdout
    assert "<bos>guess\n=⟦3<end>⟧\nwrong\n=⟦7<end>⟧\n" in shown
    assert "--- turn 1: reward -0.25\n--- turn 2: reward 1.0\n--- end: done\n--- total reward: 0.75" in shown
    error = user(*game, code=2).stderr
    assert "the episode of row 1 failed at turn 2: the environment's `step` raised ValueError" in error
    assert "Traceback" not in played.stderr + error


def test_the_manuals_agent_is_given_the_turns(user):
    user.write("agent.py", re.findall(r"```python\n(.*?)```", (ROOT / "docs/agents.md").read_text(), re.DOTALL)[0])
    user.write("data.jsonl", '{"secret": 7}')
    played = user("preview", "recipe=r.yaml", "agent=agent.py:run", "--answer", "5", "--answer", "7")
    assert re.search(r"digit.\n=⟦5<end>⟧\n\S*igher.\n=⟦7<end>⟧\n", played.stdout) and not played.stderr
    assert "--- turn 2: branch 1\n--- end: done\n--- the agent: 0.75\n--- total reward: 0.75" in played.stdout


def test_the_shipped_calculator_is_called_in_the_tiny_form_of_its_recipe(capsys):
    print_preview(tiny_arguments(["recipe=qwen3-4b-calculator", "rollout.max_new_tokens=200"]), 1, None)
    shown = capsys.readouterr().out
    assert '⟦<tool_call>\n{"name": "calculator", "arguments": {"expression": "1"}}\n</tool_call><end>⟧' in shown
    assert "<end>⟧\n<tool_response>\n1\n</tool_response>\n=⟦\\boxed{2}" in shown
    assert "--- turn 1: calls calculator, reward 0.0\n--- turn 2: reward 0.0\n--- end: stop\n--- reward: " in shown
