"""Warns about settings that are valid but will not do what they seem to."""

from launcher import console
from trainer.config import AlgorithmConfig, Config
from trainer.config.algorithm import LOSS_PRESETS
from trainer.core.errors import UserError
from trainer.core.schema import suggest
from trainer.records import metrics


def check(config: Config) -> None:
    algorithm, train = config.algorithm, config.train
    if config.eval.only:
        return
    _check_evaluation_sources(config)
    _check_trust_region(algorithm)
    if config.rollout.top_p < 1 and not config.rollout.top_k:
        console.notice(
            f"rollout.top_p={config.rollout.top_p} without rollout.top_k: each sampled token is stored with all that "
            "were left to sample from, which may be thousands; watch train/kept_tokens, or set rollout.top_k"
        )
    for view in config.sources("train"):
        if view.multi_turn and algorithm.overlong_penalty and not view.rollout.max_episode_tokens:
            notice = (
                f"algorithm.overlong_penalty acts only on episodes near {view.response_tokens('train')} tokens, the "
                "default of rollout.max_episode_tokens; set that to a length that your episodes can reach"
            )
            console.notice(view.origin.explain(notice))
    if train.warmup_steps > train.steps:
        console.notice(
            f"train.warmup_steps={train.warmup_steps}: the run ends at step {train.steps}, before the warm-up does"
        )
    if (every := config.checkpoint.snapshot_every_steps) > train.steps:
        console.notice(
            f"checkpoint.snapshot_every_steps={every}: the run ends at step {train.steps}, before any is due"
        )
    if config.checkpoint.keep_best:
        _check_best_metric(config)


def _check_evaluation_sources(config: Config) -> None:
    """Say so if an evaluation takes a reward or a template from the run that no training source uses."""
    trained = config.sources("train")
    for view in config.sources("eval") if config.evaluates and config.data.entries("train") else ():
        unused = [
            key
            for key in ("reward", "data.prompt_template")
            if key not in view.origin.owners and all(key in each.origin.owners for each in trained)
        ]
        if unused:
            console.notice(
                f"{view.origin.key or 'data.eval'} takes the run's {' and '.join(unused)}, which every training source "
                f"replaces; to take a source's instead, write it as {{path: ..., name: {trained[0].origin.name}}}"
            )


def _check_trust_region(algorithm: AlgorithmConfig) -> None:
    usual = LOSS_PRESETS["gspo"]["clip_high"]
    if algorithm.loss == "gspo" and algorithm.clip > usual and algorithm.clip_high == usual:
        console.notice(
            f"algorithm.clip={algorithm.clip} widens only the lower clip; the upper one, algorithm.clip_high, is still "
            f"gspo's default of {usual}"
        )
    if algorithm.updates_per_step > 1 or algorithm.custom_loss:
        return
    clips = algorithm.model_dump(include={"clip", "clip_high", "dual_clip"}, exclude_defaults=True)
    if algorithm.loss != "ppo":
        console.notice(
            f"with one update per step the probability ratio is 1, so algorithm.loss={algorithm.loss} has the same "
            "gradient as ppo, apart from algorithm.average; raise algorithm.updates_per_step"
        )
    elif clips:
        console.notice(
            f"with one update per step the probability ratio is 1, so no clip acts (algorithm.{', '.join(clips)}); "
            "DAPO's authors take an update for every 32 prompts (algorithm.updates_per_step)"
        )


def _check_best_metric(config: Config) -> None:
    """Refuse a metric that no evaluation has. Only the job knows the sources of plain paths, and a reward's numbers."""
    options = sorted(name for name in metrics.names(config) if name.startswith("eval/") and "skipped" not in name)
    name = config.best_metric
    sources = [entry.name for entry in config.data.entries("eval")]
    if sources and name.count("/") > 1 and name.split("/")[1] not in (*sources, "reward"):
        raise UserError(f"checkpoint.best_metric={name}: names no source of data.eval; those are {', '.join(sources)}")
    overall = f"eval/{name.rpartition('/')[2]}"
    if not name.startswith("eval/") or not (overall in options or "/reward/" in name):
        remedy = suggest(overall, options) or f"choose from {', '.join(options)}"
        raise UserError(f"checkpoint.best_metric={name}: the evaluation has no such metric; {remedy}")
