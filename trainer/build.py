"""Makes the parts that a rank needs, connects them, and returns what the rank is to run."""

import contextlib
import dataclasses
import functools
import gc
import itertools
import os
import shutil
from collections.abc import Callable, Iterator

import torch

from trainer import algorithms, backends
from trainer.backends import kernels
from trainer.backends.base import Policy
from trainer.backends.ops.interface import Ops
from trainer.backends.teacher import Teacher
from trainer.batch.state import TrainState
from trainer.checkpoints import restore, shards
from trainer.checkpoints.checkpointer import Checkpointer
from trainer.checkpoints.trained import CheckpointWeights
from trainer.config import Config, budgets
from trainer.core import seeds
from trainer.core.errors import CollectiveError
from trainer.devices import noise
from trainer.environments.pool import EnvironmentPool
from trainer.environments.protocol import Environments
from trainer.eval_only import EvalOnly
from trainer.evaluation import Evaluator
from trainer.export.gathered import Exporter
from trainer.learner import Learner
from trainer.loop import Trainer
from trainer.models import adapters, vision
from trainer.models import teacher as teacher_checks
from trainer.models.flops import Flops
from trainer.models.parallel import RolloutLayout, TrainLayout
from trainer.models.weights import Weight
from trainer.placement.base import Placement, TrainOnly
from trainer.placement.channel import Channel
from trainer.placement.colocated import Colocated
from trainer.placement.one_step_off import OneStepOff
from trainer.placement.rollout_server import RolloutServer
from trainer.prompts.seams import Seams
from trainer.prompts.splits import SourcePrompts
from trainer.resources import Resources
from trainer.rewards import text as reward_text
from trainer.rollout.collector import RolloutCollector
from trainer.rollout.dropped import WatchedAgents, WatchedEnvironments, WatchedScorer
from trainer.rollout.engine import InferenceEngine
from trainer.rollout.fault_notices import speaker
from trainer.rollout.multi_turn import saved
from trainer.rollout.multi_turn.course import Course
from trainer.rollout.multi_turn.player import MultiTurn
from trainer.rollout.multi_turn.rules import Rules
from trainer.rollout.multi_turn.saved import SavedEpisodes
from trainer.rollout.partial import PartialCollector
from trainer.rollout.player import Mixed, Player, SingleTurn, decode_reply
from trainer.rollout.runner import RolloutRunner
from trainer.rollout.scoring import RewardScorer, Scorer, by_source
from trainer.tracking import Tracker
from trainer.weights.pretrained import Pretrained
from trainer.weights.route import Source
from trainer.weights.transfer import Shifted, Transfer

Worker = Trainer | RolloutServer | EvalOnly


@contextlib.contextmanager
def worker(resources: Resources) -> Iterator[Worker]:
    """Yield this rank's worker, and afterwards shut down together with the other ranks.

    After an error that only some ranks may have raised, an orderly shutdown would wait for ever. The ranks then only
    try to save, and exit.
    """
    config, monitor = resources.config, resources.monitor
    built: Worker
    if config.eval.only:
        built = _eval_only(resources)
    else:
        built = _trainer(resources) if resources.trains else _rollout_server(resources)
    resources.all_ranks.barrier()
    monitor.timeout = 60 * config.watchdog.minutes
    try:
        yield built
    except CollectiveError as error:
        built.close(error)
        resources.close()
        raise
    except Exception as error:
        try:
            resources.rescue.end(error, built.prepare_last_save)
        finally:
            if not isinstance(built, RolloutServer):
                with contextlib.suppress(OSError):  # the first error is the one to report
                    built.tracker.close("failed")
    built.close(None)
    resources.close()


