"""verl's keys and their equivalents here. The errors for unknown keys and docs/coming-from-verl.md both come from this.

verl's keys are patterns, without their prefix `actor_rollout_ref.`.
"""

from fnmatch import fnmatchcase
from typing import NamedTuple

PREFIX = "actor_rollout_ref."
# Top-level sections that only verl has.
SECTIONS = (
    "actor_rollout_ref",
    "trainer",
    "critic",
    "reward_model",
    "custom_reward_function",
    "ray_kwargs",
    "ray_init",
)


class Equivalent(NamedTuple):
    verl: str  # one or more keys, separated by spaces
    ours: str  # likewise. It is empty if nothing here corresponds
    note: str = ""
    nemo: str = ""  # NeMo RL's key, which only the manual shows


TABLE = (
    Equivalent("model.path", "model.path", nemo="policy.model_name"),
    Equivalent("model.custom_chat_template", "data.chat_template", "put the template into a .jinja file"),
    Equivalent("model.lora_rank model.lora.rank", "lora.rank"),
    Equivalent("model.lora_alpha model.lora.alpha", "lora.alpha"),
    Equivalent("model.target_modules model.lora.target_modules", "lora.targets", "leave it out for all-linear"),
    Equivalent("data.train_files", "data.train", nemo="data"),
    Equivalent("data.val_files", "data.eval", nemo="data"),
    Equivalent("data.prompt_key", "data.prompt_column"),
    Equivalent("data.response_key", "data.response_column"),
    Equivalent("data.apply_chat_template_kwargs.*", "data.chat_template_kwargs"),
    Equivalent("data.seed", "seed"),
    Equivalent("data.max_prompt_length rollout.prompt_length", "data.max_prompt_tokens"),
    Equivalent("data.max_length", "data.max_tokens"),
    Equivalent(
        "data.max_response_length rollout.response_length",
        "rollout.max_new_tokens",
        "with tools, that limits each turn, and rollout.max_episode_tokens limits the whole response",
        "policy.max_total_sequence_length",
    ),
    Equivalent(
        "*custom_reward_function.path *custom_reward_function.name", "reward", "write it as FILE.py:function", "env"
    ),
    Equivalent("*custom_reward_function.reward_kwargs.*", "reward_kwargs"),
    Equivalent("rollout.multi_turn.tool_config_path", "tools", nemo="env"),
    Equivalent("rollout.multi_turn.interaction_config_path", "environment", "name a class with reset and step"),
    Equivalent("rollout.agent.agent_loop_config_path", "agent", "name a function that uses OpenAI's client"),
    Equivalent("rollout.multi_turn.max_*_turns", "rollout.max_turns", nemo="grpo.max_rollout_turns"),
    Equivalent("rollout.multi_turn.format", "rollout.tool_parser"),
    Equivalent("rollout.multi_turn.max_tool_response_length", "rollout.max_observation_tokens", "it counts tokens"),
    Equivalent("data.train_batch_size", "algorithm.prompts_per_step", nemo="grpo.num_prompts_per_step"),
    Equivalent("rollout.n", "algorithm.samples_per_prompt", nemo="grpo.num_generations_per_prompt"),
    Equivalent(
        "actor.ppo_mini_batch_size",
        "algorithm.updates_per_step",
        "set it to train_batch_size divided by ppo_mini_batch_size",
        "policy.train_global_batch_size",
    ),
    Equivalent(
        "algorithm.adv_estimator",
        "algorithm.baseline algorithm.advantage",
        "grpo is the default; for rloo, set baseline=leave_one_out and divide_by_std=false; there is no gae",
    ),
    Equivalent("algorithm.norm_adv_by_std_in_grpo", "algorithm.divide_by_std"),
    Equivalent("actor.policy_loss.loss_mode", "algorithm.loss", "vanilla is ppo"),
    Equivalent(
        "actor.loss_agg_mode",
        "algorithm.average",
        "token-mean is token, seq-mean-token-mean is sequence, and seq-mean-token-sum-norm is constant",
        "loss_fn.token_level_loss",
    ),
    Equivalent("actor.clip_ratio actor.clip_ratio_low", "algorithm.clip", nemo="loss_fn.ratio_clip_min"),
    Equivalent(
        "actor.clip_ratio_high",
        "algorithm.clip_high",
        "for cispo, set algorithm.cispo_cap to 1 plus this",
        "loss_fn.ratio_clip_max",
    ),
    Equivalent("actor.clip_ratio_c", "algorithm.dual_clip", "verl's default is 3", "loss_fn.ratio_clip_c"),
    Equivalent("actor.tau_pos", "algorithm.sapo_tau_pos"),
    Equivalent("actor.tau_neg", "algorithm.sapo_tau_neg"),
    Equivalent("actor.entropy_coeff", "algorithm.entropy_coef"),
    Equivalent(
        "actor.kl_loss_coef actor.use_kl_loss actor.kl_loss_type",
        "algorithm.kl_coef",
        "0 turns it off, and the estimator is always low_var_kl",
        "loss_fn.reference_policy_kl_penalty",
    ),
    Equivalent(
        "algorithm.use_kl_in_reward algorithm.kl_ctrl.* algorithm.kl_penalty",
        "algorithm.kl_coef",
        "the KL penalty is in the loss, never in the reward",
    ),
    Equivalent(
        "actor.tis_imp_ratio_cap algorithm.rollout_correction.rollout_is*",
        "algorithm.importance_cap",
        "the weight is always that of a token",
    ),
    Equivalent("algorithm.rollout_correction.rollout_rs*", "algorithm.token_mask algorithm.sequence_mask"),
    Equivalent("algorithm.filter_groups.max_num_gen_batches", "algorithm.max_rounds"),
    Equivalent("algorithm.filter_groups.*", "algorithm.dynamic_sampling"),
    Equivalent("data.gen_batch_size", "algorithm.prompts_per_round"),
    Equivalent("reward_model.*overlong_buffer*.len", "algorithm.overlong_tokens"),
    Equivalent("reward_model.*overlong_buffer*", "algorithm.overlong_penalty", "0 turns it off"),
    Equivalent("rollout.temperature", "rollout.temperature"),
    Equivalent("rollout.top_p", "rollout.top_p"),
    Equivalent("rollout.top_k", "rollout.top_k"),
    Equivalent("rollout.gpu_memory_utilization", "rollout.gpu_memory_utilization"),
    Equivalent("rollout.tensor_model_parallel_size", "rollout.tp", nemo="generation.vllm_cfg.tensor_parallel_size"),
    Equivalent("rollout.expert_parallel_size", "rollout.ep"),
    Equivalent("rollout.update_weights_bucket_megabytes", "rollout.bucket_mib"),
    Equivalent(
        "rollout.engine_kwargs.vllm.* rollout.enforce_eager rollout.max_num_* rollout.enable_chunked_prefill",
        "rollout.vllm",
        "put the option there, under vLLM's name",
        "generation.vllm_kwargs",
    ),
    Equivalent("rollout.nnodes rollout.n_gpus_per_node", "rollout.gpus", nemo="generation.colocated.resources"),
    Equivalent("rollout.val_kwargs.n", "eval.samples_per_prompt"),
    Equivalent("rollout.val_kwargs.temperature rollout.val_kwargs.do_sample", "eval.temperature", "0 is greedy"),
    Equivalent("rollout.val_kwargs.top_p", "eval.top_p"),
    Equivalent("rollout.val_kwargs.top_k", "eval.top_k", "leave it out for -1"),
    Equivalent("actor.strategy", "train.backend", nemo="megatron_cfg.enabled"),
    Equivalent("actor.optim.lr optim.lr", "train.lr", nemo="megatron_cfg.optimizer.lr"),
    Equivalent(
        "actor.optim.lr_warmup_steps actor.optim.lr_warmup_steps_ratio",
        "train.warmup_steps",
        "it is a number of steps",
        "megatron_cfg.scheduler.lr_warmup_iters",
    ),
    Equivalent("actor.optim.lr_decay_style actor.optim.lr_scheduler_type actor.optim.warmup_style", "train.schedule"),
    Equivalent("actor.optim.min_lr actor.optim.min_lr_ratio", "train.min_lr", "it is a rate, not a ratio"),
    Equivalent("actor.optim.weight_decay", "train.weight_decay"),
    Equivalent("actor.optim.betas", "train.betas"),
    Equivalent("actor.optim.clip_grad actor.grad_clip", "train.max_grad_norm"),
    Equivalent("actor.optim.override_optimizer_config.optimizer_cpu_offload", "train.optimizer_on_host"),
    Equivalent(
        "actor.ppo_max_token_len_per_gpu actor.ppo_micro_batch_size* actor.use_dynamic_bsz",
        "train.micro_batch_tokens",
        "micro-batches are always packed by tokens, which are counted over all context-parallel ranks",
        "sequence_packing.train_mb_tokens",
    ),
    Equivalent("rollout.log_prob_* ref.log_prob_*", "train.logprob_batch_tokens"),
    Equivalent(
        "model.enable_gradient_checkpointing actor.megatron.override_transformer_config.recompute_*",
        "train.recompute",
        nemo="megatron_cfg.activation_checkpointing",
    ),
    Equivalent("actor.megatron.tensor_model_parallel_size", "train.tp", nemo="megatron_cfg.tensor_model_parallel_size"),
    Equivalent("actor.megatron.pipeline_model_parallel_size", "train.pp"),
    Equivalent("actor.megatron.context_parallel_size actor.ulysses_sequence_parallel_size", "train.cp"),
    Equivalent("actor.megatron.expert_model_parallel_size", "train.ep"),
    Equivalent("actor.megatron.sequence_parallel", "train.sequence_parallel"),
    Equivalent("actor.megatron.override_*", "train.megatron", "only some options are allowed"),
    Equivalent("actor*.router_replay.mode rollout.enable_rollout_routing_replay", "train.routing_replay"),
    Equivalent("model.override_config.moe_config.freeze_moe_router", "train.freeze_router"),
    Equivalent("actor.freeze_vision_tower", "train.freeze_vision"),
    Equivalent("trainer.total_epochs", "train.epochs"),
    Equivalent("trainer.total_training_steps", "train.steps"),
    Equivalent("trainer.nnodes", "nodes"),
    Equivalent("trainer.n_gpus_per_node", "gpus", "it is the total over all nodes"),
    Equivalent("trainer.save_freq", "checkpoint.every_steps", "0 turns it off"),
    Equivalent("trainer.max_actor_ckpt_to_keep", "checkpoint.keep"),
    Equivalent("trainer.test_freq", "eval.every_steps", "0 turns it off"),
    Equivalent("trainer.val_only", "eval.only", "the command eval sets it"),
    Equivalent(
        "trainer.logger", "log.wandb.project log.mlflow.experiment", "the console and TensorBoard are always on"
    ),
    Equivalent("trainer.project_name", "log.wandb.project log.mlflow.experiment"),
    Equivalent("trainer.experiment_name", "name"),
    Equivalent("trainer.default_local_dir", "runs_dir"),
    Equivalent("trainer.resume_from_path", "from"),
    Equivalent("trainer.log_val_generations trainer.rollout_data_dir trainer.validation_data_dir", "log.samples"),
    Equivalent("trainer.resume_mode", "", "a run always continues from its newest checkpoint"),
    Equivalent("trainer.val_before_train", "", "a run with data.eval always evaluates before its first step"),
    Equivalent("data.filter_overlong_prompts* data.truncation", "", "long prompts are always skipped and counted"),
    Equivalent("model.use_remove_padding", "", "samples are always packed"),
    Equivalent("rollout.name rollout.mode", "", "the engine is always vLLM"),
    Equivalent("rollout.multi_turn.enable data.return_raw_chat", "", "tools or environment make a run multi-turn"),
    Equivalent("rollout.calculate_log_probs", "", "vLLM's log-probs are always kept"),
    Equivalent(
        "actor.*_offload ref.*_offload rollout.free_cache_engine",
        "",
        "the trainer's state and vLLM's always leave the GPU while the other uses it",
    ),
    Equivalent("algorithm.rollout_correction.*", "", "the old log-probs are always the trainer's own"),
    Equivalent("ref.*", "", "the reference model runs inside the trainer, with its layout"),
    Equivalent("actor.ppo_epochs", "", "each sample is trained on once"),
    Equivalent("critic.* trainer.critic_warmup algorithm.gamma algorithm.lam", "", "there is no critic"),
    Equivalent("ray_*", "", "there is no Ray"),
)


