"""vLLM in this process, as one rank of a replica."""

import sys
import traceback
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from vllm import LLM, CompletionOutput, ModelRegistry, SamplingParams
from vllm.distributed import get_tp_group
from vllm.sampling_params import RequestOutputKind

from trainer.batch.samples import Sample
from trainer.config import Config
from trainer.core.errors import UserError
from trainer.devices import Device
from trainer.models.adapters import for_engine
from trainer.models.parallel import RolloutLayout
from trainer.rollout.engine import Request, Sampling
from trainer.rollout.replica import Replica
from trainer.rollout.vllm.arguments import engine_arguments
from trainer.rollout.vllm.inputs import Inputs
from trainer.rollout.vllm.lora import EngineAdapters
from trainer.weights.pretrained import Pretrained


def register(name: str) -> None:
    """Registered as a class, the model is inspected here and not in a second Python that imports vLLM again."""
    if name not in ModelRegistry.models:  # vLLM then runs transformers' own model
        return
    model = ModelRegistry.models[name].load_model_cls()
    ModelRegistry.register_model(name, model)
    if name == "GptOssForCausalLM":
        # Its only use of `dist` is to assert that the whole job's ranks, not a replica's, divide an expert's width.
        vars(sys.modules[model.__module__])["dist"] = types.SimpleNamespace(is_initialized=lambda: False)


def _start(arguments: dict[str, Any], theirs: dict[str, Any]) -> LLM:
    try:
        return LLM(**arguments)
    except (AssertionError, TypeError, ValueError) as error:
        # A refused option must not be taken for a crash, and retried.
        frames = traceback.extract_tb(error.__traceback__)
        if theirs and any(frame.filename.endswith("vllm/engine/arg_utils.py") for frame in frames):
            raise UserError(f"rollout.vllm={theirs}: vLLM refuses it ({error}); change or drop it") from error
        raise


class VllmEngine:
    """All ranks must build it together. It starts asleep."""

    def __init__(self, config: Config, base: Pretrained, device: Device, layout: RolloutLayout) -> None:
        register(base.architecture.name)
        self._adapters = EngineAdapters(for_engine(base.architecture, config, device.dtype.itemsize), config.lora)
        self._llm = _start(engine_arguments(config, base, device, layout), config.rollout.vllm)
        self._adapters.prepare(self._llm)
        self._replica = Replica(get_tp_group().cpu_group)
        self._stop_tokens, self._tower = base.stop_tokens, base.architecture.tower
        self.sleep()

    def sleep(self) -> None:
        """Level 2 drops the weights and the KV cache."""
        self._llm.sleep(level=2)

    def wake(self, part: str) -> None:
        assert part in ("weights", "kv_cache")
        self._llm.wake_up([part])

    def load(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Whole tensors in any order. Only this rank's share of each is read, and before the next is asked for.

        They are the model's weights, and the factors of the adapters that vLLM applies itself.
        """
        self._llm.collective_rpc("reload_weights", kwargs={"weights_iterator": self._adapters.set_aside(tensors)})
        self._adapters.install(self._llm)

    def generate(
        self, requests: Sequence[Request], sampling: Sampling, keep_going: Callable[[], bool]
    ) -> Iterator[Sample]:
        """This rank's samples as they finish. Every rank of the replica must read to the end, even with no requests.

        Soon after `keep_going()` is false on one of them, all drop the rest.
        """
        # It may be from older weights; and what it saves would make a round's numbers depend on the round before.
        if not self._llm.reset_prefix_cache():
            raise RuntimeError("vLLM kept its prefix cache, which holds keys and values of the old weights")
        engine, own = self._llm.llm_engine, {request.id for request in requests}
        if self._tower:
            engine.reset_encoder_cache()  # the same holds for what the tower has made of an image
        inputs = Inputs(self._tower)
        pending: dict[str, Request] = {}
        for request in sorted(self._replica.pool(requests), key=lambda request: request.id):
            assert pending.setdefault(str(request.id), request) == request, f"two requests have the id {request.id}"
        for name, request in pending.items():
            engine.add_request(
                name, inputs(request), self._options(request, sampling), lora_request=self._adapters.request
            )
        for _ in self._replica.steps(keep_going) if pending else ():
            for result in engine.step():
                request = pending.pop(result.request_id)
                if request.id in own:
                    yield _sample(request, result.outputs[0])
            if not pending:
                break
        # Given several, vLLM frees their blocks in the order of a set, which would differ between the ranks.
        for name in pending:
            engine.abort_request([name])

    def _options(self, request: Request, sampling: Sampling) -> SamplingParams:
        # One request a sample: with n > 1, vLLM's child seeds are consecutive and overlap between prompts.
        return SamplingParams(
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k or 0,
            seed=request.seed,
            max_tokens=sampling.max_new_tokens,
            stop_token_ids=self._stop_tokens,
            logprobs=0,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )


def _sample(request: Request, answer: CompletionOutput) -> Sample:
    if answer.finish_reason not in ("stop", "length"):
        raise RuntimeError(f"vLLM ended sample {request.id} with `{answer.finish_reason}`")
    tokens = list(answer.token_ids)
    logprobs = [top[token].logprob for token, top in zip(tokens, answer.logprobs, strict=True)]
    return Sample(request.id, request.prompt, tokens, logprobs, answer.finish_reason == "length", images=request.images)
