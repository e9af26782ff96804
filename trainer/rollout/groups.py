"""Compares the responses to each prompt. A rank talks only to the ranks that own other responses to its prompts."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from trainer.algorithms.advantages import Outcome, overlong_penalty
from trainer.batch.partition import Partition
from trainer.config import Config
from trainer.prompts.stream import Prompt
from trainer.records.samples import End
from trainer.rollout.episode import Episode
from trainer.runtime.distributed import ControlGroup


class _Result(NamedTuple):
    """An episode's result, as the numbers that the ranks exchange."""

    reward: float  # NaN if the reward failed
    correct: float
    length: float
    truncated: float

    @property
    def outcome(self) -> Outcome:
        return Outcome(None if math.isnan(self.reward) else self.reward, int(self.length), bool(self.truncated))


class Comparison(NamedTuple):
    """What one rank has found in comparing a round's responses."""

    zero_variance: set[int]  # its groups whose rewards are all equal
    counts: dict[str, float]  # of all-correct and all-wrong groups
    uncompared: Counter[int]  # by group, its samples whose reward failed, or whose group has no other reward


def assign_advantages(
    episodes: Sequence[Episode],
    advantages: Mapping[str, Callable[[Sequence[Outcome]], list[float]]],
    partition: Partition,
    world: ControlGroup,
) -> Comparison:
    """Set the advantage of each episode's sample, by the rule for its `Prompt.source`. This is collective."""
    own = {episode.sample.id: _result(episode) for episode in episodes}
    results = own | _results_of_other_ranks(episodes, own, partition, world)
    zero_variance, counts = set(), {"all_right_prompts": 0.0, "all_wrong_prompts": 0.0}
    by_group, uncompared = {}, Counter[int]()
    for group, source in {episode.sample.group: episode.prompt.source for episode in episodes}.items():
        ids = partition.members(group)
        by_group[group] = advantages[source]([results[id].outcome for id in ids])
        scored = [results[id] for id in ids if not math.isnan(results[id].reward)]
        if len({result.reward for result in scored}) < 2:
            zero_variance.add(group)
        trained = [own[id] for id in ids if id in own and own[id].length]
        uncompared[group] = sum(len(scored) < 2 or math.isnan(result.reward) for result in trained)
        # The owner of a group's first sample counts it.
        if ids[0] in own and len(verdicts := {result.correct for result in scored}) == 1:
            counts["all_right_prompts" if verdicts.pop() else "all_wrong_prompts"] += 1
    for episode in episodes:
        episode.sample.advantage = by_group[episode.sample.group][episode.sample.index]
    return Comparison(zero_variance, counts, uncompared)


def reward_sums(episodes: Sequence[Episode], config: Config) -> dict[str, float]:
    """Return this rank's sums for the metrics of rewards."""
    sums = defaultdict(
        float, dict.fromkeys(("scored", "reward", "fine_reward", "reward_faults", "overlong_penalty"), 0.0)
    )
    sums["generated_tokens"] = sum(episode.length for episode in episodes)
    sums["cut_off_responses"] = sum(episode.sample.truncated for episode in episodes)
    limits = {view.origin.key: view.response_tokens("train") for view in config.sources("train")}
    for episode in episodes:
        prompt = episode.prompt
        if not (score := episode.score):
            sums["reward_faults"] += 1
            sums[f"faults/{prompt.source_name}"] += 1
            continue
        # Each of the two parts adds up without rounding, so the mean does not depend on the number of ranks.
        fine = math.remainder(score.reward, 2.0**-26)
        for prefix in ("", f"source/{prompt.source_name}/") if prompt.source else ("",):
            sums[f"{prefix}scored"] += 1
            sums[f"{prefix}reward"] += score.reward - fine
            sums[f"{prefix}fine_reward"] += fine
        length = episode.sample.longest_response
        sums["overlong_penalty"] += overlong_penalty(length, limits[prompt.source], config.algorithm)
        for name, value in score.numbers.items():
            sums[f"sum/{name}"] += value
            sums[f"count/{name}"] += 1
    return dict(sums)


def prompt_sums(prompts: Mapping[int, Prompt], kept: Collection[int]) -> Counter[str]:
    """Count some groups' prompts for the metrics of their sources. `kept` are the groups that are trained on."""
    return Counter(
        f"source/{prompt.source_name}/{'discarded_' * (group not in kept)}prompts" for group, prompt in prompts.items()
    )


def episode_sums(episodes: Sequence[Episode]) -> dict[str, float]:
    """Return this rank's sums for the metrics of episodes of several turns."""
    transcripts = [episode.transcript for episode in episodes if episode.transcript]
    turns = [turn for transcript in transcripts for turn in transcript.turns]
    of_agents = [e for e in episodes if e.transcript and any(turn.exchange for turn in e.transcript.turns)]
    breaks = sum(len(episode.sample.branches) for episode in of_agents)
    return {f"ended/{end}": sum(transcript.end == end for transcript in transcripts) for end in End} | {
        "episodes": len(transcripts),
        "turns": len(turns),
        "cut_off_turns": sum(turn.cut_off for turn in turns),
        "tool_calls": sum(len(turn.calls) for turn in turns),
        "restarted_episodes": sum(transcript.restarted for transcript in transcripts),
        "agent_episodes": len(of_agents),
        "branches": len(of_agents) + breaks,
        "later_calls": sum(bool(turn.exchange) for turn in turns) - len(of_agents),
        "prefix_breaks": breaks,
    }


def _result(episode: Episode) -> _Result:
    score, sample = episode.score, episode.sample
    reward, correct = (score.reward, score.correct) if score else (math.nan, False)
    return _Result(reward, correct, sample.longest_response, sample.truncated)


def _results_of_other_ranks(
    episodes: Sequence[Episode], own: Mapping[int, _Result], partition: Partition, world: ControlGroup
) -> dict[int, _Result]:
    """Exchange results with the ranks that share a group with this one, and return theirs by sample id."""
    ids_by_rank: dict[int, list[int]] = defaultdict(list)
    shared_groups: dict[int, set[int]] = defaultdict(set)
    for group in dict.fromkeys(episode.sample.group for episode in episodes):
        for id in partition.members(group):
            if id not in own:
                ids_by_rank[rank := partition.owner_rank(id)].append(id)
                shared_groups[rank].add(group)
    sent = {
        rank: [own[episode.sample.id] for episode in episodes if episode.sample.group in groups]
        for rank, groups in shared_groups.items()
    }
    received = world.swap(sent, {rank: len(ids) for rank, ids in ids_by_rank.items()})
    return {id: _Result(*row) for rank, ids in ids_by_rank.items() for id, row in zip(ids, received[rank], strict=True)}
