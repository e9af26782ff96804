"""Episodes for the scripted trainer. The environments run in this process, and an observation is one token a digit."""

import functools
import threading
from concurrent.futures import Future
from dataclasses import replace

from tests.support.scripted import ScriptedRun, decode, score
from trainer.environments.protocol import Description, EnvironmentFaultError, StepResult, ToolCall
from trainer.rewards import Score, faults
from trainer.rollout.multi_turn.player import MultiTurn
from trainer.rollout.multi_turn.rules import Rules
from trainer.rollout.multi_turn.saved import SavedEpisodes
from trainer.rollout.runner import RolloutRunner

LONGEST = 40
GAME = {"environment": "game.py:Game", "rollout.max_new_tokens": 2, "rollout.max_turns": 3}


def user(text):
    return {"role": "user", "content": text}


class Game:
    """Tells the policy a digit after each turn, and ends when a reply has a 3. Tests override its parts."""

    tools, takes_text, replay = (), True, True

    def __init__(self, run, row, seed):
        self.run, self.row, self.seed, self.replies = run, row, seed, []
        self.closed = False

    def wait(self):
        """Return the seconds until the next answer."""
        return 0

    def begin(self):
        return self.row.messages

    def answer(self, reply, calls):
        return StepResult([user(str(1 + len(self.replies)))], 0.25 * reply.count("3"), "3" in reply)

    def final_score(self):
        return Score(-0.01 * len(self.replies), {"steps": len(self.replies)})

    def reset(self):
        return self._later(self.begin)

    def step(self, reply, calls):
        self.replies.append(reply)
        self.run.on_step(self)
        return self._later(functools.partial(self.answer, reply, calls))

    def finish(self):
        return self._later(self.final_score)

    def close(self):
        self.closed = True

    def _later(self, function):
        future = Future()

        def finish():
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(EnvironmentFaultError(faults.Fault(repr(error), faults.cause_of(error))))

        threading.Timer(seconds, finish).start() if (seconds := self.wait()) else finish()
        return future


class Seams:
    def shortened(self, observation):
        return observation

    def between(self, last_token, calls, observation, tools):
        return [int(digit) for message in observation for digit in message["content"]]


def parse_calls(context, reply, tools):
    """A reply that begins with a 2 is a call."""
    return [ToolCall("two", {})] if reply[0] == 2 else []


def encode_prompt(prompt, messages):
    return replace(prompt, tokens=prompt.tokens + [int(digit) for digit in messages[-1]["content"]])


class GameRun(ScriptedRun):
    """A run whose episodes are instances of `game`. `instances` has those of the latest attempt."""

    def __init__(self, folder, changes=None, game=Game, **options):
        super().__init__(folder, GAME | (changes or {}), **options)
        self.game, self.instances, self.on_step, self.fingerprint = game, [], lambda game: None, "same"
        self.description = Description(list(game.tools), game.takes_text, game.replay)

    def open(self, row, seed):
        self.instances.append(self.game(self, row, seed))
        return self.instances[-1]

    def runner(self, prompts, world, monitor):
        config, self.instances, self.monitor = self.config, [], monitor
        rules = Rules(config, self, Seams(), parse_calls if self.game.tools else None, encode_prompt, decode, LONGEST)
        scorer = functools.partial(score, self.reward) if config.calls_reward else None
        saved = SavedEpisodes(self.dir / "episodes", self.fingerprint, 1, world, monitor)
        return RolloutRunner(config, MultiTurn({"": rules}, world, monitor), scorer, world, monitor, saved)

    def stop_at_step(self, number):
        """Request a stop when the environments have been given `number` more replies."""
        left = iter(range(number - 1, -(10**9), -1))
        self.on_step = lambda game: next(left) == 0 and setattr(self.monitor, "stop_requested", True)
