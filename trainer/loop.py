"""The whole algorithm.

A step is collect, update, evaluate. Whatever a checkpoint already holds is skipped, and after each piece of work the
ranks agree whether to save or stop.
"""

from trainer.algorithms.schedule import learning_rate
from trainer.core.errors import MismatchError, NoSignalError
from trainer.evaluation import evaluate
from trainer.export.gathered import Exporter
from trainer.records import metrics
from trainer.rollout import collector
from trainer.runtime import profiling
from trainer.runtime.monitor import Stop
from trainer.session import Session

MISMATCHED_STEPS = 3


def train(run: Session) -> bool:
    """True if the run is complete; False if it has saved and needs another attempt."""
    try:
        if run.held_out and not run.resumed:
            run.journal.step(0, run.sides.evaluate(lambda: evaluate(run, 0)))
            run.monitor.seconds.clear()
        while run.state.step < run.config.train.steps:
            pause(run)
            with profiling.of_step(run, run.state.step + 1):
                step(run, run.state.step + 1)
            if run.state.step < run.config.train.steps:
                run.compiled.keep()
    except Stop:
        run.monitor.attempt.say(f"asked to stop in {run.monitor.current}")
        save(run, wait=True)
        return False
    save(run, wait=True)
    if run.trains:
        export(run)
    run.compiled.discard()
    return True


def step(run: Session, number: int) -> None:
    config, state, sides = run.config, run.state, run.sides
    if not state.underway.full:
        sides.collect(lambda: fill(run, number))
    if not state.underway.full:
        give_up(run)

    lr = learning_rate(config.train, number)
    sides.train(lambda: update(run, lr), lambda: fill(run, number + 1))

    evaluation = {}
    if run.held_out and (number % config.eval.every_steps == 0 or number == config.train.steps):
        pause(run)
        evaluation = sides.evaluate(lambda: evaluate(run, number))

    figures = metrics.of_training(config, state.underway, lr)
    if run.trains:
        report(run, number, figures | evaluation)
    run.monitor.seconds.clear()
    state.step, state.evaluation = number, evaluation
    state.underway, run.samples = sides.next_batch()
    check_agreement(run, figures.get("train/prob_error", 1.0))
    due = config.checkpoint.every_steps and number % config.checkpoint.every_steps == 0
    if due or (evaluation and config.checkpoint.keep_best):
        save(run)


def fill(run: Session, number: int) -> None:
    """Collect a step's batch, unless dynamic sampling runs out of rounds."""
    underway = run.state.underway
    while not underway.full:
        if run.config.generates:
            collect(run, number)
        else:
            collector.read(run)
        if not underway.full and collector.exhausted(run.config.algorithm, underway):
            underway.fruitless_rounds = underway.rounds
            return
        pause(run)


def collect(run: Session, number: int) -> None:
    """One round of generation."""
    algorithm, underway = run.config.algorithm, run.state.underway
    answers, scores = collector.generate(run), {}
    if algorithm.rewarded:
        if not algorithm.dynamic_sampling:  # no round follows, and the rewards have that much longer
            run.colocation.to_trainer()
        with run.monitor.phase("score"):
            scores = answers.score()
    if not underway.rounds:
        run.journal.samples("train", number, answers.readable(scores, run.config.log.samples))
    collector.keep(run, answers, scores)


def update(run: Session, lr: float) -> None:
    config, state, underway = run.config, run.state, run.state.underway
    shares = collector.batch_shares(run.world, config.algorithm, underway).by_update(run.world.rank)
    parts = [[sample for sample in run.samples if sample.id in share] for share in shares]
    if config.teacher.path and parts[underway.updates :]:
        teacher = run.colocation.to_teacher()
        with run.monitor.phase("teach"):
            for samples in parts[underway.updates :]:  # apart, so that a resume finds the same numbers
                run.learner.consult(teacher, samples, state.step)
    run.colocation.to_trainer()
    for index in range(underway.updates, len(parts)):
        if index:
            pause(run)
        with run.monitor.phase("train"):
            if index == 0 and config.generates:  # the first update's own pass is under the weights that generated
                for later in parts[1:]:
                    run.learner.remember_logprobs(later, state.step)
            sums = run.learner.update(parts[index], state.step, lr)
            run.colocation.measure("train")
        underway.add(sums)
        underway.updates += 1
        state.optimizer_updates += not sums["skipped_updates"]


