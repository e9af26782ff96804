"""Refuses settings that would have no effect on the run."""

import json
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from trainer.config.algorithm import preset
from trainer.config.mixture import NO_REWARD, SETTINGS
from trainer.core.schema import flatten

if TYPE_CHECKING:
    from trainer.config import Config

BUILT_IN_ADVANTAGES = "algorithm.baseline algorithm.divide_by_std"
POLICY_GRADIENT = (
    f"{BUILT_IN_ADVANTAGES} algorithm.advantage* algorithm.overlong_* algorithm.dynamic_sampling algorithm.loss* "
    "algorithm.*clip* algorithm.*_coef algorithm.importance_cap algorithm.*_mask rollout.gpus rollout.partial "
    "train.routing_replay"
)
GENERATION = (
    "rollout.[!b]* algorithm.samples_per_prompt algorithm.mask_truncated data.max_prompt_tokens train.max_prob_error "
    "eval.samples_per_prompt eval.temperature eval.top_* eval.max_new_tokens log.samples environment* tools "
    "agent"
)
EPISODES = "rollout.max_turns rollout.max_[eo]* rollout.tool_parser rollout.concurrent_episodes rollout.lock_step"
WORKERS = "scoring.workers scoring.concurrency scoring.calls_per_minute"
MEGATRON = (
    "train.[cep]p train.*_stage_layers train.sequence_parallel train.dispatcher train.freeze_router "
    "train.optimizer_on_host train.routing_replay train.megatron.*"
)


def check(config: "Config") -> None:
    """Raise ValueError for the first setting that has no effect.

    A setting at its default value always passes, because a run's config.yaml lists every setting.
    """
    given = flatten(config.model_dump(include=set(type(config).model_fields), exclude_defaults=True))
    for key, value in preset({"name": config.algorithm.name, "loss": config.algorithm.loss}).items():
        if getattr(config.algorithm, key) == value:
            given.pop(f"algorithm.{key}")
        else:
            given[f"algorithm.{key}"] = getattr(config.algorithm, key)
    # Turning off something that is already off is not a mistake.
    for key in ("eval.every_steps", "train.sequence_parallel"):
        if not given.get(key):
            given.pop(key, None)
    for patterns, used, remedy in _conditions(config):
        for key in () if used else _matching(given, patterns):
            raise ValueError(f"{key}={given[key]}: {remedy}")
    if config.is_mixture:
        _check_sources(config, given)


def _check_sources(config: "Config", given: dict[str, Any]) -> None:
    """Refuse a setting of the run or of a source, unless it has an effect on some source that takes it."""
    views = [*config.sources("train"), *config.sources("eval")]
    if (limit := config.eval.max_new_tokens) and not any(view.eval.max_new_tokens for view in config.sources("eval")):
        raise ValueError(f"eval.max_new_tokens={limit}: has no effect, because every source replaces it; remove it")
    inheritable = " ".join(f"{setting} {setting}.*" for setting in SETTINGS.values())
    layers = {"": {key: given[key] for key in _matching(given, inheritable) if given[key] != NO_REWARD}}
    for split in config.splits:
        for entry in config.data.entries(split):
            own = entry.model_dump(include=set(SETTINGS), exclude_none=True)
            layers[f"data.{split}.{entry.name}"] = flatten({SETTINGS[name]: value for name, value in own.items()})
    for owner, values in layers.items():
        for key, value in values.items():
            setting = next(each for each in SETTINGS.values() if f"{key}.".startswith(f"{each}."))
            takers = [view for view in views if view.origin.owners.get(setting, "") == owner]
            if not takers:
                remedy = f"remove it, or set {setting}={_default(config, setting)}" if key == setting else "remove it"
                own_key = f"{views[0].origin.key}.{key.removeprefix('data.').removeprefix('rollout.')}"
                remedy += f"; to change a source, set a key such as {own_key}"
                raise ValueError(f"{key}={value}: has no effect, because every source replaces it; {remedy}")
            if all(remedies := [_remedy(view, key) for view in takers]):
                message = f"{key}={value}: {remedies[0]}"
                raise ValueError(takers[0].origin.explain(message) if owner else message)


def _default(config: "Config", setting: str) -> str:
    """Return a setting's default as it is written on the command line."""
    section, _, name = setting.rpartition(".")
    default = type(getattr(config, section) if section else config).model_fields[name].default
    return default if isinstance(default, str) else json.dumps(default)


def _remedy(view: "Config", key: str) -> str | None:
    unused = (remedy for patterns, used, remedy in _conditions(view) if not used and _matching({key: None}, patterns))
    return next(unused, None)


def _matching(given: dict[str, Any], patterns: str) -> list[str]:
    return [key for key in given if any(fnmatchcase(key, pattern) for pattern in patterns.split())]


