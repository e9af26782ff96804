"""Fills a step's batch. A round draws prompts, answers and scores them, and keeps the groups that are wanted.

A round's sample ids follow those that are kept so far. Without dynamic sampling one round is the batch.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from trainer.batch.samples import Partition, Sample, part
from trainer.batch.state import Underway
from trainer.config import AlgorithmConfig
from trainer.core.errors import UserError
from trainer.prompts.stream import Prompt
from trainer.rewards import Score
from trainer.rollout import groups
from trainer.rollout.engine import Sampling
from trainer.rollout.runner import Answers
from trainer.runtime.distributed import ControlGroup

if TYPE_CHECKING:
    from trainer.session import Session


def round_shares(world: ControlGroup, algorithm: AlgorithmConfig, underway: Underway) -> Partition:
    first, size = underway.prompts * algorithm.samples_per_prompt, algorithm.samples_per_prompt
    return Partition(range(first, first + algorithm.round_prompts * size), algorithm.updates_per_step, world.size)


def batch_shares(world: ControlGroup, algorithm: AlgorithmConfig, underway: Underway) -> Partition:
    return Partition(range(underway.prompts * algorithm.samples_per_prompt), algorithm.updates_per_step, world.size)


def kept_by(world: ControlGroup, algorithm: AlgorithmConfig, underway: Underway) -> set[int]:
    """The ids that this rank takes from a checkpoint."""
    batch = batch_shares(world, algorithm, underway)
    if underway.full:
        return set(batch.of(world.rank))
    waiting = round_shares(world, algorithm, underway).of(world.rank) if underway.unscored else []
    return {*part(batch.ids, world.rank, world.size), *waiting}


def restore_images(run: "Session") -> None:
    """Give this rank's samples that came without pixels those of their rows."""
    bare = [sample for sample in run.samples if any(image.pixels is None for image in sample.images)]
    prompts = {row: run.prompts[row] for row in {sample.row for sample in bare}}
    for sample in bare:
        prompt = prompts[sample.row]
        images = prompt.images[: len(sample.images)]
        if images != sample.images:
            raise UserError(
                f"{prompt.row.images[0].where} has another image than when it was drawn "
                f"({', '.join(map(str, prompt.row.images))}); put the former back"
            )
        sample.images = images


def read(run: "Session") -> None:
    """A batch of conversations, which need no answer."""
    algorithm, state = run.config.algorithm, run.state
    with run.monitor.phase("read"):
        prompts, position = _draw(run, round_shares(run.world, algorithm, state.underway).of(run.world.rank))
        run.samples = [prompt.as_sample(id) for id, prompt in prompts.items()]
    _advance(run, position)
    state.underway.rounds, state.underway.prompts, state.underway.full = 1, algorithm.prompts_per_step, True


def generate(run: "Session") -> Answers:
    """The next round, or the one that a checkpoint has brought."""
    config, state, underway = run.config, run.state, run.state.underway
    size, shares = config.algorithm.samples_per_prompt, round_shares(run.world, config.algorithm, underway)
    label = ("train", state.step + 1, *([underway.rounds] if underway.rounds else []))
    if underway.unscored:
        waiting = [sample for sample in run.samples if sample.id in shares.ids]
        prompts = {sample.id // size: run.prompts[sample.row] for sample in waiting}
        return Answers(run, label, prompts, size, samples=waiting)

    engine, ids = run.colocation.to_engine(), shares.of(run.world.rank)
    with run.monitor.phase("generate"):
        prompts, position = _draw(run, ids)
        answers = Answers(run, label, prompts, size, scored=config.algorithm.rewarded)
        answers.generate(engine, ids, Sampling(config.rollout.temperature, config.rollout.max_new_tokens))
    _advance(run, position)
    run.samples, underway.unscored = run.samples + answers.samples, True
    return answers


def keep(run: "Session", answers: Answers, scores: Mapping[int, Score | None]) -> None:
    """Give the round's samples their advantages, and add those that are wanted to the batch."""
    world, algorithm, underway = run.world, run.config.algorithm, run.state.underway
    shares, first = round_shares(world, algorithm, underway), underway.prompts
    alike, sums = groups.compare(run.config, world, shares, answers.samples, scores) if algorithm.rewarded else ((), {})
    # A group's prompt counts once.
    segments = [
        (len(s.response) - 1 if s.id % algorithm.samples_per_prompt else len(s), len(s)) for s in answers.samples
    ]
    flops = run.flops.forward(segments, sum(len(sample.response) for sample in answers.samples))
    underway.add(world.sum_by_name(sums | {"generated_flops": flops}))
    underway.rounds, underway.unscored = underway.rounds + 1, False
    if not algorithm.dynamic_sampling:
        underway.prompts, underway.full = algorithm.prompts_per_step, True
        return

    useless = set(world.flagged([group - first for group in alike], algorithm.round_prompts))
    wanted = [first + place for place in range(algorithm.round_prompts) if place not in useless]
    places = {group: place for place, group in enumerate(wanted[: algorithm.prompts_per_step - first], first)}
    earlier = [sample for sample in run.samples if sample.id not in shares.ids]
    run.samples = earlier + _moved(answers.samples, places, algorithm.samples_per_prompt)
    underway.prompts += len(places)
    underway.add({"discarded_prompts": algorithm.round_prompts - len(places)})
    if underway.prompts == algorithm.prompts_per_step or (underway.prompts and exhausted(algorithm, underway)):
        underway.full, batch = True, batch_shares(world, algorithm, underway)
        parcels: list[list[Sample]] = [[] for _ in range(world.size)]
        for sample in run.samples:
            parcels[batch.owner_rank(sample.id)].append(sample)
        run.samples = sorted(world.exchange(parcels), key=lambda sample: sample.id)


def exhausted(algorithm: AlgorithmConfig, underway: Underway) -> bool:
    return underway.rounds - underway.fruitless_rounds >= algorithm.max_rounds


def _moved(samples: list[Sample], places: dict[int, int], size: int) -> list[Sample]:
    return [replace(s, id=places[s.id // size] * size + s.id % size) for s in samples if s.id // size in places]


def _draw(run: "Session", ids: list[int]) -> tuple[dict[int, Prompt], int]:
    algorithm, first = run.config.algorithm, run.state.underway.prompts
    own = dict.fromkeys(id // algorithm.samples_per_prompt - first for id in ids)
    prompts, position = run.prompts.draw(run.state.position, algorithm.round_prompts, own, run.world.flagged)
    return {first + place: prompt for place, prompt in prompts.items()}, position


def _advance(run: "Session", position: int) -> None:
    run.state.underway.add({"skipped_prompts": position - run.state.position - run.config.algorithm.round_prompts})
    run.state.position = position
