"""Composing a recipe, a profile and the command line."""

import json
import random
import string

import pytest

from launcher.config import duration, overrides, paths, settings
from tests.support.launcher import LIBRARY


@pytest.mark.parametrize("name", ["695e0514", "007", "1_000", "no", "1.10", "2026-01-01", "12:30", "0x1F"])
def test_values_mean_what_the_user_meant(user, name):
    user.write("a.yaml", f"extends: r.yaml\nname: {name}\ntime: 4:00:00\ntrain: {{lr: 1e-6}}")
    from_file = user.settings("recipe=a.yaml")
    from_line = user.settings("recipe=r.yaml", f"name={name}", "time=4:00:00", "train.lr=1e-6")
    assert from_file == from_line == settings.load(user.write("stored.yaml", settings.dump(from_line)))
    assert (from_line.name, from_line.time, from_line.train.lr) == (name, "4:00:00", 1e-6)


def test_any_text_survives_the_stored_settings(user):
    chance = random.Random(0)
    for _ in range(40):
        text = "".join(chance.choices(string.printable + "é漢\x85", k=chance.randrange(12)))
        composed = user.settings("recipe=r.yaml", f"cluster.env.A={text}")
        assert settings.load(user.write("stored.yaml", settings.dump(composed))).cluster.env["A"] == text


@pytest.mark.parametrize(
    "text", ['"a"', '"', 'say "hi"\n', '{"a": "b"}', "'a'", '1"2', '"\\n"', "a\x85b", "a\u2028b", " a\t", "~", "<<"]
)
def test_quotes_and_line_breaks_in_an_override_are_kept(user, text):
    composed = user.settings("recipe=r.yaml", f"cluster.env.A={text}")
    assert settings.load(user.write("stored.yaml", settings.dump(composed))).cluster.env["A"] == text


def test_a_variable_that_stays_text_is_pointed_out(user):
    user.write("a.yaml", "extends: r.yaml\nruns_dir: $SCRATCH/runs\ncluster: {env: {PATH: '/a:${PATH}'}}")
    notices = user("submit", "--dry-run", "recipe=a.yaml").stderr
    assert "runs_dir: $SCRATCH is not expanded" in notices and "cluster.env.PATH: ${PATH} is not expanded" in notices


def test_an_empty_value_is_pointed_out(user):
    assert "from= has no value" in user("submit", "--dry-run", "recipe=r.yaml", "from=").stderr


def test_precedence_and_paths(user):
    user.profile("site", "extends: gb200\naccount: ours\nenv: {A: profile, B: profile, NCCL_MNNVL_ENABLE: null}")
    user.write(
        "base/base.yaml", "model: {path: ../model}\ndata: {train: d.jsonl}\nseed: 1\nnodes: 2\ntrain: {steps: 1}"
    )
    user.write(
        "mine/top.yaml",
        "extends: ../base/base.yaml\nseed: 2\ntrain.lr: 0.5\nrollout:\ncluster: {env: {A: recipe}}\n"
        "per_cluster:\n  site: {seed: 4}\n  gb200: {seed: 3, gpus: 16, train: {steps: 3}}\n  h100: {train: {lr: 9}}",
    )
    got = user.settings("recipe=mine/top.yaml", "cluster=site", "train.steps=5", "data.eval=e.jsonl")
    assert (got.seed, got.train.steps, got.train.lr, got.gpus, got.nodes) == (4, 5, 0.5, 16, None)
    assert (got.data.train, got.data.eval) == (str(user.folder / "base/d.jsonl"), str(user.folder / "e.jsonl"))
    assert (got.model.path, got.cluster.account) == (str(user.folder / "model"), "ours")
    assert (got.cluster.env["A"], got.cluster.env["B"]) == ("recipe", "profile")
    assert "NCCL_MNNVL_ENABLE" not in got.cluster.env


def test_stored_settings_serve_as_a_recipe_on_any_cluster(user):
    first = user.settings("recipe=r.yaml", "cluster=gb200", "cluster.account=a")
    user.write("stored.yaml", settings.dump(first))
    assert user.settings("recipe=stored.yaml") == first
    moved = user.settings("recipe=stored.yaml", "cluster=h100").cluster
    assert (moved.gpus_per_node, moved.account, moved.nodes_per_rack) == (8, None, None)


@pytest.mark.parametrize("kind", ["clusters", "recipes"])
def test_every_shipped_file_loads(user, monkeypatch, kind):
    monkeypatch.setenv("SCRATCH", str(user.folder))  # as the example sites do
    monkeypatch.setenv("USER", "me")
    assert paths.names(kind)
    for name in paths.names(kind):
        if name not in LIBRARY:  # those need a cluster, and test_plan.py renders them for both
            local = kind == "clusters" or name in ("grpo", "openmath")  # an offline site needs a model on the disk
            lacking = ("model.path=model", "data.train=data.jsonl") if local else ()
            assert user.script(f"{kind[:-1]}={name}", *lacking).startswith("#!/bin/bash")