def report(run: Session, number: int, figures: dict[str, float]) -> None:
    """The step's row, and a line of rank 0's seconds with the memory of whichever rank used most."""
    times = metrics.of_time(run.monitor.seconds, run.everyone.size)
    run.state.gpu_seconds += times["time/gpu_seconds"]
    times |= metrics.of_speed(run.state.underway, times, run.everyone.size, run.world.size, run.device.flops_per_second)
    times |= {f"time/{name}": value for name, value in run.sides.seconds.items()}
    used, seconds = run.colocation.used_bytes, run.monitor.seconds | run.sides.seconds
    peaks = {phase: peak / 2**30 for phase, peak in zip(used, run.world.max(list(used.values())), strict=True)}
    if peaks:  # an attempt that resumed after the step's last update may have measured nothing
        times["time/peak_gib"] = max(peaks.values())
    run.journal.step(number, figures | times | {"time/total_gpu_seconds": run.state.gpu_seconds})
    shown = [f"{phase} {seconds.get(phase, 0):.1f} s {peak:.2f} GiB" for phase, peak in peaks.items()]
    run.monitor.attempt.log(f"phases: {', '.join(shown)}")


def give_up(run: Session) -> None:
    """A resume goes on with the prompts that follow, and has `algorithm.max_rounds` again."""
    underway, sums = run.state.underway, run.state.underway.sums
    save(run)
    run.close()
    raise NoSignalError(
        f"algorithm.dynamic_sampling: in {underway.rounds} rounds no prompt's answers differed in reward; of "
        f"{sums['discarded_prompts']:.0f} prompts, {sums['all_right_prompts']:.0f} were all right and "
        f"{sums['all_wrong_prompts']:.0f} all wrong. The run is saved; check the reward, or fork it with other data"
    )


def check_agreement(run: Session, prob_error: float) -> None:
    """Training on samples from another model than the trained one wastes the allocation without any other sign."""
    limit = run.config.train.max_prob_error
    run.state.mismatched_steps = 0 if prob_error <= limit else run.state.mismatched_steps + 1
    if run.state.mismatched_steps >= MISMATCHED_STEPS:
        run.close()
        raise MismatchError(
            f"train/prob_error is {prob_error:.4g}, and has been above train.max_prob_error={limit} for "
            f"{MISMATCHED_STEPS} steps: vLLM and the trainer disagree. Check rollout.vllm.* and train.megatron.*"
        )


def pause(run: Session) -> None:
    stop, overdue = run.sides.world.any(run.monitor.should_stop(), run.trains and run.saver.overdue())
    if stop:
        raise Stop
    if overdue:
        save(run)


def save(run: Session, wait: bool = False) -> None:
    if not run.trains:
        return
    run.colocation.to_trainer()
    run.state.seconds = dict(run.monitor.seconds) if run.state.stage else {}
    with run.monitor.phase("save"):
        run.saver.save(run.state, run.samples)
        if wait:
            run.saver.wait()


def export(run: Session) -> None:
    with run.monitor.phase("export", nothing_to_save=True):
        exporter = Exporter(run.config, run.base, run.policy, run.device, run.world, run.monitor.heartbeat)
        if run.policy.adapters:
            exporter.adapter(run.config.run_dir / "adapter")
        exporter.model(run.config.run_dir / "hf")
    run.monitor.attempt.say(f"the trained model is in {run.config.run_dir / 'hf'}")
