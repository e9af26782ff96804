"""Runs vLLM in this process, as one rank of a replica."""

import sys
import traceback
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
import torch
from vllm import LLM, CompletionOutput, ModelRegistry, SamplingParams
from vllm.distributed import get_tp_group
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.detokenizer import IncrementalDetokenizer

from trainer.batch.kept import KeptSets
from trainer.config import Config
from trainer.core.errors import UserError
from trainer.devices import Device
from trainer.models import remote_code
from trainer.models.adapters import for_engine
from trainer.models.parallel import RolloutLayout
from trainer.rollout.engine import Completion, Request
from trainer.rollout.vllm import latent_norms, replay, rope
from trainer.rollout.vllm.arguments import engine_arguments
from trainer.rollout.vllm.inputs import Inputs
from trainer.rollout.vllm.lora import EngineAdapters
from trainer.rollout.vllm.replica import Replica
from trainer.weights.pretrained import Pretrained


def register(name: str) -> None:
    """Register a model as a class, so that vLLM inspects it here and not in a second process that imports it all."""
    if name not in ModelRegistry.models:  # vLLM then runs transformers' own model
        return
    model = ModelRegistry.models[name].load_model_cls()
    ModelRegistry.register_model(name, model)
    if name == "GptOssForCausalLM":
        # Its only use of `dist` is to assert that the whole job's ranks, not a replica's, divide an expert's width.
        vars(sys.modules[model.__module__])["dist"] = types.SimpleNamespace(is_initialized=lambda: False)


def _start(arguments: dict[str, Any], user_options: dict[str, Any]) -> LLM:
    """Start vLLM. If it refuses one of the user's own options, raise `UserError`, so that the job is not retried."""
    try:
        with rope.covering(arguments["max_model_len"]):
            return LLM(**arguments)
    except (AssertionError, TypeError, ValueError) as error:
        if "Mamba cache blocks" in str(error):
            raise UserError(
                f"rollout.vllm.max_num_seqs={arguments['max_num_seqs']}: vLLM's cache has too little room for the "
                f"recurrent states ({error}); lower it, or raise rollout.gpu_memory_utilization or rollout.tp"
            ) from error
        frames = traceback.extract_tb(error.__traceback__)
        if user_options and any(frame.filename.endswith("vllm/engine/arg_utils.py") for frame in frames):
            raise UserError(f"rollout.vllm={user_options}: vLLM refuses it ({error}); change or remove it") from error
        raise


def _abort_in_order(core: Any) -> None:
    """Make vLLM abort requests one by one, both ours and those that it ends at a stop string.

    Given several at once, it would free their blocks in the order of a set, which differs between the ranks.
    """
    abort = core.abort_requests
    core.abort_requests = lambda ids: [abort([id]) for id in ids]


def _search_from_start_of_reply(llm: LLM, name: str, request: Request, options: SamplingParams) -> None:
    """Let vLLM find a stop string that begins in the written part of a reply, which it takes for the prompt's end."""
    outputs, written = llm.llm_engine.output_processor, request.prompt[-request.written_tokens :]
    at_start = types.SimpleNamespace(
        request_id=name, sampling_params=options, prompt_token_ids=request.prompt[: -len(written)], prompt_embeds=None
    )
    detokenizer = IncrementalDetokenizer.from_new_request(outputs.tokenizer, at_start)
    detokenizer.update(written, False)
    del detokenizer.token_ids[-len(written) :]  # it keeps their text, but must not return them again
    outputs.request_states[name].detokenizer = detokenizer