def find(key: str) -> Equivalent | None:
    """Return the row of one of verl's keys. It may also be shortened, or be put into one of our sections."""
    key = key.lstrip("+").removeprefix(PREFIX)
    rows = [(pattern, row) for row in TABLE for pattern in row.verl.split()]
    exact = [row for pattern, row in rows if fnmatchcase(key, pattern)]
    leaf = key.rpartition(".")[2]
    by_leaf = [row for pattern, row in rows if pattern.endswith(f".{leaf}") and row.ours and leaf not in row.ours]
    # The same words mean something else for a reward model, and may for the other engine.
    distinctive = (
        "_" in leaf and "parallel" not in leaf and key.partition(".")[0] not in (*SECTIONS, "rollout", "reward")
    )
    return next(iter(exact or (by_leaf if distinctive else [])), None)


def remedy(key: str) -> str:
    """Return what to write instead of a key of verl's, or an empty string if it is not known to be one."""
    row, foreign = find(key), key.lstrip("+").startswith(tuple(f"{section}." for section in SECTIONS))
    if row and row.ours:
        return f"it is verl's, so use {' or '.join(row.ours.split())}" + f" ({row.note})" * bool(row.note)
    if row or foreign:
        return f"it is verl's, and {row.note if row else 'has no equivalent here'}; remove it"
    return ""
