"""Shows how the reward scores a response to a row."""

from collections.abc import Sequence
from typing import Any

from trainer import data
from trainer.config import GYM_REWARD, Config
from trainer.core.errors import UserError
from trainer.prompts.stream import Prompt
from trainer.rewards import Score
from trainer.rewards.calls import TIMED_OUT
from trainer.rewards.pool import RewardPool
from trainer.rewards.text import REASONING, RewardText
from trainer.rollout.scoring import Call, RewardScorer, Verdict

NO_ANSWER = "I do not know."


class Scorer:
    """Scores responses to one source's rows in a worker process, as the job would."""

    def __init__(self, view: Config, pool: RewardPool, tokenizer: Any) -> None:
        self._config, self._text, self._pool = view, RewardText(view, tokenizer), pool

    def show(self, prompt: Prompt, answers: Sequence[str]) -> None:
        """Print each of the `answers` to `prompt` with its reward, or a correct response if there are none.

        A reward for groups gets them all at once, with a second one if there is nothing to compare the first with.
        """
        opening, grouped = self._text.opening(prompt.tokens, prompt.row.messages), self._pool.signature.takes_group
        answers = answers or [REASONING.get(opening, "") + correct_response(prompt.row)]
        answers = [*answers, NO_ANSWER] if grouped and len(answers) == 1 else answers
        calls = [Call(prompt, self._config.seed, self._text.as_decoded(answer)) for answer in answers]
        scores = self._verdict(Call.of_group(calls)).members if grouped else ()
        for number, (answer, call) in enumerate(zip(answers, calls, strict=True)):
            print(f"--- answer: {call.reply!r}{' (special tokens removed)' * (call.reply != answer)}", flush=True)
            if grouped:
                print(f"--- reward within this group of {len(calls)}: {described(scores[number])}", flush=True)
            else:
                self.show_call(call)

    def show_call(self, call: Call) -> Score:
        """Call the reward, and print and return its score. A reward for groups gets the response twice."""
        score = self._verdict(Call.of_group([call] * 2) if self._pool.signature.takes_group else call).split(1)[0].score
        assert score
        print(f"--- reward: {described(score)}", flush=True)
        return score

    def _verdict(self, call: Call) -> Verdict:
        config = self._config
        result = RewardScorer(self._pool, config.reward_kwargs, self._text)(call).result()
        if result.error.startswith(TIMED_OUT):
            raise UserError(
                f"reward={config.reward}: took over {config.scoring.timeout_seconds:g} s; make it faster, or raise "
                "scoring.timeout_seconds"
            )
        if not result.score:
            raise UserError(f"reward={config.reward}: failed with {result.error}; fix it")
        return result


def described(score: Score) -> str:
    return ", ".join([str(score.reward), *(f"{name}={value!r}" for name, value in score.details.items())])


def correct_response(row: data.Row) -> str:
    """Return a response that gives the ground truth in each of the formats that common rewards look for."""
    if GYM_REWARD in row.extra_info and row.answered:
        return f"<answer>{row.ground_truth}</answer>"
    truth = row.ground_truth[0] if isinstance(row.ground_truth, list) and row.ground_truth else row.ground_truth
    return f"\\boxed{{{truth}}}\n#### {truth}\nAnswer: {truth}" if row.answered else NO_ANSWER