def _unless(condition: str) -> str:
    return f"has no effect unless {condition}; remove it"


def _of_loss(config: "Config") -> Iterator[tuple[str, bool, str]]:
    algorithm, train = config.algorithm, config.train
    yield "algorithm.*clip*", algorithm.loss in ("ppo", "gspo"), _unless("algorithm.loss is ppo or gspo")
    for loss in ("cispo", "sapo", "dppo"):
        yield f"algorithm.{loss}_*", algorithm.loss == loss, _unless(f"algorithm.loss is {loss}")
    own_loss = _unless("algorithm.loss names a function of your own")
    yield "algorithm.loss_kwargs.* algorithm.keep_reference", algorithm.custom_loss, own_loss
    yield "algorithm.advantage_kwargs.*", bool(algorithm.advantage), _unless("algorithm.advantage is set")
    yield BUILT_IN_ADVANTAGES, not algorithm.advantage, "has no effect if algorithm.advantage is set; remove it"
    yield "algorithm.sequence_ratio", bool(algorithm.sequence_mask), _unless("algorithm.sequence_mask is set")
    yield "train.min_lr", train.schedule != "constant", _unless("train.schedule is linear or cosine")
    replays = train.routing_replay != "trainer" or algorithm.updates_per_step > 1
    yield "train.routing_replay", replays, _unless("algorithm.updates_per_step is above 1")


def _conditions(config: "Config") -> Iterator[tuple[str, bool, str]]:
    """Yield patterns of keys, whether this run uses those keys, and the message to give if it does not."""
    algorithm, train, evaluation = config.algorithm, config.train, config.eval
    not_in = f"has no effect with algorithm.name={algorithm.name}; remove it"
    remedy = "set data.eval" if config.data.held_out is None else "raise eval.every_steps from 0"
    yield "eval.* checkpoint.keep_best", config.evaluates, f"nothing is evaluated; {remedy}, or remove this setting"
    yield "eval.top_*", config.eval_temperature > 0, _unless("eval.temperature is above 0")
    yield "environment_kwargs.*", bool(config.environment), _unless("environment is set")
    yield EPISODES, config.multi_turn or not config.generates, _unless("tools, environment or agent is set")
    rewards = {view.reward for view in config.views}
    yield f"reward_* {WORKERS}", rewards != {NO_REWARD}, _unless("reward names a function")
    if evaluation.only:
        yield "lora.*", bool(config.fork), "has no effect without a checkpoint; name a run to evaluate, or remove it"
        return
    yield POLICY_GRADIENT, algorithm.rewarded, not_in
    yield from _of_loss(config)
    yield (
        MEGATRON,
        train.backend == "megatron",
        f"has no effect with train.backend={train.backend}; remove it, or use train.backend=megatron",
    )
    yield "train.keep_gathered", train.backend == "fsdp", _unless("train.backend is fsdp")
    yield GENERATION, config.generates, not_in
    yield "services.*", config.generates, not_in
    yield "data.answer_column", config.generates, not_in
    yield "data.max_tokens data.response_column", not config.generates, not_in
    yield "teacher.*", algorithm.name == "distillation", not_in
    unscored = not_in + (", or set data.eval" * config.generates)
    yield f"reward reward_* {WORKERS}", config.scores or config.reward == NO_REWARD, unscored
    yield "scoring.*", config.scores or config.multi_turn, unscored
    yield "algorithm.overlong_tokens", algorithm.overlong_penalty > 0, _unless("algorithm.overlong_penalty is above 0")
    yield "algorithm.max_rounds", algorithm.dynamic_sampling, _unless("algorithm.dynamic_sampling is true")
    in_rounds = algorithm.dynamic_sampling or config.rollout.partial
    yield "algorithm.prompts_per_round", in_rounds, _unless("algorithm.dynamic_sampling is true, or rollout.partial is")
    yield "rollout.max_lag", config.rollout.partial, _unless("rollout.partial is true")
    yield "checkpoint.best_metric", config.checkpoint.keep_best > 0, _unless("checkpoint.keep_best is above 0")
    yield "lora.alpha lora.targets rollout.merge_lora", config.lora.rank > 0, _unless("lora.rank is above 0")
    yield "checkpoint.export_merged", config.lora.rank > 0, _unless("lora.rank is above 0")
    yield "train.*_stage_layers", train.pp > 1, _unless("train.pp is above 1")
    yield "train.megatron.recompute_*", train.recompute, _unless("train.recompute is true")
    yield "train.sequence_parallel", train.tp > 1, _unless("train.tp is above 1")
    yield "train.logprob_batch_tokens", config.generates or config.evaluates, not_in
