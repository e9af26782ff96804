"""Measures the model on the held-out rows. It draws on no random stream that training uses."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from trainer.batch.samples import part
from trainer.core.errors import UserError
from trainer.core.schema import suggest
from trainer.prompts.stream import Prompt, PromptStream
from trainer.records import metrics
from trainer.rollout.engine import Sampling
from trainer.rollout.runner import Answers
from trainer.setup import Setup
from trainer.tracking.tracker import Journal

if TYPE_CHECKING:
    from trainer.rollout.vllm.engine import VllmEngine
    from trainer.session import Session


def evaluate(run: "Session", step: int) -> dict[str, float]:
    if run.config.generates:
        figures = by_answering(run, run.colocation.to_engine(), run.journal, step)
    else:
        figures = _by_reading(run, step)
    _check_best_metric(run, figures)
    return figures


def by_answering(run: Setup, engine: "VllmEngine", journal: Journal, step: int) -> dict[str, float]:
    config, world, count = run.config, run.world, run.config.eval.samples_per_prompt
    sampling = Sampling(config.eval_temperature, config.new_tokens("eval"), config.eval.top_p, config.eval.top_k)
    with run.monitor.phase("evaluate"):
        prompts, ids, skipped = _own(run, count)
        answers = Answers(run, ("eval", step), prompts, count)
        answers.generate(engine, ids, sampling)
        scores = answers.score()
    own = [
        metrics.Answer(answers.prompt(s.id).row.data_source, s.row, len(s.response), s.truncated, scores[s.id])
        for s in answers.samples
    ]
    # Every rank offers its part of the readable ones.
    gathered: list[Any] = world.gather((own, answers.readable(scores, -(-config.log.samples // world.size) + 1)))
    records = sorted((record for _, records in gathered for record in records), key=lambda record: record["id"] % count)
    journal.samples("eval", step, sorted(records[: config.log.samples], key=lambda record: record["row"]))
    every = [answer for results, _ in gathered for answer in results]
    return world.broadcast(metrics.of_evaluation(every, count) if every else {}) | {"eval/skipped_prompts": skipped}


def _by_reading(run: "Session", step: int) -> dict[str, float]:
    with run.monitor.phase("evaluate"):
        prompts, _, skipped = _own(run, 1)
        own_sources = {prompt.row.data_source for prompt in prompts.values()}
        sums = {
            source: run.learner.run([p.as_sample(id) for id, p in prompts.items() if p.row.data_source == source], step)
            for source in sorted(set().union(*run.world.all_gather(own_sources)))
        }
    return metrics.of_held_out_loss(sums, run.config.algorithm) | {"eval/skipped_prompts": skipped}


def _own(run: Setup, count: int) -> tuple[dict[int, Prompt], list[int], int]:
    """This rank's prompts that fit and their sample ids, and how many rows of all do not fit."""
    held_out = run.held_out
    assert isinstance(held_out, PromptStream)
    ids = part(range(len(held_out.dataset) * count), run.world.rank, run.world.size)
    drawn = (held_out.at(place) for place in dict.fromkeys(id // count for id in ids))
    first = ids.start // count
    prompts = {place: prompt for place, prompt in enumerate(drawn, first) if held_out.fits(prompt)}
    fitting = [id for id in ids if id // count in prompts]
    if not (total := int(run.world.sum([len(fitting)])[0])):
        raise held_out.nothing_fits("eval")
    return prompts, fitting, len(held_out.dataset) - total // count


def _check_best_metric(run: Setup, figures: Mapping[str, float]) -> None:
    name = run.config.best_metric
    if run.config.checkpoint.keep_best and name not in figures and not name.endswith(("_right", "_wrong")):
        remedy = suggest(name, figures) or f"choose from {', '.join(figures)}"
        raise UserError(f"checkpoint.best_metric={name}: the evaluation has no such figure; {remedy}")
