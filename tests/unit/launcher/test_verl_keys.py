"""A key that is pasted from a verl script is answered with ours."""

import pytest

from launcher.config import overrides, settings
from trainer.config import verl
from trainer.core import schema
from trainer.core.errors import UserError

PASTED = {
    "algorithm.adv_estimator=grpo": "use algorithm.baseline or algorithm.advantage",
    "data.train_files=a.parquet": "use data.train",
    "actor_rollout_ref.actor.entropy_coeff=0.001": "use algorithm.entropy_coef",
    "actor_rollout_ref.actor.policy_loss.loss_mode=gspo": "use algorithm.loss (vanilla is ppo)",
    "actor_rollout_ref.rollout.n=5": "use algorithm.samples_per_prompt",
    "actor_rollout_ref.rollout.val_kwargs.n=5": "use eval.samples_per_prompt",
    "actor_rollout_ref.rollout.temperature=0.7": "use rollout.temperature",
    "actor_rollout_ref.model.lora_rank=8": "use lora.rank",
    "+actor_rollout_ref.actor.megatron.override_transformer_config.recompute_method=uniform": "use train.recompute",
    "actor_rollout_ref.actor.fsdp_config.param_offload=False": "the GPU while the other uses it; remove it",
    "actor_rollout_ref.hybrid_engine=True": "has no equivalent here; remove it",
    "reward.custom_reward_function.path=a.py": "use reward (write it as FILE.py:function)",
    "trainer.total_epochs=15": "use train.epochs",
    "trainer.save_freq=20": "use checkpoint.every_steps",
    "trainer.test_freq=5": "use eval.every_steps",
    "trainer.nnodes=2": "use nodes",
    "trainer.logger=['console','wandb']": "use log.wandb.project or log.mlflow.experiment",
    "reward_model.n_gpus_per_node=8": "has no equivalent here",
    "actor_rollout_ref.rollout.pipeline_model_parallel_size=2": "has no equivalent here",
    "reward.num_workers=2": "unknown key; remove it",
    # Shortened, or put into one of our sections.
    "rollout.n=5": "use algorithm.samples_per_prompt",
    "algorithm.entropy_coeff=0.1": "use algorithm.entropy_coef",
    "save_freq=3": "use checkpoint.every_steps",
    "train.ppo_mini_batch_size=3": "use algorithm.updates_per_step",
}


def mistakes(arguments):
    with pytest.raises(UserError) as raised:
        settings.compose(overrides.from_arguments(arguments))
    return dict(line.partition("=")[::2] for line in str(raised.value).split("\n"))


def test_every_key_of_a_pasted_script_is_answered_at_once_beside_other_mistakes():
    lines = mistakes([*PASTED, "train.stpes=3"])
    assert len(lines) == len(PASTED) + 1 and "did you mean train.steps?" in lines["train.stpes"]
    for argument, says in PASTED.items():
        assert says in lines[argument.partition("=")[0]]


def test_one_of_our_own_keys_in_the_wrong_section_is_not_taken_for_verls():
    assert "did you mean train.weight_decay?" in mistakes(["algorithm.weight_decay=0"])["algorithm.weight_decay"]


def test_the_table_names_only_keys_that_exist_and_no_row_hides_another():
    assert {key for row in verl.TABLE for key in row.ours.split()} - set(schema.keys(settings.Training)) == set()
    assert [key for row in verl.TABLE for key in row.verl.split() if verl.find(key.replace("*", "x")) != row] == []
