"""Where generating and training happen: on the same ranks in turn, or apart and at the same time.

Apart, every rank still runs the whole loop, and skips the other side's work. Between pieces of work both sides have the
same `State`; samples and checkpoints are the trainers'.
"""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch import Tensor

from trainer.batch.samples import Sample
from trainer.batch.state import Underway
from trainer.placement.apart import Apart
from trainer.rollout import collector
from trainer.runtime.monitor import Stop

if TYPE_CHECKING:
    from trainer.session import Session

Work = Callable[[], Any]
CHECKED = 8  # one sample in so many is also read under the weights that generated it


class InTurn:
    def __init__(self, run: "Session") -> None:
        self.world = run.world  # those that must now agree on a pause
        self.seconds: dict[str, float] = {}  # the generators' phases, which are not part of the step's sum

    def collect(self, fill: Work) -> None:
        fill()

    def train(self, update: Work, fill_next: Work) -> None:
        update()

    def evaluate(self, evaluate: Work) -> dict[str, float]:
        return evaluate()

    def next_batch(self) -> tuple[Underway, list[Sample]]:
        return Underway(), []


class OneStepOff(InTurn):
    """While batch n trains, batch n + 1 is generated with the weights from before it."""

    def __init__(self, run: "Session", apart: Apart) -> None:
        super().__init__(run)
        self._run, self._apart, self.world = run, apart, run.everyone
        self._trainers = run.everyone.size - run.config.generators
        self._next: tuple[Underway, list[Sample]] = (Underway(), [])
        self._earlier: list[Tensor] = []

    def collect(self, fill: Work) -> None:
        """The first batch, for which the trainers wait."""
        run = self._run
        self._apart.hand_over(run.state.optimizer_updates)
        run.state.underway, run.samples = self._generated(fill, run.state.step, copy.deepcopy(run.state.underway), None)

    def train(self, update: Work, fill_next: Work) -> None:
        run, state = self._run, self._run.state
        last = state.step + 1 == run.config.train.steps
        if not last:
            self._apart.hand_over(state.optimizer_updates)
        if run.trains:
            with run.monitor.phase("save"):
                # The first update ends the weights that the next batch needs, so a stop goes back to here.
                run.saver.hold(state, run.samples)
                self._earlier = run.policy.weights.copy_out(self._earlier)
        underway, samples = self._generated(None if last else fill_next, state.step + 1, Underway(), update)
        state.underway, state.optimizer_updates = run.everyone.broadcast((state.underway, state.optimizer_updates))
        if underway.full and run.trains:
            with run.monitor.phase("check"), run.policy.weights.replaced(self._earlier):
                sums = run.learner.run([sample for sample in samples if sample.id % CHECKED == 0], state.step)
            underway.add({"checked_error": sums["prob_error"], "checked_tokens": sums["response_tokens"]})
        underway.ahead = underway.full
        self._next = run.everyone.broadcast(underway), samples

    def evaluate(self, evaluate: Work) -> dict[str, float]:
        self._apart.hand_over(self._run.state.optimizer_updates)
        return self._run.everyone.broadcast(self._meet(None, evaluate, "evaluate"), self._trainers)

    def next_batch(self) -> tuple[Underway, list[Sample]]:
        self.seconds = {}
        if self._run.trains:
            self._run.saver.release()
        return self._next

    def _generated(self, fill: Work | None, step: int, underway: Underway, update: Work | None) -> Any:
        """The batch that follows `step`, with its samples on the trainers that will keep them."""
        run, state, everyone = self._run, self._run.state, self._run.everyone
        theirs = replace(state, step=step, underway=underway)
        if not run.trains:
            run.state, run.samples = theirs, []
        try:
            self._meet(update, fill, "wait")
        finally:
            run.state = state
        with run.monitor.phase("handback"):
            seconds = {name: value for name, value in run.monitor.seconds.items() if name in ("generate", "score")}
            used = 0 if run.trains else int(run.world.max([run.device.used_bytes()])[0])
            found = everyone.broadcast((underway, theirs.position, seconds, used), self._trainers)
            underway, state.position, self.seconds, self._apart.used_bytes["generate"] = found
            shares = replace(collector.batch_shares(run.world, run.config.algorithm, underway), ranks=self._trainers)
            parcels: list[list[Sample]] = [[] for _ in everyone.members]
            for sample in [] if run.trains else run.samples:
                parcels[shares.owner_rank(sample.id)].append(sample)
            return underway, sorted(everyone.exchange(parcels), key=lambda sample: sample.id)

    def _meet(self, trainers: Work | None, generators: Work | None, waiting: str) -> Any:
        """Each side does its work. If either is stopped, so are both."""
        run, result, stopped = self._run, None, False
        work, self.world = trainers if run.trains else generators, run.world
        try:
            result = work and work()
        except Stop:
            stopped = True
        self.world = run.everyone
        with run.monitor.waiting(waiting):
            if run.everyone.any(stopped)[0]:
                raise Stop
        return result
