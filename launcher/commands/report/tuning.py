"""Tuning advice from a run's own metrics. Each item gives a measurement, then the settings that affect it."""

import shlex
from collections import Counter
from collections.abc import Iterator

from launcher.commands.report.facts import Facts
from launcher.config.settings import Training
from launcher.runs import causes
from launcher.runs.history import outline
from launcher.runs.window import Window
from trainer.config.budgets import GPU_TOKENS

RECENT_STEPS = 10


def advise(facts: Facts) -> list[str]:
    """Return the advice for a run. It is empty unless the run trains, and leaves out what the diagnosis says."""
    if not isinstance(config := facts.settings, Training) or config.eval.only:
        return []
    out_of_memory = facts.status.failure and facts.status.failure.cause == "out_of_memory"
    memory = [_out_of_memory(config)] if out_of_memory else _memory(facts, config)
    return [
        *memory,
        *_attempts(facts, config),
        *_reward_faults(facts),
        *_episodes(facts, config),
        *_learning(facts, config),
        *_time(facts, config),
    ]


def _out_of_memory(config: Training) -> str:
    train, megatron = config.train, config.train.backend == "megatron"
    options = ["set train.optimizer_on_host=true"] * (megatron and not train.optimizer_on_host)
    options += ["lower train.micro_batch_tokens", "raise train.tp or train.pp" if megatron else "raise train.tp"]
    options += ["set train.recompute=true"] * (not train.recompute) + ["raise gpus"]
    engine = " For generation, lower rollout.gpu_memory_utilization or raise rollout.tp." * config.generates
    return (
        "The run ran out of memory; the failure message names the phase. "
        f"For training, in order of cost: {'; '.join(options)}.{engine}"
    )


def _attempts(facts: Facts, config: Training) -> Iterator[str]:
    status = facts.status
    if len(status.attempts) > 1 and status.kept_share is not None and status.kept_share < 0.7:
        timed_out = any(attempt.cause == "time_limit" for attempt in status.attempts)
        yield (
            f"Only {status.kept_share:.0%} of the GPU-hours of {len(status.attempts)} attempts went into steps that "
            "were kept; the rest was start-up and lost work. "
            + ("A longer time= needs fewer start-ups. " if timed_out else "")
            + f"A lower checkpoint.every_steps (now {config.checkpoint.every_steps}) loses less after a crash."
        )


def _reward_faults(facts: Facts) -> Iterator[str]:
    names = (name for name in sorted(facts.history.names) if name.endswith("/reward_faults") and "/reward/" not in name)
    counts = Counter({name: round(sum(value for _, value in facts.history.points(name))) for name in names})
    for section, where in {"train": "training", "eval": "evaluation"}.items():
        if total := counts.pop(f"{section}/reward_faults", 0):
            named = [(name, count) for name, count in counts.most_common() if count and name.startswith(section)]
            sources = ", ".join(f"{count} of {name.partition('/')[2].rpartition('/')[0]}" for name, count in named[:5])
            yield (
                f"{total} reward call(s) failed in {where}{f' (by data source: {sources})' if sources else ''}. "
                "`status` shows their errors. Fix the reward, or if they were slow, raise scoring.timeout_seconds."
            )


def _episodes(facts: Facts, config: Training) -> Iterator[str]:
    rollout = config.rollout
    if (share := facts.recent("train/ended/max_turns") or 0) > 0.2:
        yield (
            f"{share:.0%} of the episodes are cut off at rollout.max_turns={rollout.max_turns}. Raise it if the task "
            "needs more turns. `samples RUN --end max_turns` shows whether the policy only repeats itself."
        )
    if (share := facts.recent("train/ended/max_episode_tokens") or 0) > 0.1:
        limit = rollout.max_episode_tokens
        remedy = f"Raise rollout.max_episode_tokens (now {limit})" if limit else "Use a model with a longer context"
        yield (
            f"{share:.0%} of the episodes run out of tokens"
            f"{'' if limit else ', though rollout.max_episode_tokens sets no limit'}. {remedy}, or lower "
            f"rollout.max_observation_tokens (now {rollout.max_observation_tokens})."
        )
    if (share := facts.recent("train/ended/failed") or 0) > 0.02:
        yield (
            f"{share:.0%} of the episodes fail and are not trained on. `samples RUN --failed` shows their errors. Fix "
            f"the environment or the tool. If it was slow, raise scoring.timeout_seconds (now "
            f"{config.scoring.timeout_seconds:g}), or lower rollout.concurrent_episodes (now "
            f"{rollout.concurrent_episodes})."
        )


