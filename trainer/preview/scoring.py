"""Shows how the reward scores a response to a row."""

import atexit
from collections.abc import Sequence
from typing import Any

from trainer import data
from trainer.config import Config
from trainer.core.errors import UserError
from trainer.prompts.stream import Prompt
from trainer.rewards import Score
from trainer.rewards.pool import TIMED_OUT, RewardPool
from trainer.rewards.text import REASONING, RewardText
from trainer.rollout.scoring import Call, RewardScorer


class Scorer:
    """Scores responses in a worker process, as the job would."""

    def __init__(self, config: Config, tokenizer: Any) -> None:
        self._config, self._text = config, RewardText(config, tokenizer)
        self._pool = RewardPool(config.reward, None, 1, config.scoring.timeout_seconds)
        atexit.register(self._pool.close, wait=True)
        self._pool.wait_until_ready()

    def show(self, prompt: Prompt, answers: Sequence[str]) -> None:
        """Print each of the `answers` to `prompt` with its reward, or a correct response if there are none."""
        opening = self._text.opening(prompt.tokens, prompt.row.messages)
        for answer in answers or [REASONING.get(opening, "") + correct_response(prompt.row)]:
            reply = self._text.as_decoded(answer)
            print(f"--- answer: {reply!r}{' (special tokens removed)' * (reply != answer)}", flush=True)
            self.show_call(Call(prompt, self._config.seed, reply))

    def show_call(self, call: Call) -> Score:
        """Call the reward, and print and return its score."""
        config = self._config
        result = RewardScorer(self._pool, config.reward_kwargs, self._text)(call).result()
        if result.error.startswith(TIMED_OUT):
            raise UserError(
                f"reward={config.reward}: took over {config.scoring.timeout_seconds:g} s; make it faster, or raise "
                "scoring.timeout_seconds"
            )
        if not (score := result.score):
            raise UserError(f"reward={config.reward}: failed with {result.error}; fix it")
        print(f"--- reward: {described(score)}", flush=True)
        return score


def described(score: Score) -> str:
    return ", ".join([str(score.reward), *(f"{name}={value!r}" for name, value in score.details.items())])


def correct_response(row: data.Row) -> str:
    """Return a response that gives the ground truth in each of the formats that common rewards look for."""
    truth = row.ground_truth[0] if isinstance(row.ground_truth, list) and row.ground_truth else row.ground_truth
    return f"\\boxed{{{truth}}}\n#### {truth}\nAnswer: {truth}" if row.answered else "I do not know."
