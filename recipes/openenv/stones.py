"""A game written for OpenEnv. Two players take stones from a pile in turn, and whoever takes the last one wins."""

import random

from openenv.core.env_server import Action, Environment, Observation, State


class Move(Action):
    text: str


class Table(Observation):
    text: str


class Stones(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed: int | None = None, episode_id: str | None = None, pile: int = 10, most: int = 3) -> Table:
        self._random, self._pile, self._most = random.Random(seed), pile, most
        self._state = State(episode_id=episode_id)
        return Table(
            text=f"The pile has {pile} stones. We take from 1 to {most} in turn, and whoever takes the last one wins. "
            "You begin. Answer with only the number that you take."
        )

    def step(self, action: Move, timeout_s: float | None = None) -> Table:
        self._state.step_count += 1
        if action.text not in map(str, self._moves()):
            return Table(text=f"Answer with only a number from 1 to {self._moves()[-1]}.", reward=-0.1)
        self._pile -= int(action.text)
        if not self._pile:
            return Table(text="You win.", reward=1.0, done=True)
        taken = self._pile % (self._most + 1) or self._random.choice(self._moves())  # the best move, if there is one
        self._pile -= taken
        return Table(text=f"I take {taken}, which leaves {self._pile}.", reward=0.0, done=not self._pile)

    @property
    def state(self) -> State:
        return self._state

    def _moves(self) -> range:
        return range(1, min(self._most, self._pile) + 1)