def _learning(facts: Facts, config: Training) -> Iterator[str]:
    algorithm = config.algorithm
    diagnosed = {finding.cause for finding in facts.diagnosis.findings} if facts.diagnosis else set()
    if (error := facts.recent("train/prob_error") or 1) > 1.05:
        cap = (
            "" if algorithm.importance_cap or not algorithm.rewarded else " algorithm.importance_cap=2 corrects for it."
        )
        yield (
            f"train/prob_error is {error:.3f}, so vLLM samples from a somewhat different model than the one that is "
            f"trained. Check rollout.vllm.* and train.megatron.*.{cap}"
        )
    recent = Window(config, outline(facts.run.folder / "metrics.jsonl", RECENT_STEPS)).last(RECENT_STEPS)
    truncated = recent.mean("train/truncated_share")
    if truncated > 0.1 and "truncated" not in diagnosed and not recent.cut_off_is_paid():
        mask = "" if algorithm.mask_truncated or not algorithm.rewarded else ", or set algorithm.mask_truncated=true"
        yield (
            f"{truncated:.0%} of the responses are truncated at "
            f"rollout.max_new_tokens={config.rollout.max_new_tokens}. Raise it{mask}."
        )
    if (share := recent.without_signal()) > 0.5 and not diagnosed & causes.NO_SIGNAL:
        if facts.diagnosis and facts.diagnosis.learned and not recent.short_of_top:
            yield (
                f"At a reward of {recent.reward:.3f}, {share:.0%} of the responses have nothing more to teach. If the "
                "task is solved, stop here or go on with harder data."
            )
        else:
            groups = causes.no_signal(recent, shlex.quote(facts.run.name))
            yield f"In the last steps, {groups.fact}. {groups.remedy}"
    usual = 0.3 if algorithm.loss == "gspo" else 0.1  # GSPO clips whole responses
    if (clipped := facts.recent("train/clipped_share") or 0) > usual and "clipped" not in diagnosed:
        yield (
            f"{clipped:.0%} of the tokens are clipped. Lower train.lr (now {config.train.lr:g}) or "
            f"algorithm.updates_per_step (now {algorithm.updates_per_step})."
        )
    limit = "data.max_prompt_tokens" if config.generates else "data.max_tokens"
    counted = {
        "skipped_updates": "update(s) had a gradient that was not finite. Lower train.lr, or raise train.warmup_steps.",
        "skipped_prompts": f"row(s) were too long and were skipped. To keep them, raise {limit}.",
    }
    for name, text in counted.items():
        if count := sum(value for _, value in facts.points(f"train/{name}")):
            yield f"{count:.0f} {text}"


def _time(facts: Facts, config: Training) -> Iterator[str]:
    rollout = config.rollout
    seconds = {phase.name: phase.seconds for phase in facts.phases}
    share = {phase.name: phase.share for phase in facts.phases}
    if rollout.gpus and share.get("wait", 0) > 0.2:
        yield f"Training waits for rollouts for {share['wait']:.0%} of a step. Raise rollout.gpus (now {rollout.gpus})."
    elif rollout.gpus and 0 < seconds.get("generate", 0) < seconds.get("train", 0) / 2:
        yield (
            f"Generation takes {seconds['generate']:.1f} s while training takes {seconds['train']:.1f} s, so the "
            f"generation GPUs are mostly idle. Lower rollout.gpus (now {rollout.gpus})."
        )
    elif not rollout.gpus and share.get("generate", 0) > 0.6:
        options = []
        if config.cluster.device == "cuda" and rollout.gpu_memory_utilization < 0.8:
            options += [
                f"raise rollout.gpu_memory_utilization (now {rollout.gpu_memory_utilization}) for a larger KV cache"
            ]
        if rollout.tp > 1:
            options += [f"lower rollout.tp (now {rollout.tp}) if the model fits, for more replicas"]
        if config.algorithm.rewarded and not rollout.partial:
            if not config.has_agent:
                options += ["set rollout.partial=true if a few responses are much longer than the rest"]
            options += ["set rollout.gpus to generate during training"]
        options = options or [f"lower rollout.max_new_tokens (now {rollout.max_new_tokens})"]
        yield f"Generation takes {share['generate']:.0%} of a step. You can {'; or '.join(options)}."
    if (sync_share := share.get("handover", 0) + share.get("handback", 0)) > 0.2:
        yield (
            f"Weight sync and onloading take {sync_share:.0%} of a step. Raise rollout.bucket_mib (now "
            f"{rollout.bucket_mib}), or sync less often by raising algorithm.prompts_per_step and "
            "algorithm.updates_per_step together."
        )
    remedies = {
        "score": (
            "Waiting for rewards",
            "Raise scoring.workers, with cluster.cpus_per_task, or speed the reward up. For an async "
            "reward, raise scoring.concurrency and scoring.calls_per_minute.",
        ),
        "evaluate": ("Evaluation", f"Raise eval.every_steps (now {config.eval.every_steps}), or use fewer rows."),
        "save": ("Saving", "Raise checkpoint.every_steps and checkpoint.every_minutes."),
    }
    for name, (what, remedy) in remedies.items():
        if share.get(name, 0) > 0.15:
            yield f"{what} takes {share[name]:.0%} of a step. {remedy}"


def _memory(facts: Facts, config: Training) -> Iterator[str]:
    """Yield advice on spare GPU memory. A run does not record a GPU's size, so its highest peak stands in for that."""
    train, memory = config.train, facts.memory
    if config.cluster.device != "cuda" or "train" not in memory:
        return
    fullest = max(memory, key=memory.__getitem__)
    tokens = train.micro_batch_tokens or GPU_TOKENS * train.cp
    if memory["train"] < 0.75 * memory[fullest]:
        options = ["set train.recompute=false, which saves a forward pass"] * train.recompute
        options += [f"raise train.micro_batch_tokens (now {tokens})"]
        options += ["set train.optimizer_on_host=false"] * train.optimizer_on_host
        yield (
            f"Training peaks at {memory['train']:.1f} GiB on GPUs that held {memory[fullest]:.1f} GiB in {fullest}, "
            f"so memory is left unused. You can {'; or '.join(options)}."
        )
    elif (mfu := facts.recent("time/train_mfu")) is not None and mfu < 0.2:
        parallel_sizes = " or ".join(
            f"train.{key} (now {size})" for key in ("tp", "pp", "cp") if (size := getattr(train, key)) > 1
        )
        yield (
            f"Training reaches {mfu:.0%} of the GPUs' peak FLOPS, at {memory['train']:.1f} GiB. If they have more "
            "memory, raise train.micro_batch_tokens (now "
            f"{tokens}){f', or lower {parallel_sizes}' if parallel_sizes else ''}."
        )
