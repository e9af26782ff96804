"""What is checked of the data, the chat template and the teacher before the queue."""

import json
import shutil
import subprocess
import sys

import pytest

from launcher.checks import inputs
from launcher.checks import rows as row_checks

DISTIL = ("recipe=r.yaml", "algorithm.name=distillation", "teacher.path=big")


@pytest.fixture
def teacher(user):
    user.write("model/tokenizer.json", json.dumps({"model": {"vocab": {"a": 0, "b": 1}}}))
    return shutil.copytree(user.folder / "model", user.folder / "big")


@pytest.mark.parametrize(
    ("name", "change", "says"),
    [
        ("config.json", {"vocab_size": 32}, "has 32 token ids, but the student has 64"),
        ("config.json", {"architectures": ["Other"]}, "its architecture Other has no Megatron mapping"),
        ("config.json", {"hidden_size": None}, "its config.json has no `hidden_size`"),
        ("tokenizer.json", {"added_tokens": [{"id": 1, "content": "c"}]}, "1 token id(s) differ from"),
        ("tokenizer.json", None, "has no readable tokenizer.json"),
        ("model.safetensors", None, "has no model.safetensors"),
    ],
)
def test_a_teacher_that_does_not_fit_is_named(user, teacher, name, change, says):
    if change:
        user.write(f"big/{name}", json.dumps(json.loads((teacher / name).read_text()) | change))
    else:
        (teacher / name).unlink()
    assert f"teacher.path={teacher}: {says}" in user.refused(*DISTIL)


def test_a_teacher_may_have_more_tokens_and_needs_answers_only_where_they_are_scored(user, teacher):
    user.write("big/tokenizer.json", json.dumps({"model": {"vocab": [["a", 0], ["b", 0], ["c", 0]]}}))
    user.write("data.jsonl", '{"prompt": "q"}')
    assert user.script(*DISTIL).startswith("#!")
    assert "needs a ground truth" in user.refused(*DISTIL, "data.eval=data.jsonl")


def test_evaluating_alone_does_not_read_the_training_data(user):
    settings = user.settings("recipe=r.yaml", "eval.only=true", "data.train=gone.jsonl", "data.eval=data.jsonl")
    assert row_checks.check(settings) is None
    assert user.folder / "data.jsonl" in inputs.paths(settings)


def test_sft_needs_no_positions_for_generation(user):
    config = json.loads((user.folder / "model/config.json").read_text())
    user.write("model/config.json", json.dumps(config | {"max_position_embeddings": 512}))
    assert "rollout.max_new_tokens=1024" in user.refused("recipe=r.yaml")
    assert user.script("recipe=r.yaml", "algorithm.name=sft").startswith("#!")


def test_the_chat_templates_arguments_are_checked(user):
    user.write("model/tokenizer_config.json", json.dumps({"chat_template": "enable_thinking {{ messages }}"}))
    arguments = ("recipe=r.yaml", "data.chat_template_kwargs.enable_thinking=false")
    assert "enable_thinking=False: the chat template never reads it" in user.refused(*arguments)
    user.write("t.jinja", "{% generation %}{{ messages if enable_thinking }}{% endgeneration %}")
    assert user.script(*arguments, "data.chat_template=t.jinja").startswith("#!")


def test_repeats_are_reported_and_a_dry_run_leaves_no_copy(user):
    user.write("data.jsonl", '{"prompt": "q", "answer": 1}\n' * 10_000)
    said = user("submit", "--dry-run", "recipe=r.yaml", "data.prompt_template={{ prompt }}: [a]").stderr
    assert "9,999 of 10,000 rows repeat" in said and not (user.folder / "runs").exists()


def test_a_small_file_needs_no_heavy_library(user):
    code = (
        "import sys; from launcher.commands.submit import submit; submit(['recipe=r.yaml'], (), dry=True, here=False)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code + "; print(*sys.modules)"], text=True)
    heavy = {"torch", "transformers", "pyarrow", "numpy", "huggingface_hub"}
    assert heavy & set(printed.splitlines()[-1].split()) == set()