def _trainer(resources: Resources) -> Trainer:
    config, device, world, monitor = resources.config, resources.device, resources.world, resources.monitor
    base, ranks, prompts = resources.base, monitor.attempt.ranks, resources.prompts["train"]
    teacher_model = _teacher_model(resources)
    layout = TrainLayout.of(config, base.architecture, ranks, teacher_model.architecture if teacher_model else None)
    generating = f"; generating with {_rollout_layout(resources)}" if config.generates else ""
    monitor.attempt.say(f"training with {layout}{generating}")
    algorithm = _algorithm(resources, config)  # first, so that a mistake in a user's file shows at once
    checkpoint = restore.find(config, prompts.dataset.fingerprint, world, monitor.attempt)

    # The engine measures the free memory as it starts, so it comes first. Each leaves the GPU empty for the next.
    engine = _engine(resources) if resources.generates else None
    ops = _kernels(resources, [base, teacher_model] if teacher_model else [base])
    teacher = None
    if teacher_model:
        vocabulary = base.architecture.vocabulary
        teacher = backends.teacher(config, teacher_model, vocabulary, layout.ranks, device, monitor.heartbeat, ops[1])
    with base.stored.leaving(checkpoint.replaces(config)) if checkpoint else contextlib.nullcontext():
        policy = backends.policy(config, base, layout, device, monitor.heartbeat, ops[0])

    learner = Learner(config, algorithm, policy, world, device.micro_batch_tokens)
    checkpoints = Checkpointer(config, prompts.dataset.fingerprint, policy, world, device, monitor)
    state = checkpoints.resume(checkpoint, prompts) if checkpoint else TrainState()
    tracker = Tracker(config, state, world, monitor)
    placement = _placement(resources, learner, engine, teacher, checkpoints, tracker)
    export = functools.partial(_export, resources, policy)
    return Trainer(
        config, state, placement, learner, checkpoints, tracker, export, resources.compile_cache, world, monitor
    )


def _kernels(resources: Resources, models: list[Pretrained]) -> list[Ops]:
    """Check the fused kernels for the policy and for its teacher, if it has one. Collective over the training ranks."""
    config, device, world, monitor = resources.config, resources.device, resources.world, resources.monitor

    def first_problem(own: str) -> str:
        return world.broadcast(next(filter(None, world.gather(own)), ""))

    shapes = [model.architecture for model in models]
    for notice in kernels.without_effect(config, shapes, device):
        monitor.attempt.notice(notice)
    with noise.compiling_for_training():
        chosen = [kernels.choose(config, shape, device, first_problem, monitor.attempt.notice) for shape in shapes]
    if chosen[0].fused:
        monitor.attempt.say(f"fused kernels: {', '.join(sorted(chosen[0].fused))}")
    return chosen


def _placement(
    resources: Resources,
    learner: Learner,
    engine: InferenceEngine | None,
    teacher: Teacher | None,
    checkpoints: Checkpointer,
    tracker: Tracker,
) -> Placement:
    common = (resources.config, learner, resources.device, resources.world, resources.monitor)
    if not resources.config.generates:
        return TrainOnly(*common, resources.prompts["train"], _evaluator(resources))
    transfer = _transfer(resources, learner.policy.source)
    if engine:
        return Colocated(*common, engine, transfer, _collector(resources), _evaluator(resources), tracker, teacher)
    return OneStepOff(*common, _channel(resources), transfer, checkpoints, tracker)


def _rollout_server(resources: Resources) -> RolloutServer:
    config, base, device, monitor = resources.config, resources.base, resources.device, resources.monitor
    engine, layout = _engine(resources), TrainLayout.of(config, base.architecture, monitor.attempt.ranks)
    return RolloutServer(
        config=config,
        channel=_channel(resources),
        engine=engine,
        transfer=_transfer(resources, backends.source(config, base, layout, device)),
        collector=_collector(resources),
        evaluator=_evaluator(resources),
        compile_cache=resources.compile_cache,
        device=device,
        world=resources.world,
        monitor=monitor,
    )


def _eval_only(resources: Resources) -> EvalOnly:
    """Build an evaluation, for which each rank reads its shard of the weights straight into the engine."""
    config, world, monitor = resources.config, resources.world, resources.monitor
    checkpoint = restore.find(config, "", world, monitor.attempt)
    reader = shards.Reader(checkpoint.path, checkpoint.index) if checkpoint else None
    engine = _engine(resources)
    engine.wake("weights")
    engine.load_weights(_shards(resources, CheckpointWeights(config, resources.base, reader, resources.device.dtype)))
    engine.wake("kv_cache")
    step, tracker = checkpoint.step if checkpoint else 0, Tracker(config, TrainState(), world, monitor)
    return EvalOnly(step, engine, _runner(resources), _evaluator(resources), tracker, monitor)