def test_a_section_that_is_left_out_equals_an_empty_one_and_counts_as_a_default(user):
    given = user.settings("recipe=r.yaml")
    for owner in (given, given.log, given.cluster):
        for name, field in type(owner).model_fields.items():
            if field.default_factory:
                assert field.default_factory() == field.annotation(), name
    assert "log" not in given.model_dump(exclude_defaults=True)


def test_time_forms():
    forms = {"90": 5400, "1:30": 90, "1:02:03": 3723, "1-2": 93600, "1-2:3": 93780, "1-2:3:4": 93784, "UNLIMITED": None}
    assert {form: duration.seconds(form) for form in forms} == forms


MISTAKES = {
    "train.stpes=3": "did you mean train.steps?",
    "lr=1e-6": "did you mean train.lr?",
    "partition=x": "did you mean cluster.partition?",
    "cluster.partiton=x": "did you mean cluster.partition?",
    "cluster=gb20": "did you mean gb200?",
    "recipe=missing.yaml": "there is no file",
    "train.steps=many": "train.steps=many: input should be a valid integer",
    "train=3": "is a section",
    "time=4h": "time=4h: is not a Slurm time",
    "time=0": "leaves no time",
    "gpus=0": "gpus=0",
    f"cluster=h100 nodes={10**20}": "less than or equal to 1000000",
    "cluster.lineage=null": "is set by the launcher",
    "r.yaml": "write recipe=r.yaml",
    "name=a/b": "name=a/b",
    "name=50%": "Slurm would rewrite",
    "cluster=h100 gpus=12": "gpus=12: does not fill nodes of 8 GPUs; use 8 or 16",
    "cluster=h100 gpus=8 nodes=2": "give only one of them",
    "cluster=gb200 nodes=6 cluster.segment=4": "use one of 1, 2, 3, 6",
    "cluster=gb200 nodes=36 cluster.segment=36": "fit in a rack",
    "cluster=h100 cluster.device=auto": "choose cuda or cpu",
    "cluster=h100 model.dtype=float32": "needs bfloat16",
    "cluster=h100 cluster.sbatch.time=5": "set time",
    "cluster=h100 cluster.srun.gpu-bind=single": "must see all its node's GPUs",
    "cluster=h100 cluster.container.runtime=apptainer": "there is no image",
    "cluster.cache_dir=cache": "cluster.cache_dir=cache: must be a folder on each node",
    "cluster.partition=x": "cluster=local uses no Slurm",
    "cluster.device=cuda": "this machine has 0 GPU(s)",
    "nodes=2": "is one machine",
    "retry.crashes=5": "only batch jobs are retried",
    "cluster.env.HF_TOKEN=abc": "looks like a secret",
    "cluster.env.RANK=3": "set by the job itself",
    "cluster.env.A=\udcff": "is not UTF-8",
    f"rollout.vllm{'.a' * 2000}=1": "nests deeper than 16 levels",
    "cluster.env.A-B=3": "is not an environment variable",
    "model.path=nowhere": "no such folder",
    "model.revision=v1": "model.path is a folder",
    "rollout.max_new_tokens=5000": "only 4096 positions",
    "rollout.top_p=1.5": "rollout.top_p=1.5",
    "rollout.vllm.enforce_eagre=true": "did you mean enforce_eager?",
    "eval.samples_per_prompt=4": "nothing is evaluated",
    "data.train=none.jsonl": "no such file",
    "reward=maths": "is not a reward",
    "from=nobody@3": "is not a run's name",
    "--here": "run salloc first",
    "-- true": "which the command after `--` would not use",
}


@pytest.mark.parametrize("mistake", MISTAKES, ids=lambda mistake: ascii(mistake)[1:-1][:60])
def test_a_mistake_is_named_before_the_queue(user, mistake):
    assert MISTAKES[mistake] in user.refused("recipe=r.yaml", *mistake.split())


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("extends: bad.yaml", "the files extend each other"),
        ("extends: r.yaml\nseed: 1\nseed: 2", "bad.yaml:3: `seed` is given twice"),
        ("extends: r.yaml\ntrain.lr: 1\ntrain: {lr: 2}", "bad.yaml: `train.lr` is given twice"),
        ('extends: r.yaml\nruns_dir: "a\\0"', "bad.yaml:2: holds a NUL"),
        ("train:\n\tlr: 1", "replace its tabs with spaces"),
        ("seed:\xa01\ngpus: 1", "the no-break space in line 1"),
        ("model:\n  path:\xa0model", "it has a no-break space"),
        ("cluster: {extends: h100, qos: a\xa0b}", r"remove its '\xa0'"),
        ("extends: r.yaml\nversion: 2", "another release"),
        ("extends: r.yaml\nper_cluster: [gb200]", "per_cluster="),
        ("extends: r.yaml\nper_cluster: {h100: {trian: {lr: 1}}}", "did you mean train.lr?"),
        ("model: {path: model}", "data.train: is required"),
        ("model: {path: [", "is not valid YAML"),
        ('runs_dir: "C:\\Users"', "with a `\\` in single quotes"),
        ('runs_dir: "\\U99999999"', "an escape that is not a character"),
        ('data: {system_prompt: "\\ud83d"}', "bad.yaml:1: holds half of a surrogate pair"),
        ("seed: 1\n---\nseed: 2", "remove the `---` line"),
        ("extends: r.yaml\ntrain: 3\ntrain.lr: 1", "`train` is given both a value and the key `train.lr`"),
    ],
)
def test_a_mistake_in_a_recipe_is_named(user, text, error):
    user.write("bad.yaml", text)
    assert error in user.refused("recipe=bad.yaml")


