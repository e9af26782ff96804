"""Settings that are valid, but will not do what they seem to."""

from launcher import console
from trainer.config import Config
from trainer.core.errors import UserError
from trainer.core.schema import suggest
from trainer.rewards import Score


def check(config: Config) -> None:
    algorithm, train = config.algorithm, config.train
    if config.eval.only:
        return
    clips = algorithm.model_dump(include={"clip", "clip_high", "dual_clip"}, exclude_defaults=True)
    if clips and algorithm.updates_per_step == 1:
        console.notice(
            f"with one update a step the ratio is 1, so algorithm.{', '.join(clips)} never act; "
            "DAPO's authors take an update for every 32 prompts (algorithm.updates_per_step)"
        )
    if train.warmup_steps > train.steps:
        console.notice(f"train.warmup_steps={train.warmup_steps}: the run ends at step {train.steps}, within it")
    if config.checkpoint.keep_best:
        _best_metric(config)


def _best_metric(config: Config) -> None:
    """Sources, and the numbers in a reward's dict, are known only to the job."""
    from trainer.records import metrics

    answers = [metrics.Answer("source", 0, 1, False, Score(reward)) for reward in (0, 1)]
    figures = metrics.of_evaluation(answers, config.eval.samples_per_prompt) if config.generates else ["eval/loss"]
    known, name = [figure.rpartition("/")[2] for figure in figures], config.best_metric
    if not name.startswith("eval/") or not (name.rpartition("/")[2] in known or "/reward/" in name):
        options = [f"eval/{figure}" for figure in dict.fromkeys(known)]
        remedy = suggest(f"eval/{name.rpartition('/')[2]}", options) or f"choose from {', '.join(options)}"
        raise UserError(f"checkpoint.best_metric={name}: the evaluation has no such figure; {remedy}")
