"""YAML, the schema, options passed through to the engines, and what a resume may change."""

import json

import pytest

from tests.support.harness import merged
from trainer import settings
from trainer.config import Config
from trainer.core import files, schema, yamlio
from trainer.core.errors import UserError
from trainer.records import catalog

LEAST = {"model": {"path": "org/model"}, "data": {"train": "rows.jsonl"}}


def config(text=""):
    return schema.validate(Config, merged(LEAST, yamlio.load(text, "test") or {}))


def test_the_schema_and_not_the_parser_decides_types():
    values = yamlio.load("{time: 4:00:00, name: 695e0514, no: no, empty: ~}", "test")
    assert values == {"time": "4:00:00", "name": "695e0514", "no": "no", "empty": None}
    assert yamlio.load(yamlio.dump(values), "test") == values
    parsed = config("{name: 007, train.lr: 1e-6, train.recompute: true}")
    assert (parsed.name, parsed.train.lr, parsed.train.recompute) == ("007", 1e-6, True)


def test_a_resolved_config_survives_being_written_and_read():
    first = config("{name: 1e3, train.lr: 1e-7, rollout.vllm.max_num_seqs: 8, model.revision: '1234'}")
    assert schema.validate(Config, yamlio.load(yamlio.dump(first.model_dump(mode="json")), "test")) == first


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("a: 1\na: 2", "file.yaml:2: `a` is given twice"),
        ("a: [1", "is not valid YAML"),
        ("a: !!python/name:os.getcwd ''", "is not supported"),
        ("a: &a [*a]", "expands past"),
        ("- a", "not settings"),
    ],
)
def test_bad_yaml_is_refused(tmp_path, text, says):
    (tmp_path / "file.yaml").write_text(text)
    with pytest.raises(UserError, match=says):
        yamlio.load_file(tmp_path / "file.yaml")


def test_anchors_merge_and_own_keys_win():
    assert yamlio.load("{a: &a {x: 1, y: 2}, b: {y: 3, <<: *a}}", "test")["b"] == {"x": "1", "y": "3"}


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("train.stpes: 3", "train.stpes=3: unknown key; did you mean train.steps?"),
        ("lr: 3", "did you mean train.lr?"),
        ("train: 3", "train=3: is a section"),
        ("train.steps: 0", "train.steps=0: input should be greater than 0"),
        ("train.lr: .nan", "train.lr=.nan"),
        ("model: {}", "model.path: is required"),
        ("name: ../up", "name=../up: names a folder"),
        ("train.first_stage_layers: 2", "train.first_stage_layers=2: has no effect unless train.pp is above 1"),
        ("train.sequence_parallel: true", "has no effect unless train.tp is above 1"),
        ("{algorithm.name: sft, train.logprob_batch_tokens: 9}", "has no effect with algorithm.name=sft"),
        ("{algorithm.name: sft, rollout.tp: 2}", "rollout.tp=2: has no effect with algorithm.name=sft"),
        ("{algorithm.name: sft, algorithm.samples_per_prompt: 8}", "samples_per_prompt=8: has no effect with"),
        ("{algorithm.name: sft, reward: a.py}", "reward=a.py: has no effect with algorithm.name=sft; remove it"),
        ("{algorithm.name: distillation}", "teacher.path: is required"),
        ("{algorithm.name: distillation, teacher.path: a/b, algorithm.clip: 0.1}", "algorithm.clip=0.1: has no effect"),
        ("{algorithm.name: distillation, teacher.path: a/b, reward: a.py}", "remove it, or set data.eval"),
        ("{train.backend: fsdp, train.cp: 2}", "train.cp=2: has no effect with train.backend=fsdp; remove it, or use"),
        ("{algorithm.name: sft, rollout.gpus: 1}", "rollout.gpus=1: has no effect with algorithm.name=sft"),
        ("teacher.top_k: 8", "teacher.top_k=8: has no effect with algorithm.name=grpo"),
        ("data.max_tokens: 8", "data.max_tokens=8: has no effect with algorithm.name=grpo"),
        ("algorithm.samples_per_prompt: 1", "grpo compares the responses to a prompt; use at least 2"),
        ("algorithm.max_rounds: 3", "has no effect unless algorithm.dynamic_sampling is true"),
        ("algorithm.overlong_tokens: 3", "has no effect unless algorithm.overlong_penalty is above 0"),
        ("{algorithm.name: dapo, algorithm.overlong_tokens: 2000}", "is above rollout.max_new_tokens=1024"),
        ("{algorithm.name: dapo, algorithm.prompts_per_round: 6}", "cannot fill a step of 64 prompts"),
        ("{data.eval: e, eval.top_p: 0.7}", "eval.top_p=0.7: has no effect unless eval.temperature is above 0"),
        ("{data.eval: e, eval.temperature: 0, eval.samples_per_prompt: 2}", "they would all be the same"),
        ("checkpoint.keep_best: 1", "nothing is evaluated; set data.eval"),
        ("checkpoint.best_metric: eval/accuracy", "has no effect unless checkpoint.keep_best is above 0"),
        ("lora.alpha: 8", "lora.alpha=8.0: has no effect unless lora.rank is above 0"),
        ("{rollout.tp: 4, rollout.ep: 2}", "make it 1 or equal to rollout.tp=4"),
        (
            "train.megatron.moe_aux_loss_coeff: 0.1",
            "it would have no effect, or change the model; the allowed options are ",
        ),
        ("train.megatron.recompute_num_layers: 2", "has no effect unless train.recompute is true"),
        ("eval.every_steps: 5", "nothing is evaluated; set data.eval"),
        ("algorithm.updates_per_step: 513", "a step has only 512 samples"),
        ("rollout.vllm.max_num_seq: 8", "no such option; did you mean max_num_seqs?"),
        ("rollout.vllm.seed: 8", "rollout.vllm.seed=8: cannot be passed through; set seed"),
        ("rollout.vllm.enforce_eager: 'true'", "give a value of type bool"),
        ("train.megatron.fp8: hybrid", "needs Transformer Engine"),
        ("train.megatron.clip_grad: 2", "set train.max_grad_norm"),
    ],
)
def test_a_mistake_is_named_with_its_value_and_remedy(text, says):
    with pytest.raises(UserError) as caught:
        config(text)
    assert says in str(caught.value)