def test_a_huge_file_is_refused_for_its_real_fault_before_it_is_all_parsed(user):
    bomb = "a: &a " + "x" * 100_000 + "\nb: [" + "*a," * 20 + "]"
    for text, error in {
        "a: [" + "1," * 500_000 + "}": "has over 20,000 values",  # the syntax error at the end is never reached
        "a: " + "[" * 1_000_000: "nests deeper than 16 levels",
        bomb: "use fewer aliases",
    }.items():
        user.write("big.yaml", text)
        assert error in user.refused("recipe=big.yaml")
    user.write("big.yaml", "".join(f"k{number}: 1\n" for number in range(30)))
    lines = user.refused("recipe=big.yaml").splitlines()
    assert len(lines) == 21 and "k0=1: unknown key" in lines[0] and lines[-1] == "error: and 12 more mistake(s)"


def test_a_json_recipe_keeps_its_emoji(user):
    user.write("a.json", json.dumps({"extends": "r.yaml", "data": {"system_prompt": "😀"}}))
    assert user.settings("recipe=a.json").data.system_prompt == "😀"


def test_the_last_argument_wins_and_one_that_is_replaced_is_pointed_out(user, capsys):
    assert user.settings("recipe=r.yaml", "train.lr=1", "train={lr: 2}", "train.lr=3").train.lr == 3
    assert "train.lr is given more than once" in capsys.readouterr().err
    user.settings("recipe=r.yaml", "cluster=h100", "cluster.qos=a", "algorithm=dapo", "algorithm.clip=0.1")
    assert capsys.readouterr().err == "notice: algorithm=dapo is not used, because a later argument replaces it\n"


def test_bad_data_and_rewards_are_found_without_running_the_reward(user):
    user.write("d.jsonl", '{"prompt": "a", "answer": "1"}\n{"prompt": "b"}\n')
    assert "d.jsonl:2 has none" in user.refused("recipe=r.yaml", "data.train=d.jsonl")
    user.write("s.py", "open('ran', 'w')\ndef score(**arguments): return 1\n")
    assert "did you mean score?" in user.refused("recipe=r.yaml", "reward=s.py:scor")
    user.script("recipe=r.yaml", "data.train=d.jsonl", "reward=s.py:score")
    assert not (user.folder / "ran").exists()


def test_a_secret_is_not_repeated(user):
    assert "hunter2" not in user.refused("recipe=r.yaml", "cluster.env.WANDB_API_KEY=hunter2")


def test_the_default_recipes_sizes_are_not_applied_in_silence(user):
    notice = user("submit", "--dry-run", "model.path=model", "data.train=data.jsonl").stderr
    assert "rollout.max_new_tokens=" in notice and "model.path" not in notice


@pytest.mark.parametrize(
    ("row", "error"),
    [
        (r'{"prompt": "cut \ud83d", "answer": "1"}', "d.jsonl:1 `prompt` holds half of a surrogate pair"),
        ('{"prompt": [{"role": "User", "content": "a"}], "answer": "1"}', "whose role is 'User'"),
        ('[\n{"prompt": "a"}\n]', "looks like one JSON array"),
        ('{"prompt": "a"}\r{"prompt": "b"}\r', "end in a bare CR"),
        *((f'{{"prompt": "a", "answer": {blank}}}', "d.jsonl:1 has none") for blank in ("NaN", "[]", '" "')),
    ],
)
def test_a_row_that_would_fail_or_never_score_is_found(user, row, error):
    user.write("d.jsonl", row)
    assert error in user.refused("recipe=r.yaml", "data.train=d.jsonl")


def test_a_fork_with_another_loss_leaves_the_settings_of_the_old_one_behind(tmp_path, capsys):
    def fork(parent, *changes):
        (tmp_path / "config.yaml").write_text(settings.dump(settings.compose(overrides.from_arguments(parent))))
        forked = settings.compose(overrides.from_arguments(changes), start=tmp_path / "config.yaml")
        return forked.algorithm.model_dump(include={"average", "clip", "clip_high", "cispo_cap"}, exclude_defaults=True)

    gspo = {"average": "sequence", "clip": 3e-4, "clip_high": 4e-4}
    assert fork(["algorithm.name=dapo"], "algorithm.loss=gspo") == gspo == fork(["algorithm.loss=gspo"], "seed=1")
    assert fork(["algorithm.name=dapo", "algorithm.loss=gspo"], "algorithm.loss=ppo") == {"clip_high": 0.28}
    assert not capsys.readouterr().err
    assert fork(["algorithm.loss=cispo", "algorithm.cispo_cap=3"], "algorithm.loss=dppo") == {}
    assert "algorithm.cispo_cap=3.0 of " in capsys.readouterr().err