def _shards(resources: Resources, weights: CheckpointWeights) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each tensor that the engine needs, at full shape but with only this rank's shard filled in."""
    unmerged = {weight.name for adapter in _engine_adapters(resources) for weight in adapter.weights}
    layout = _rollout_layout(resources)
    for weight in _synced_weights(resources):
        if regions := layout.shares(weight, resources.world.rank):
            dtype = torch.float32 if weight.float32 else resources.device.dtype
            whole = torch.empty(weight.shape, dtype=dtype, device=resources.device.torch_device)
            for region in regions:
                whole[region.index()] = weights.read(region, merged=weight.name not in unmerged)
            resources.monitor.heartbeat()
            yield weight.name, whole


def _teacher_model(resources: Resources) -> Pretrained | None:
    config, student = resources.config, resources.base
    if not config.teacher_model:
        return None
    teacher = resources.pretrained(config.teacher_model, "teacher.path")
    teacher_checks.check(student.folder, student.architecture, teacher.folder, teacher.architecture)
    if first_image := resources.prompts["train"].dataset.first_with_images:
        vision.check_rows(config, first_image, student.architecture, teacher.architecture)
    return teacher


def _engine(resources: Resources) -> InferenceEngine:
    from trainer.rollout.vllm.engine import VllmEngine  # only ranks that generate pay for importing vLLM

    gc.freeze()  # vLLM collects garbage again and again, and would walk through every imported module each time
    # vLLM takes the generator ranks for the whole job.
    among_generators = {"RANK": str(resources.world.rank), "WORLD_SIZE": str(resources.world.size)}
    before = {name: os.environ[name] for name in among_generators}
    os.environ.update(among_generators)
    engine = VllmEngine(resources.config, resources.base, resources.device, _rollout_layout(resources))
    os.environ.update(before)
    return engine


def _rollout_layout(resources: Resources) -> RolloutLayout:
    return RolloutLayout.of(resources.config, resources.base.architecture, resources.monitor.attempt.ranks)


def _engine_adapters(resources: Resources) -> list[adapters.Adapter]:
    return adapters.for_engine(resources.base.architecture, resources.config, resources.device.dtype.itemsize)


def _synced_weights(resources: Resources) -> list[Weight]:
    return [*resources.base.architecture.weights, *adapters.factors(_engine_adapters(resources))]


def _transfer(resources: Resources, source: Source) -> Transfer:
    """Plan the weight sync from the training layout to the engine's."""
    config, layout = resources.config, _rollout_layout(resources)
    target = Shifted(layout, config.training_ranks(resources.all_ranks.size)) if config.generators else layout
    group = resources.weight_sync_group
    return Transfer(_synced_weights(resources), source, target, resources.device, config.rollout.bucket_mib, group)


def _channel(resources: Resources) -> Channel:
    return Channel(resources.all_ranks, resources.config.training_ranks(resources.all_ranks.size), resources.monitor)


def _runner(resources: Resources) -> RolloutRunner:
    config, world, monitor, pools = resources.config, resources.world, resources.monitor, resources.pools
    sources = {source.view.origin.key: source for source in resources.sources}
    decoders, scorers, rules = {}, dict[str, Scorer](), {}
    for key, source in sources.items():
        view = source.view
        text = reward_text.RewardText(view, resources.base.tokenizer)
        decoders[key] = functools.partial(decode_reply, text.decode, resources.base.stop_tokens)
        if key in pools.rewards:
            if notice := reward_text.notice(view, text.special, resources.inputs.reward_folder(view)):
                speaker(world, monitor).notice(view.origin.explain(notice))
            scorers[key] = RewardScorer(pools.rewards[key], resources.inputs.reward_kwargs(view), text)
            if resources.services:
                scorers[key] = WatchedScorer(scorers[key], resources.services.watch)
        if key in pools.environments:
            with view.origin.explaining():
                rules[key] = _rules(resources, source, pools.environments[key], decoders[key])
    player: Player = SingleTurn(next(iter(decoders.values())), world, monitor, decoders)
    if rules:
        multi_turn = MultiTurn(rules, world, monitor)
        player = multi_turn if len(rules) == len(sources) else Mixed(multi_turn, player, rules.keys())
    scorer, saved_episodes = by_source(scorers) if scorers else None, _saved_episodes(resources) if rules else None
    return RolloutRunner(
        config, player, scorer, world, monitor, saved_episodes, group_sources=_group_sources(resources)
    )


