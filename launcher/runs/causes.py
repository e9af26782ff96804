"""Puts each cause of a flat reward into words, with its figures and the settings to change.

Each function takes the steps in question and the run's name as a shell word. `diagnosis.py` decides which apply.
"""

from typing import NamedTuple

from launcher.runs.window import TOP_ACCURACY, Window
from trainer.records import derived

LOW_ENTROPY = 0.02  # in nats: the likeliest token then has a probability of over 99.7%
NAMED_SOURCES = 3
NO_SIGNAL = {"all_wrong", "all_right", "equal_rewards"}


class Explanation(NamedTuple):
    cause: str
    fact: str  # a clause, without a capital or a full stop
    remedy: str


def cut_off(window: Window, run: str) -> Explanation:
    config, rollout = window.config, window.config.rollout
    tokens = f"Raise rollout.max_new_tokens (now {rollout.max_new_tokens}), or ask for shorter answers in the prompt."
    fact, remedy = f"{window.cut_off():.0%} of the responses were cut off at the length limit", tokens
    if config.multi_turn:
        limit = rollout.max_episode_tokens
        room = f"Raise rollout.max_episode_tokens (now {limit})" if limit else "Use a model with a longer context"
        limits = {
            "train/ended/length": ("episodes were cut off at the length limit of a turn", tokens),
            "train/cut_off_turn_share": ("turns were cut off at the length limit", tokens),
            "train/ended/max_episode_tokens": (
                "episodes were cut off when they ran out of tokens",
                f"{room}, or lower rollout.max_observation_tokens (now {rollout.max_observation_tokens}).",
            ),
            "train/ended/max_turns": (
                "episodes were cut off at the last turn",
                f"Raise rollout.max_turns (now {rollout.max_turns}). `samples {run} --end max_turns` shows whether "
                "the policy only repeats itself.",
            ),
        }
        most, episodes = max(limits, key=window.mean), window.episode_share()
        if window.mean(most) and (episodes == 1 or episodes * window.mean(most) >= window.cut_off() / 2):
            fact, remedy = f"{window.mean(most):.0%} of the {limits[most][0]}", limits[most][1]
    if derived.sources_set(config, "max_new_tokens", "max_turns", "max_episode_tokens"):
        remedy += " For a source that has its own limit, raise that one."
    if config.algorithm.mask_truncated:
        remedy += " With algorithm.mask_truncated=true, what is cut off is not trained on."
    return Explanation("truncated", fact, remedy)


def no_signal(window: Window, run: str) -> Explanation:
    """Explain groups of equal rewards. They are called right or wrong only if the reward can tell."""
    algorithm, share = window.config.algorithm, window.without_signal()
    right, wrong = window.all_alike("right"), window.all_alike("wrong")
    more = f"raise algorithm.samples_per_prompt (now {algorithm.samples_per_prompt})"
    if algorithm.dynamic_sampling:
        effect = f"so dynamic sampling found no signal in {share:.0%} of the groups"
        more += f" or algorithm.max_rounds (now {algorithm.max_rounds})"
    else:
        effect = f"so {share:.0%} of the responses gave no signal (zero advantage)"
        if share < 0.98:  # above that, it would hardly find a group to keep
            more += ", or set algorithm.dynamic_sampling=true"
    easier = f"use easier data in data.train, or {more}"
    check = f"Check with `samples {run}` that the reward"
    if window.cut_off() >= 0.5 and (window.accuracy is None or window.score <= 0.2):
        check = f"This may be only because {window.cut_off():.0%} were cut off. {check}"
    if wrong >= 0.75 * share > 0:
        remedy = f"{check} accepts right answers. If it does, {easier}."
        return Explanation("all_wrong", f"{wrong:.0%} of the groups were all wrong, {effect}", remedy)
    if right >= 0.75 * share > 0:
        remedy = "The model already solves these prompts, so use harder data in data.train."
        return Explanation("all_right", f"{right:.0%} of the groups were all right, {effect}", remedy)
    if right and wrong:
        fact = f"{right:.0%} of the groups were all right and {wrong:.0%} all wrong, {effect}"
        return Explanation("equal_rewards", fact, f"Use data of medium difficulty in data.train, or {more}.")
    remedy = (
        f"{check} tells good responses from poor ones. If all are good, use harder data. If all are poor, {easier}."
    )
    return Explanation("equal_rewards", f"the rewards within a group were all equal, {effect}", remedy)


def low_entropy(window: Window, run: str) -> Explanation | None:
    """Explain groups without signal by a policy that always says the same, unless what it says is right."""
    entropy, config = window.mean("train/entropy"), window.config
    if not window.values("train/entropy") or entropy > LOW_ENTROPY or window.score >= TOP_ACCURACY:
        return None
    remedy = (
        f"Raise rollout.temperature (now {config.rollout.temperature:g}). If the entropy fell during the run, fork an "
        f"earlier step with a lower train.lr (now {config.train.lr:g})."
    )
    return Explanation("low_entropy", f"the entropy was {entropy:.3f}, so the responses hardly differed", remedy)


def reward_faults(window: Window, run: str) -> Explanation:
    config, sources = window.config, window.faulty_sources()
    task = "agent" if config.has_agent else "environment"
    what = f"the reward or the {task}" if config.multi_turn else "the reward"
    named = ", ".join(sources[:NAMED_SOURCES]) + " and others" * (len(sources) > NAMED_SOURCES)
    where = f" (reward faults in {named})" if sources else " (reward faults)"
    remedy = (
        f"`samples {run} --failed` shows the errors. Fix {what}, or if it is slow, raise scoring.timeout_seconds (now "
        f"{config.scoring.timeout_seconds:g})."
    )
    return Explanation("reward_faults", f"{what} failed on {window.faults():.0%} of the responses{where}", remedy)


def zero_lr(window: Window, run: str) -> Explanation:
    remedy = f"Raise train.lr (now {window.config.train.lr:g})."
    return Explanation("zero_lr", "the learning rate was 0, so the weights did not change", remedy)


def skipped_updates(window: Window, run: str) -> Explanation:
    train = window.config.train
    fact = f"{window.skipped_updates():.0%} of the updates were skipped, because their gradient was not finite"
    remedy = f"Lower train.lr (now {train.lr:g}), or raise train.warmup_steps (now {train.warmup_steps})."
    return Explanation("skipped_updates", fact, remedy)


def masked(window: Window, run: str) -> Explanation:
    settings = window.config.algorithm.model_dump(exclude={"mask_truncated"})
    masks = [f"algorithm.{key} (now {value})" for key, value in settings.items() if "mask" in key and value]
    fact = f"{window.mean('train/masked_share'):.0%} of the tokens were masked, because vLLM and the trainer disagreed"
    remedy = f"Widen {' or '.join(masks) or 'the mask'}, and check rollout.vllm.* and train.megatron.*."
    return Explanation("masked", fact, remedy)


def clipped(window: Window, run: str) -> Explanation | None:
    """Explain clipping that removes the gradient. CISPO clips only a token's weight, and keeps its gradient."""
    config = window.config
    if config.algorithm.loss == "cispo":
        return None
    remedy = (
        f"Lower train.lr (now {config.train.lr:g}) or algorithm.updates_per_step (now "
        f"{config.algorithm.updates_per_step}), or widen the clip."
    )
    fact = f"clipping removed the gradient of {window.mean('train/clipped_share'):.0%} of the tokens"
    return Explanation("clipped", fact, remedy)
