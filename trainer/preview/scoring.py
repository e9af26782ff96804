"""Shows how the reward scores a response to a row."""

import os
import sys
import threading
from typing import Any

from trainer import data, rewards
from trainer.config import Config
from trainer.core.errors import UserError
from trainer.prompts.stream import Prompt


class Scorer:
    """Scores `answer`, or a correct response if that is None."""

    def __init__(self, config: Config, tokenizer: Any, answer: str | None) -> None:
        self._config, self._answer, self._reward = config, answer, rewards.load(config.reward)

    def show(self, prompt: Prompt) -> None:
        """Print the response to `prompt`, and its reward."""
        text = _correct_response(prompt.row) if self._answer is None else self._answer
        print(f"--- answer: {text!r}", flush=True)
        print(f"--- reward: {_score(self._reward, self._config, prompt.row, text)}")


def _correct_response(row: data.Row) -> str:
    """Return a response that gives the ground truth in each of the formats that common rewards look for."""
    truth = row.ground_truth[0] if isinstance(row.ground_truth, list) and row.ground_truth else row.ground_truth
    return f"\\boxed{{{truth}}}\n#### {truth}\nAnswer: {truth}" if row.answered else "I do not know."


def _score(reward: rewards.Reward, config: Config, row: data.Row, text: str) -> str:
    seconds = config.scoring.timeout_seconds
    late = f"reward={config.reward}: took over {seconds:g} s; make it faster, or raise scoring.timeout_seconds"
    timer = threading.Timer(seconds, _fail, [late])
    timer.start()
    try:
        given = {"data_source": row.data_source, "ground_truth": row.ground_truth, "extra_info": row.extra_info}
        score = rewards.call(reward, given | {"solution_str": text} | config.reward_kwargs)
    except (Exception, SystemExit) as error:
        raise UserError(f"reward={config.reward}: failed with {type(error).__name__}: {error}; fix it") from None
    finally:
        timer.cancel()
    return ", ".join([str(score.reward), *(f"{name}={value!r}" for name, value in score.details.items())])


def _fail(message: str) -> None:
    sys.stdout.flush()
    print(message, file=sys.stderr, flush=True)
    os._exit(2)
