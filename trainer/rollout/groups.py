"""Compares the answers to each prompt. A rank talks only to those that keep other answers to its own prompts."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from trainer.algorithms.advantages import group_advantages, overlong_penalty
from trainer.batch.samples import Partition, Sample
from trainer.config import Config
from trainer.rewards import Score
from trainer.runtime.distributed import ControlGroup

# An answer's reward (NaN for a fault), its penalty, and whether it is right.
Mark = tuple[float, float, float]


def compare(
    config: Config,
    world: ControlGroup,
    shares: Partition,
    samples: Sequence[Sample],
    scores: Mapping[int, Score | None],
) -> tuple[set[int], dict[str, float]]:
    """Set each sample's advantage. Returns this rank's groups whose rewards are all alike, and its sums."""
    algorithm, size = config.algorithm, config.algorithm.samples_per_prompt
    sums = dict.fromkeys(("scored", "reward", "reward_faults", "all_right_prompts", "all_wrong_prompts"), 0.0)
    sums |= {"generated_tokens": sum(len(sample.response) for sample in samples), "overlong_penalty": 0.0}
    sums["fine_reward"] = 0.0
    details: dict[str, float] = defaultdict(float)
    own: dict[int, Mark] = {}
    for sample in samples:
        penalty = overlong_penalty(len(sample.response), config.rollout.max_new_tokens, algorithm)
        if score := scores[sample.id]:
            own[sample.id] = (score.reward, penalty, score.right)
            # In two parts, each of which adds up without rounding, so that the mean does not depend on the ranks.
            fine = math.remainder(score.reward, 2.0**-26)
            added = {"scored": 1, "reward": score.reward - fine, "fine_reward": fine, "overlong_penalty": penalty}
            for name, value in added.items():
                sums[name] += value
            for name, value in score.numbers.items():
                details[f"sum/{name}"] += value
                details[f"count/{name}"] += 1
        else:
            own[sample.id] = (math.nan, penalty, False)
            sums["reward_faults"] += 1

    marks, alike = own | _of_others(world, shares, own, size), set()
    advantages: dict[int, float] = {}
    for group in dict.fromkeys(id // size for id in own):
        ids = range(group * size, (group + 1) * size)
        members = [marks[id] for id in ids]
        shaped = [None if math.isnan(reward) else reward - penalty for reward, penalty, _ in members]
        advantages |= dict(zip(ids, group_advantages(shaped, algorithm), strict=True))
        scored = [mark for mark in members if not math.isnan(mark[0])]
        if len({reward for reward, _, _ in scored}) < 2:
            alike.add(group)
        if ids[0] in own and len(verdicts := {right for _, _, right in scored}) == 1:
            sums["all_right_prompts" if verdicts.pop() else "all_wrong_prompts"] += 1
    for sample in samples:
        sample.advantage = advantages[sample.id]
    return alike, sums | details


def _of_others(world: ControlGroup, shares: Partition, own: Mapping[int, Mark], size: int) -> dict[int, Mark]:
    theirs: dict[int, list[int]] = defaultdict(list)  # by rank
    for group in dict.fromkeys(id // size for id in own):
        for id in range(group * size, (group + 1) * size):
            if id not in own:
                theirs[shares.owner_rank(id)].append(id)
    common = {rank: {id // size for id in ids} for rank, ids in theirs.items()}
    sent = {rank: [own[id] for id in own if id // size in common[rank]] for rank in theirs}
    received = world.swap(sent, {rank: len(ids) for rank, ids in theirs.items()})
    return {id: (a, b, c) for rank, ids in theirs.items() for id, (a, b, c) in zip(ids, received[rank], strict=True)}