def test_paths_in_a_file_are_relative_to_it(tmp_path):
    values = merged(LEAST, {"reward": "r.py:f", "data.eval": "builtin:addition", "gpus": 2, "cluster.device": "cpu"})
    (tmp_path / "run.yaml").write_text(json.dumps(values))
    loaded, device = settings.load(tmp_path / "run.yaml")
    assert (loaded.data.train, loaded.reward) == (f"{tmp_path}/rows.jsonl", f"{tmp_path}/r.py:f")
    assert (loaded.model.path, loaded.data.eval, device) == ("org/model", "builtin:addition", "cpu")


def manifest_of(text):
    return {"settings": config(text).identity(), "data": "same", "state": {"step": 5, "underway": {"rounds": 0}}}


@pytest.mark.parametrize(
    ("before", "after", "data", "says"),
    [
        ("", "", "other", "data.train=rows.jsonl: its content has changed"),
        ("", "seed: 1", "same", "seed=1: the run has trained with 0"),
        ("", "train.steps: 4", "same", "the run has already reached step 5"),
        ("train.schedule: cosine", "{train.schedule: cosine, train.steps: 200}", "same", "cosine schedule depends"),
    ],
)
def test_a_resume_refuses_what_would_make_it_another_run(before, after, data, says):
    with pytest.raises(UserError, match=says):
        catalog.check_continues(manifest_of(before), config(after), data)


def test_a_setting_that_an_older_manifest_lacks_counts_as_its_default():
    manifest = manifest_of("")
    del manifest["settings"]["algorithm.average"], manifest["settings"]["lora.rank"]
    catalog.check_continues(manifest, config(), "same")
    with pytest.raises(UserError, match=r"algorithm.average=sequence: the run has trained with token"):
        catalog.check_continues(manifest, config("algorithm.average: sequence"), "same")
    with pytest.raises(UserError, match=r"lora.rank=4: .* trained with 0"):
        catalog.check_forks(manifest, config("lora.rank: 4"))
    catalog.check_continues(manifest | {"settings": {"model.path": "org/model"}}, config(), "same")


@pytest.mark.parametrize("key", ["reward_kwargs.strict", "data.chat_template_kwargs.enable_thinking"])
def test_a_resume_cannot_add_or_remove_an_argument_of_the_reward_or_the_template(key):
    for before, after in (("", f"{key}: 1"), (f"{key}: 1", "")):
        with pytest.raises(UserError, match=rf"{key}=.*\(not set\)"):
            catalog.check_continues(manifest_of(before), config(after), "same")


def test_a_fork_must_train_the_same_tensors():
    catalog.check_forks(manifest_of("lora.rank: 4"), config("{lora.rank: 4, train.lr: 1, seed: 3}"))
    with pytest.raises(UserError, match=r"lora.rank=0: .* trained with 4; keep that, or start a new run with"):
        catalog.check_forks(manifest_of("lora.rank: 4"), config())


def test_a_fork_cannot_take_another_model():
    with pytest.raises(UserError, match="the checkpoint brings the weights of org/model"):
        catalog.check_forks(manifest_of(""), config("model.path: org/other"))


def test_saves_within_steps_do_not_push_out_the_last_steps_end(tmp_path):
    for name in ("step-000009", "step-000010", "step-000012+2", "step-000015+2"):
        (tmp_path / name).mkdir()
    catalog.prune(tmp_path, config())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step-000010", "step-000015+2"]


def test_steps_paths_and_memory_settings_are_not_part_of_a_runs_identity():
    changed = config("{train.steps: 200, train.recompute: true, data.train: moved, rollout.vllm.max_num_seqs: 4}")
    assert changed.identity() == config().identity()


@pytest.mark.parametrize("ending", ["", '{"step": 99, "cut'])
def test_rows_are_read_from_the_end_as_from_the_start(tmp_path, ending):
    path = tmp_path / "metrics.jsonl"
    path.write_text("".join(json.dumps({"step": n, "text": "x" * n**3}) + "\n" for n in range(40)) + ending)
    assert list(files.last_rows(path))[::-1] == files.read_rows(path) and len(files.read_rows(path)) == 40