class VllmEngine:
    """An `InferenceEngine`. All generating ranks must build it together, and it starts asleep."""

    def __init__(self, config: Config, base: Pretrained, device: Device, layout: RolloutLayout) -> None:
        register(base.architecture.name)
        # vLLM's class of a whole multimodal model knows its tensors only by their published names.
        rename = base.architecture.published if base.architecture.tower else str
        sent = for_engine(base.architecture, config, device.dtype.itemsize)
        self._adapters = EngineAdapters(sent, config.lora, rename)
        replay.install()
        with latent_norms.as_in(base.architecture), remote_code.replaced(base.folder) as readable:
            sources = dict.fromkeys(("hf_config_path", "tokenizer"), str(readable))
            self.llm = _start(sources | engine_arguments(config, base, device, layout), config.rollout.vllm)
        self._replays, self._vocabulary = replay.arguments(config), base.architecture.vocabulary
        self._adapters.prepare(self.llm)
        _abort_in_order(self.llm.llm_engine.engine_core)
        self._replica = Replica(get_tp_group().cpu_group)
        self._stop_tokens, self._tower = base.stop_tokens, base.architecture.tower
        self._unfinished: dict[str, Request] = {}  # of the whole replica, by vLLM's request id
        self._own: set[int] = set()
        self.sleep()

    def add(self, requests: Sequence[Request]) -> None:
        self._own |= {request.id for request in requests}
        inputs = Inputs(self._tower)
        for request in sorted(self._replica.pool(requests), key=lambda request: request.id):
            if (name := str(request.id)) in self._unfinished:  # several ranks may ask for the same completion
                assert self._unfinished[name] == request, f"two different requests have the id {name}"
                continue
            if "return_sampling_mask" in self._replays and not self._unfinished:
                replay.report_kept_sets(self.llm, request.sampling.for_training)
            self._unfinished[name] = request
            options, lora = self._sampling_params(request), self._adapters.request
            internal_name = self.llm.llm_engine.add_request(name, inputs(request), options, lora_request=lora)
            if request.written_tokens and request.sampling.stop:
                _search_from_start_of_reply(self.llm, internal_name, request, options)

    def ticks(self, keep_going: Callable[[], bool]) -> Iterator[None]:
        for _ in self._replica.steps(keep_going) if self._unfinished else ():
            yield
            if not self._unfinished:
                return

    def any(self, *flags: bool) -> list[bool]:
        return self._replica.any(*flags)

    def step(self) -> list[Completion]:
        finished = [(self._unfinished.pop(each.request_id), each.outputs[0]) for each in self.llm.llm_engine.step()]
        completions = [self._completion(request, output) for request, output in finished if request.id in self._own]
        self._own -= {completion.id for completion in completions}
        return completions

    def abort(self) -> list[Request]:
        self.llm.llm_engine.abort_request(list(self._unfinished))
        if "enable_return_routed_experts" in self._replays:
            replay.finish_steps(self.llm)
        aborted = [request for request in self._unfinished.values() if request.id in self._own]
        self._unfinished, self._own = {}, set()
        return aborted

    def reset_cache(self) -> None:
        if not self.llm.reset_prefix_cache():
            raise RuntimeError("vLLM kept its prefix cache, which holds keys, values or states of the old weights")
        if self._tower:
            self.llm.llm_engine.reset_encoder_cache()

    def load_weights(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Load the model's weights, and the factors of the LoRA adapters that vLLM applies itself."""
        self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": self._adapters.set_aside(tensors)})
        self._adapters.install(self.llm)
        self.reset_cache()

    def sleep(self) -> None:
        self.llm.sleep(level=2)

    def wake(self, part: Literal["weights", "kv_cache"]) -> None:
        self.llm.wake_up([part])

    def _sampling_params(self, request: Request) -> SamplingParams:
        # Each sample is a request of its own. With n > 1, vLLM's seeds are consecutive and overlap between prompts.
        sampling = request.sampling
        masked = sampling.for_training and "return_sampling_mask" in self._replays  # vLLM then insists on a top-k
        return SamplingParams(
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k or (self._vocabulary if masked else 0),
            seed=request.seed,
            max_tokens=sampling.max_new_tokens,
            stop_token_ids=self._stop_tokens,
            logprobs=0,
            stop=list(sampling.stop),
            detokenize=bool(sampling.stop),  # the text is only searched for the stop strings
            skip_special_tokens=False,
            spaces_between_special_tokens=False,
            routed_experts_prompt_start=request.routed_tokens,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )

    def _completion(self, request: Request, output: CompletionOutput) -> Completion:
        if output.finish_reason not in ("stop", "length"):
            raise RuntimeError(f"vLLM ended request {request.id} with `{output.finish_reason}`")
        tokens, replays = list(output.token_ids), self._replays if request.sampling.for_training else {}
        logprobs = [top[token].logprob for token, top in zip(tokens, output.logprobs, strict=True)]
        kept = KeptSets.of(output.sampling_mask.token_ids) if "return_sampling_mask" in replays else None
        routes = None
        if "enable_return_routed_experts" in replays:
            routes = np.sort(output.routed_experts)  # so that equal choices of experts compare as equal
        return Completion(request.id, tokens, logprobs, output.finish_reason == "length", kept, routes)