def _group_sources(resources: Resources) -> set[str]:
    """Return the sources whose reward scores whole groups. A rank that could not import one may not know."""
    signatures = {key: pool.signature for key, pool in resources.pools.rewards.items()}
    concurrency = resources.config.scoring.model_dump(include={"concurrency"}, exclude_defaults=True)
    if concurrency and not any(signature.is_async for signature in signatures.values()):
        speaker(resources.world, resources.monitor).notice(
            f"scoring.concurrency={concurrency['concurrency']}: has no effect, because no reward is an async function "
            "once it is imported; a decorator must wrap it in an `async def` too"
        )
    flags = resources.world.any(*(each.takes_group for each in signatures.values())) if signatures else []
    return set(itertools.compress(signatures, flags))


def _rules(
    resources: Resources, source: SourcePrompts, environments: EnvironmentPool, decode: Callable[[list[int]], str]
) -> Course:
    from trainer.rollout.vllm import agents, tool_calls  # which import vLLM

    view, base, description = source.view, resources.base, environments.description
    seams = Seams(source.chat, base.tokenizer, view.rollout.max_observation_tokens)
    for notice in seams.check(bool(description.tools), description.takes_text):
        speaker(resources.world, resources.monitor).notice(view.origin.explain(notice))
    longest = view.longest(base.architecture.max_positions)
    watch = resources.services.watch if resources.services else None
    if view.agent:
        rules = agents.rules(source, environments, base.tokenizer, base.stop_tokens, decode, longest)
        return dataclasses.replace(rules, agents=WatchedAgents(rules.agents, watch)) if watch else rules
    parse = tool_calls.ToolCallParser(view, source.chat, base.tokenizer).parse if description.tools else None
    watched: Environments = WatchedEnvironments(environments, watch) if watch else environments
    return Rules(view, watched, seams, parse, source.stream.with_messages, decode, longest)


def _saved_episodes(resources: Resources) -> SavedEpisodes:
    config, inputs = resources.config, resources.inputs
    data = [stream.dataset.fingerprint for stream in resources.prompts.values()]
    model = inputs.get("model.path", config.model.path)
    # Without a checkpoint, nothing else keeps these from changing between two attempts.
    origin = (config.identity(), config.eval, data, model and model.record["files"], inputs.code and inputs.code.name)
    held_out = [entry.model_dump() for entry in config.data.entries("eval")]
    fingerprint = f"{seeds.derive(config.seed, origin, *held_out):x}"
    versions = 2 if config.generators else 1
    return SavedEpisodes(config.run_dir / saved.FOLDER, fingerprint, versions, resources.world, resources.monitor)


def _algorithm(resources: Resources, view: Config) -> algorithms.Algorithm:
    return algorithms.from_config(*resources.inputs.algorithm(view))


def _collector(resources: Resources) -> RolloutCollector:
    config, flops, prompts = resources.config, Flops(resources.base.architecture), resources.prompts["train"]
    algorithm, runner = _algorithm(resources, config), _runner(resources)
    own = {view.origin.key: _algorithm(resources, view) for view in config.sources("train") if view.origin.split}
    budgets.check_open_episodes(config, resources.world.size)
    kind = PartialCollector if config.rollout.partial else RolloutCollector
    return kind(config, algorithm, prompts, runner, flops, resources.world, resources.monitor, own)


def _evaluator(resources: Resources) -> Evaluator:
    return Evaluator(resources.config, resources.prompts.get("eval"), resources.world, resources.monitor)


def _export(resources: Resources, policy: Policy) -> None:
    """Write the trained model to `hf/`, and its adapters to `adapter/`."""
    config, monitor = resources.config, resources.monitor
    with monitor.phase("export", nothing_to_save=True):
        exporter = Exporter(config, resources.base, policy, resources.device, resources.world, monitor.heartbeat)
        if policy.adapters:
            exporter.adapter(config.run_dir / "adapter")
        if config.checkpoint.export_merged:
            exporter.model(config.run_dir / "hf")
        elif resources.world.rank == 0:  # one from an earlier last step, which `resume` has kept in exports/
            shutil.rmtree(config.run_dir / "hf", ignore_errors=True)
    result = "hf" if config.checkpoint.export_merged else "adapter"
    monitor.attempt.say(f"the trained model is in {config.run_dir / result}")
