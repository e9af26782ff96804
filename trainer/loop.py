"""The whole algorithm.

A step is generate, score, update, evaluate. Each stage is skipped if a checkpoint already holds its result, and after
each the ranks agree whether to save or stop.
"""

from trainer import metrics
from trainer.algorithms.advantages import group_advantages
from trainer.algorithms.schedule import learning_rate
from trainer.errors import MismatchError
from trainer.export.writer import Exporter
from trainer.rollout.answers import Answers
from trainer.samples import split
from trainer.session import Session
from trainer.state import Underway

MISMATCHED_STEPS = 3


class Stop(Exception):
    """Raised on all ranks at the same point, where the state can be saved."""


def train(run: Session) -> bool:
    """True if the run is complete; False if it has saved and needs another attempt."""
    try:
        if run.held_out and not run.resumed:
            run.journal.step(0, evaluate(run, 0))
            run.monitor.seconds.clear()
        while run.state.step < run.config.train.steps:
            pause(run)
            step(run, run.state.step + 1)
    except Stop:
        run.monitor.attempt.say(f"asked to stop in {run.monitor.current}")
        save(run, wait=True)
        return False
    save(run, wait=True)
    export(run)
    return True


def step(run: Session, number: int) -> None:
    config, state = run.config, run.state
    answers = generate(run, number)
    underway = state.underway
    assert underway is not None

    if underway.rewards is None:
        with run.monitor.phase("score"):
            underway.rewards = answers.score()
        if underway.rewards is None:
            raise Stop
        run.journal.samples("train", number, answers.readable(underway.rewards, config.log.samples))
        pause(run)

    advantages = group_advantages(underway.rewards, config.algorithm.samples_per_prompt)
    lr = learning_rate(config.train, number)
    update(run, underway, advantages, lr)
    figures = metrics.of_training(config, underway, advantages, lr)

    if run.held_out and (number % config.eval.every_steps == 0 or number == config.train.steps):
        pause(run)
        figures |= evaluate(run, number)

    run.journal.step(number, figures | metrics.of_time(run.monitor.seconds, run.world.size))
    log_phases(run)
    run.monitor.seconds.clear()
    state.step, state.underway, run.samples = number, None, []
    check_agreement(run, figures["train/prob_error"])
    if config.checkpoint.every_steps and number % config.checkpoint.every_steps == 0:
        save(run)


def generate(run: Session, number: int) -> Answers:
    algorithm, state = run.config.algorithm, run.state
    if state.underway:
        prompts = [run.prompts[index] for index in state.underway.prompts]
        return Answers(run.tools, ("train", number), prompts, algorithm.samples_per_prompt, run.samples)

    prompts, position = run.prompts.draw(state.position, algorithm.prompts_per_step)
    answers = Answers(run.tools, ("train", number), prompts, algorithm.samples_per_prompt)
    with run.colocation.generating() as engine, run.monitor.phase("generate"):
        finished = answers.generate(engine, run.sample_ids, run.config.rollout.temperature)
    if not finished:
        raise Stop
    state.underway = Underway([prompt.index for prompt in prompts], position - state.position - len(prompts))
    state.position, run.samples = position, answers.samples
    return answers


def update(run: Session, underway: Underway, advantages: list[float], lr: float) -> None:
    state = run.state
    parts = [[sample for sample in run.samples if sample.id in share] for share in run.shares]
    for index in range(underway.updates, len(parts)):
        if index:
            pause(run)
        with run.monitor.phase("train"):
            if index == 0:  # the first update's own forward pass is under the weights that generated
                for later in parts[1:]:
                    run.learner.remember_logprobs(later, state.step)
            sums = run.learner.update(parts[index], advantages, state.step, lr)
            run.colocation.measure("train")
        underway.sums = {name: underway.sums.get(name, 0.0) + value for name, value in sums.items()}
        underway.updates += 1
        state.optimizer_updates += not sums["skipped_updates"]


def evaluate(run: Session, number: int) -> dict[str, float]:
    assert run.held_out is not None
    config, prompts = run.config, run.held_out.everything()
    count, temperature = config.eval.samples_per_prompt, config.eval.temperature
    if temperature is None:
        temperature = config.rollout.temperature if count > 1 else 0.0
    answers = Answers(run.tools, ("eval", number), prompts, count)
    ids = split(range(len(prompts) * count), run.world.size)[run.world.rank]
    with run.colocation.generating() as engine, run.monitor.phase("evaluate"):
        rewards = answers.score() if answers.generate(engine, ids, temperature) else None
    if rewards is None:
        raise Stop
    run.journal.samples("eval", number, answers.readable(rewards, config.log.samples))
    tokens, truncated = run.world.sum(
        [sum(len(sample.response) for sample in answers.samples), sum(sample.truncated for sample in answers.samples)]
    )
    return metrics.of_evaluation(rewards, tokens, truncated, len(run.held_out.dataset) - len(prompts))


def log_phases(run: Session) -> None:
    """Rank 0's seconds, and the memory of whichever rank used most."""
    used, seconds = run.colocation.used_bytes, run.monitor.seconds
    peaks = zip(used, run.world.max(list(used.values())), strict=True)
    figures = [f"{phase} {seconds.get(phase, 0):.1f} s {peak / 2**30:.2f} GiB" for phase, peak in peaks]
    run.monitor.attempt.log(f"phases: {', '.join(figures)}")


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
    stop, overdue = run.world.any(run.monitor.should_stop(), run.saver.overdue())
    if stop:
        raise Stop
    if overdue:
        save(run)


def save(run: Session, wait: bool = False) -> None:
    run.state.seconds = dict(run.monitor.seconds) if run.state.underway else {}
    with run.monitor.phase("save"):
        run.saver.save(run.state, run.samples)
        if wait:
            run.saver.wait()


def export(run: Session) -> None:
    with run.monitor.phase("export", nothing_to_save=True):
        exporter = Exporter(run.config, run.base, run.policy, run.device, run.world, run.monitor.beat)
        if run.policy.adapters:
            exporter.adapter(run.config.run_dir / "adapter")
        exporter.model(run.config.run_dir / "hf")
    run.monitor.attempt.say(f"the trained model is in {run.config.run_dir / 'hf'}")
