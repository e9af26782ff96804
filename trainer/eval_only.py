"""A run that evaluates a model or a checkpoint once, and has no trainer."""

from dataclasses import dataclass

from trainer.core.errors import CollectiveError
from trainer.evaluation import Evaluator
from trainer.records import metrics
from trainer.rollout.engine import InferenceEngine
from trainer.rollout.runner import RolloutRunner
from trainer.runtime.monitor import Monitor
from trainer.tracking import Tracker


@dataclass
class EvalOnly:
    """Evaluates the weights that `engine` has loaded, which are those of `step`."""

    step: int
    engine: InferenceEngine
    runner: RolloutRunner
    evaluator: Evaluator
    tracker: Tracker
    monitor: Monitor

    def run(self) -> None:
        self.runner.use_weights(self.step)
        values, records = self.evaluator.generate(self.runner, self.engine, self.step)
        self.tracker.log_samples("eval", self.step, records)
        self.tracker.log(self.step, values | metrics.of_time(self.monitor.seconds, self.monitor.attempt.ranks))
        for name, value in sorted(values.items()):
            self.monitor.attempt.say(f"{name} {value:.4g}")

    def prepare_last_save(self) -> None:
        """An evaluation has nothing to save."""

    def close(self, error: CollectiveError | None) -> None:
        self.runner.close(completed=error is None)
        self.tracker.close()
