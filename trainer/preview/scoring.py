"""Shows how the reward scores a response to a row."""

import atexit
from typing import Any

from trainer import data
from trainer.config import Config
from trainer.core.errors import UserError
from trainer.prompts.stream import Prompt
from trainer.rewards.pool import TIMED_OUT, RewardPool
from trainer.rewards.text import REASONING, RewardText
from trainer.rollout.scoring import Call, RewardScorer


class Scorer:
    """Scores `answer`, or a correct response if that is None, in a worker process as the job would."""

    def __init__(self, config: Config, tokenizer: Any, answer: str | None) -> None:
        self._config, self._answer, self._text = config, answer, RewardText(config, tokenizer)
        self._pool = RewardPool(config.reward, None, 1, config.scoring.timeout_seconds)
        atexit.register(self._pool.close, wait=True)
        self._pool.wait_until_ready()

    def show(self, prompt: Prompt) -> None:
        """Print the response to `prompt`, and its reward."""
        config, answer = self._config, self._answer
        if answer is None:
            opening = self._text.opening(prompt.tokens, prompt.row.messages)
            answer = REASONING.get(opening, "") + _correct_response(prompt.row)
        reply = self._text.as_decoded(answer)
        print(f"--- answer: {reply!r}{' (special tokens removed)' * (reply != answer)}", flush=True)
        result = RewardScorer(self._pool, config.reward_kwargs, self._text)(Call(prompt, config.seed, reply)).result()
        if result.error.startswith(TIMED_OUT):
            raise UserError(
                f"reward={config.reward}: took over {config.scoring.timeout_seconds:g} s; make it faster, or raise "
                "scoring.timeout_seconds"
            )
        if not (score := result.score):
            raise UserError(f"reward={config.reward}: failed with {result.error}; fix it")
        shown = [str(score.reward), *(f"{name}={value!r}" for name, value in score.details.items())]
        print(f"--- reward: {', '.join(shown)}", flush=True)


def _correct_response(row: data.Row) -> str:
    """Return a response that gives the ground truth in each of the formats that common rewards look for."""
    truth = row.ground_truth[0] if isinstance(row.ground_truth, list) and row.ground_truth else row.ground_truth
    return f"\\boxed{{{truth}}}\n#### {truth}\nAnswer: {truth}" if row.answered else "I do not know."
