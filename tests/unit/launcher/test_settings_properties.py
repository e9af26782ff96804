"""Seeded random settings: YAML files and `key=value` arguments mean the same, and garbage is a user's error."""

import contextlib
import os
import random

import pytest
import yaml

from launcher.config import overrides, settings
from trainer.core import schema, yamlio
from trainer.core.errors import UserError

SETTINGS = sorted({*schema.keys(settings.Training), *schema.keys(settings.Command)})
KEYS = [*SETTINGS, "recipe", "extends", "per_cluster"]
OPEN_KEYS = ["cluster.env.A", "cluster.sbatch.nice", "rollout.vllm.max_num_seqs", "data.chat_template_kwargs.a"]
# Scalars that need no quotes in a recipe.
PLAIN = ["0", "1", "2", "16", "-1", "007", "0.5", "1e-6", "1e999", "1_000", "0x10", ".inf", "nan", "4:00:00", "9" * 400]
PLAIN += ["true", "False", "no", "on", "null", "~", "a", "a b", "é", "h100", "sft", "dapo", "fsdp", "model", "~/a", "²"]
COLLECTIONS = [
    "[]",
    "[1]",
    "[0.9, 0.99]",
    "[a, b]",
    "[null]",
    "[[a]]",
    "[{a: 1}]",
    "{}",
    "{a: 1}",
    "{a: {}}",
    "{'': 1}",
]
PIECES = [*PLAIN[:14], *"[]{}:,-?#&*!|>'\"%@`\\=.~$ \t\n\r", "\n  ", ": ", "- ", "<<", "---\n", "&a ", "*a", "!!set "]
PIECES += ["\x85", "\u2028", "\ufeff", "\xa0", "\x7f", "😀", r"\ud800", r"\U99999999", "%YAML 1.1\n", "a", "null"]


def random_text(chance, pieces=PIECES):
    return "".join(chance.choices(pieces, k=chance.randrange(7)))


def random_value(chance, depth=0):
    match chance.randrange(5 if depth < 3 else 3):
        case 0:
            return chance.choice([None, True, False, 0, -7, 2**70, 1e-6, 2.5e22, -0.5])
        case 1 | 2:
            return random_text(chance)
        case 3:
            return [random_value(chance, depth + 1) for _ in range(chance.randrange(4))]
    return {random_text(chance): random_value(chance, depth + 1) for _ in range(chance.randrange(4))}


def outcome(user, *arguments):
    """Return the settings, or None if they are refused. Any other exception fails the test."""
    try:
        return user.settings(*arguments)
    except UserError as error:
        assert len(str(error)) < 5000
        return None


@pytest.fixture(params=[0])
def chance(request):
    return random.Random(request.param)


def test_what_is_dumped_is_loaded_back_here_and_by_pyyaml(chance):
    for _ in range(200):
        text = yamlio.dump(value := {"a": random_value(chance)})
        assert repr(yamlio.infer(yamlio.load(text.encode(), "test"))) == repr(yaml.safe_load(text)) == repr(value)


def test_an_override_means_what_the_same_value_means_in_a_recipe_and_is_stored_so(user, chance):
    keys = SETTINGS + OPEN_KEYS
    base, accepted = "name: a\nmodel: {path: model}\ndata: {train: data.jsonl}\n", 0
    user.write("base.yaml", base)
    for _ in range(120):
        key = chance.choice(keys)
        value = chance.choice(
            PLAIN
            if overrides.is_text(key) or key in ("data.train", "data.eval") or chance.random() < 0.8
            else COLLECTIONS
        )
        if value == "~" and key.startswith(overrides.TEXT_SECTIONS):  # in such an argument, only `null` unsets
            continue
        lines = [f"{'  ' * depth}{part}:" for depth, part in enumerate(key.split("."))]
        user.write("a.yaml", "extends: base.yaml\n" + chance.choice(["\n".join(lines), f"{key}:"]) + f" {value}\n")
        from_line = outcome(user, "recipe=base.yaml", f"{key}={value}")
        assert from_line == outcome(user, "recipe=a.yaml"), (key, value)
        if from_line:
            accepted += 1
            if accepted % 4 == 0:  # this is the slow part
                assert settings.load(user.write("stored.yaml", settings.dump(from_line))) == from_line, (key, value)
    assert accepted > 8


def test_garbage_in_arguments_is_a_users_error(user, chance):
    for _ in range(150):
        keys = [chance.choice([*KEYS, *OPEN_KEYS]) + chance.choice(["", "", "", ".a", "."]) for _ in range(2)]
        values = [random_text(chance, [*PIECES, os.fsdecode(b"\xff")]), chance.choice(PLAIN + COLLECTIONS)]
        arguments = [f"{key}={value}" for key, value in zip(keys, values, strict=True)]
        outcome(user, "recipe=r.yaml", *chance.sample(arguments, chance.randint(1, 2)))


def test_garbage_in_a_recipe_or_a_profile_is_a_users_error(user, chance):
    for _ in range(100):
        key = chance.choice(KEYS)
        value = chance.choice([random_text(chance), f'"{random_text(chance)}"', yamlio.dump([random_value(chance)])])
        value = value.replace("\n", "\n  ")
        user.write("a.yaml", f"{'extends: r.yaml' * (key != 'extends')}\n{key}:\n  {value}")
        outcome(user, "recipe=a.yaml")
        if key.startswith("cluster."):
            user.write("site.yaml", f"extends: h100\n{key.removeprefix('cluster.')}:\n  {value}")
            outcome(user, "recipe=r.yaml", "cluster=site.yaml")


def test_garbage_is_yaml_or_a_users_error(chance):
    for _ in range(500):
        text = "".join(random_text(chance) for _ in range(3)).encode()
        with contextlib.suppress(UserError):
            value = yamlio.load(text[: chance.randrange(60)], "test")
            assert yamlio.load(yamlio.dump(value).encode(), "test") == value
