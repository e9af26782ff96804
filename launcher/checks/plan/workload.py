"""The lengths and counts that the time estimate assumes for a step, since the real ones are not known beforehand."""

import functools
import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Self

from launcher.config.settings import Training
from trainer.core.errors import UserError
from trainer.models import Architecture

RESPONSE_SHARE, PROMPT_SHARE = 1 / 2, 1 / 4  # the mean lengths, as shares of their limits
SFT_SHARE = 1 / 8  # of `data.max_tokens`, for a conversation's prompt and again for its response
SPREAD = 0.6  # the standard deviation of the logarithm of a response's length
KEPT_SHARE = 1 / 2  # of the prompts, in dynamic sampling
EVALUATED_PROMPTS = 512  # in a run that only evaluates
CLASSES = 32  # the distribution of lengths is represented by this many quantiles
NORMAL = NormalDist()
FACTORS = [math.exp(SPREAD * NORMAL.inv_cdf((index + 0.5) / CLASSES)) for index in range(CLASSES)]


@dataclass(frozen=True)
class Workload:
    """The work of one step. Lengths are in tokens."""

    prompt: float  # the mean
    response: float  # the mean
    limit: int  # of a response
    sampled_share: float  # of a response's tokens; the others are an episode's observations
    group: int  # responses per prompt
    round_samples: int
    rounds: float

    @classmethod
    def of(cls, settings: Training, model: Architecture) -> Self:
        """Return what `plan.*` gives, and defaults for the rest. The sources of a mixture count by their weights."""
        split, given, algorithm = "eval" if settings.eval.only else "train", settings.plan, settings.algorithm
        views, longest = settings.sources(split), settings.longest(model.max_positions)
        weights = [view.origin.weight / sum(each.origin.weight for each in views) for view in views]
        prompts = [view.max_prompt_length(model.max_positions, split) for view in views]
        limits = [min(view.response_tokens(split), longest) for view in views] if settings.generates else prompts
        shares = (PROMPT_SHARE, RESPONSE_SHARE) if settings.generates else (SFT_SHARE, SFT_SHARE)
        if not settings.eval.only:  # an evaluation inherits them from its run, and may have lower limits
            _check("plan.prompt_tokens", given.prompt_tokens, max(prompts), "a prompt's length")
            _check("plan.response_tokens", given.response_tokens, max(limits), "a response's length")
            _check_images(given.image_share, model)
        prompt = given.prompt_tokens or max(shares[0] * math.sumprod(weights, prompts), 1)
        response = given.response_tokens or max(shares[1] * math.sumprod(weights, limits), 1)
        sampled = math.sumprod(weights, [_sampled_share(view, split) for view in views])
        if settings.eval.only:
            group = settings.eval.samples_per_prompt
            return cls(prompt, response, max(limits), sampled, group, EVALUATED_PROMPTS * group, 1)
        group = algorithm.samples_per_prompt
        samples = _finished_prompts(settings) * group
        return cls(prompt, response, max(limits), sampled, group, samples, _rounds(settings))

    @functools.cached_property
    def _median(self) -> float:
        """The median of the log-normal distribution whose mean is `response`, once it is cut off at the limit."""
        low, high = 0.0, self.limit / FACTORS[0]
        for _ in range(40):
            middle = (low + high) / 2
            mean = sum(min(middle * factor, self.limit) for factor in FACTORS) / CLASSES
            low, high = (middle, high) if mean < self.response else (low, middle)
        return high

    @functools.cached_property
    def lengths(self) -> list[float]:
        """The lengths of equally likely classes of responses, shortest first."""
        return [min(self._median * factor, self.limit) for factor in FACTORS]

    @functools.cached_property
    def context(self) -> float:
        """The mean number of tokens that a token attends to, without a sliding window."""
        whole = [self.prompt + length for length in self.lengths]
        return math.sumprod(whole, whole) / (2 * sum(whole))

    def longest_of(self, count: float) -> float:
        """Return the expected length of the longest of `count` responses."""
        return min(self._median * math.exp(SPREAD * NORMAL.inv_cdf(1 - 0.5 / max(count, 1))), self.limit)


def _check(key: str, value: float | None, limit: int, what: str) -> None:
    if value and value > limit:
        raise UserError(f"{key}={value:.12g}: is above the run's limit of {limit} on {what}; lower it")


def _check_images(share: float, model: Architecture) -> None:
    if share and not model.tower:
        remedy = "remove it, or set model.vision=always" if model.optional_tower else "remove it"
        raise UserError(f"plan.image_share={share:g}: has no effect, because the run uses no vision tower; {remedy}")


def _sampled_share(view: Training, split: str) -> float:
    """Return the share of an episode that the policy writes, if turns and observations are in proportion to limits."""
    turn = view.new_tokens(split)
    return turn / (turn + view.rollout.max_observation_tokens) if view.multi_turn else 1


def _finished_prompts(settings: Training) -> int:
    """Return how many prompts a round finishes. Partial rollouts work on more."""
    return settings.algorithm.prompts_per_step if settings.rollout.partial else settings.round_prompts


def _rounds(settings: Training) -> float:
    algorithm, given = settings.algorithm, settings.plan.rounds
    if not algorithm.dynamic_sampling:
        if given:
            raise UserError(
                f"plan.rounds={given:g}: has no effect unless algorithm.dynamic_sampling is true; remove it"
            )
        return 1
    _check("plan.rounds", given, algorithm.max_rounds, "the rounds (algorithm.max_rounds)")
    return given or min(
        math.ceil(algorithm.prompts_per_step / (KEPT_SHARE * _finished_prompts(settings))), algorithm.max_rounds
    )
