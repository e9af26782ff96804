"""Refuses settings that contradict each other."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trainer.config import Config


def check(config: "Config") -> None:
    """Raise ValueError for the first setting that does not fit the others."""
    algorithm, evaluation = config.algorithm, config.eval
    if algorithm.updates_per_step > algorithm.samples_per_step:
        raise ValueError(
            f"algorithm.updates_per_step={algorithm.updates_per_step}: a step has only "
            f"{algorithm.samples_per_step} samples; use fewer updates or more prompts"
        )
    if evaluation.temperature == 0 and evaluation.samples_per_prompt > 1:
        raise ValueError(
            f"eval.samples_per_prompt={evaluation.samples_per_prompt}: at eval.temperature=0 they would all be "
            "the same; raise the temperature or take one sample"
        )
    if evaluation.only and not config.data.held_out:
        raise ValueError("data.eval: is required to evaluate; add data.eval=FILE")
    if algorithm.rewarded and algorithm.samples_per_prompt < 2:
        raise ValueError(
            f"algorithm.samples_per_prompt=1: {algorithm.name} compares the responses to a prompt; use at least 2"
        )
    if algorithm.name == "distillation" and not config.teacher.path:
        raise ValueError("teacher.path: is required for algorithm.name=distillation; add teacher.path=MODEL")
    if not config.train.epochs and (problem := late_profile(config)):
        raise ValueError(problem)
    if config.rollout.partial and (problem := _partial_problem(config)):
        raise ValueError(problem)
    if algorithm.round_prompts * algorithm.max_rounds < algorithm.prompts_per_step:
        raise ValueError(
            f"algorithm.prompts_per_round={algorithm.round_prompts}: algorithm.max_rounds={algorithm.max_rounds} "
            f"rounds of that size cannot fill a step of {algorithm.prompts_per_step} prompts; raise either setting"
        )
    if config.rollout.ep not in (1, config.rollout.tp):
        raise ValueError(
            f"rollout.ep={config.rollout.ep}: vLLM distributes experts over its tensor-parallel ranks; "
            f"make it 1 or equal to rollout.tp={config.rollout.tp}"
        )
    if config.rollout.tp > 1 and config.rollout.vllm.get("enable_return_routed_experts"):
        raise ValueError(
            "rollout.vllm.enable_return_routed_experts=true: vLLM keeps the routes on a replica's first rank "
            f"only, and crashes on the others with rollout.tp={config.rollout.tp}; use train.routing_replay=vllm"
        )
    for key in ("enable_prefix_caching", "enable_return_routed_experts"):
        if config.train.routing_replay == "vllm" and config.rollout.vllm.get(key) is False:
            raise ValueError(f"rollout.vllm.{key}=false: train.routing_replay=vllm needs it; remove one of the two")
    if config.rollout.cuts_distribution and (processors := config.rollout.vllm.get("logits_processors")):
        raise ValueError(
            f"rollout.vllm.logits_processors={processors}: with them, vLLM cannot report the tokens that "
            "rollout.top_p and rollout.top_k keep; remove one of the two"
        )
    if algorithm.average == "constant" and algorithm.name == "sft":
        raise ValueError(
            "algorithm.average=constant: divides by the limit on generated tokens, which sft does not have; use "
            "token or sequence"
        )
    if config.train.min_lr > config.train.lr:
        raise ValueError(f"train.min_lr={config.train.min_lr}: is above train.lr={config.train.lr}; lower it")


def _partial_problem(config: "Config") -> str | None:
    algorithm, rollout, started = config.algorithm, config.rollout, config.round_prompts
    if rollout.gpus:
        return (
            f"rollout.partial=true: needs generation and training on the same GPUs, but "
            f"rollout.gpus={rollout.gpus} separates them; remove one of the two"
        )
    if started <= algorithm.prompts_per_step:
        return (
            f"algorithm.prompts_per_round={started}: rollout.partial=true must start more prompts than the "
            f"{algorithm.prompts_per_step} of a step; raise it, or remove it to get twice as many"
        )
    # A later round of dynamic sampling may start all its groups when the step has room for only one more.
    if rollout.max_lag < (least := -(-started // algorithm.prompts_per_step) - (not algorithm.dynamic_sampling)):
        return (
            f"rollout.max_lag={rollout.max_lag}: at {algorithm.prompts_per_step} prompts a step, the {started} "
            f"that a round starts cannot all be trained on in time; raise it to {least}, or lower "
            "algorithm.prompts_per_round"
        )
    return None


def late_profile(config: "Config") -> str | None:
    """Return the problem if a step to be profiled lies beyond the run's last one."""
    steps, late = config.log.profile_steps, max(config.log.profile_steps, default=0) > config.train.steps
    return f"log.profile_steps={steps}: the run has {config.train.steps} steps; list earlier ones" if late else None
