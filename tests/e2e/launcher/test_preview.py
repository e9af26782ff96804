"""`preview` shows what the job would do with the rows."""

import json

import pytest

from launcher.commands.preview import print_preview
from tests.support import tiny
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
