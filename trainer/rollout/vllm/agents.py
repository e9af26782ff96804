"""Connects a source's agent with the endpoint and the parsers, for a job and for `preview`."""

import functools
from collections.abc import Callable, Collection
from typing import Any

from trainer.environments.agent_pool import AgentPool
from trainer.environments.pool import EnvironmentPool
from trainer.prompts.seams import Seams
from trainer.prompts.splits import SourcePrompts
from trainer.rollout.multi_turn.agent_rules import AgentRules
from trainer.rollout.vllm.endpoint import Endpoint
from trainer.rollout.vllm.replies import ReplyReader


def rules(
    source: SourcePrompts,
    pool: EnvironmentPool,
    tokenizer: Any,
    stop_tokens: Collection[int],
    decode: Callable[[list[int]], str],
    longest: int,
) -> AgentRules:
    """Start an endpoint, which ends with `pool`, and return the rules of the source's episodes."""
    view, chat = source.view, source.chat
    seams, replies = (
        Seams(chat, tokenizer, view.rollout.max_observation_tokens),
        ReplyReader(view, chat, tokenizer, stop_tokens),
    )
    agents = AgentPool(pool, functools.partial(Endpoint, context_length=longest))
    return AgentRules(view, agents, seams, replies, decode, longest)
