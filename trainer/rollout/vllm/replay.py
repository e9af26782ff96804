"""Gets from vLLM what the trainer replays: the tokens that were left to sample from, and the experts of each token."""

import types
from typing import Any

import numpy as np
from vllm import LLM
from vllm.distributed.aux_output_connector import worker as route_storage
from vllm.v1.outputs import SamplingMaskLists

from trainer.config import Config


def arguments(config: Config) -> dict[str, Any]:
    """Return the engine's arguments. A run that only evaluates replays nothing."""
    wanted = {
        "return_sampling_mask": config.rollout.cuts_distribution,
        "enable_return_routed_experts": config.train.routing_replay == "vllm",
    }
    return {name: True for name, needed in wanted.items() if needed and not config.eval.only}


def install() -> None:
    """Adapt vLLM, before the engine starts."""
    _store_routes_on_every_rank()
    # A finished request's masks would otherwise become Python integers, which take ten times the memory.
    SamplingMaskLists.to_nested_list = lambda mask: (
        [mask.token_ids] if mask.offsets is None else np.split(mask.token_ids, mask.offsets[1:-1])
    )


def finish_steps(llm: LLM) -> None:
    """Take the output of the step that the asynchronous scheduler still has in flight after the last request.

    vLLM fails if its prefix cache is reset while the routes of such a step have not been taken.
    """
    core = llm.llm_engine.engine_core.engine_core
    while core.batch_queue or core.scheduler.has_requests():
        llm.llm_engine.step()


def _store_routes_on_every_rank() -> None:
    """Give every rank of a replica the routes.

    vLLM stores routes only on a replica's first rank, because it expects one scheduler. Here every rank has its own,
    and each scheduler asserts that it gets the routes. All ranks run the routers on all tokens, so all have them.
    """
    vars(route_storage)["get_tp_group"] = lambda: types.SimpleNamespace(is_first_rank=True)


def report_kept_sets(llm: LLM, enabled: bool) -> None:
    """Turn the sampling masks on or off, while no request is unfinished.

    With them, vLLM refuses greedy requests, and would return the whole vocabulary for each token of an uncut one.
    """
    llm.llm_engine.input_processor.model_config.return_sampling_mask = enabled
    llm.collective_rpc(lambda worker: setattr(worker.model_runner.sampler, "return_sampling_mask", enabled))
