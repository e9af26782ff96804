"""vLLM in this process, one replica a rank."""

import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from vllm import LLM, ModelRegistry, SamplingParams
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind

from trainer.config import Config
from trainer.control.world import PATIENCE
from trainer.devices import Device
from trainer.errors import UserError
from trainer.pretrained import Pretrained
from trainer.samples import Sample


@dataclass(frozen=True)
class Request:
    id: int
    prompt: list[int]
    seed: int


def engine_arguments(config: Config, base: Pretrained, device: Device, replicas: int) -> dict[str, Any]:
    model = base.architecture
    length = model.check_length(config.data.max_prompt_tokens, config.rollout.max_new_tokens)
    kv_bytes = 2 * model.layers * model.kv_heads * model.head_size * device.dtype.itemsize * (length + 32)
    sequences = -(-config.algorithm.samples_per_step // replicas)
    ours = {
        "model": str(base.folder),
        "dtype": str(device.dtype).removeprefix("torch."),
        "max_model_len": length,
        "distributed_executor_backend": "external_launcher",
        "distributed_timeout_seconds": int(PATIENCE.total_seconds()),
        # The weights are read once, by the trainer; the engine gets them in every hand-over.
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        # The model's own sampling defaults (top-k, penalties) would change the distribution behind the loss's back.
        "generation_config": "vllm",
        "logprobs_mode": "processed_logprobs",
        "disable_log_stats": True,
        "seed": 0,
    }
    return (
        ours | device.engine_options(kv_bytes, sequences, config.rollout.gpu_memory_utilization) | config.rollout.vllm
    )


def _start(arguments: dict[str, Any], theirs: dict[str, Any]) -> LLM:
    try:
        return LLM(**arguments)
    except (AssertionError, TypeError, ValueError) as error:
        # A refused option must not be taken for a crash, and retried.
        frames = traceback.extract_tb(error.__traceback__)
        if theirs and any(frame.filename.endswith("vllm/engine/arg_utils.py") for frame in frames):
            raise UserError(f"rollout.vllm={theirs}: vLLM refuses it ({error}); change or drop it") from error
        raise


class Engine:
    """All ranks must build it together. It starts asleep."""

    def __init__(self, config: Config, base: Pretrained, device: Device, replicas: int) -> None:
        name = base.architecture.name
        # Registered as a class, the model is inspected here and not in a second Python that imports vLLM again.
        ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
        self._llm = _start(engine_arguments(config, base, device, replicas), config.rollout.vllm)
        self._stop_tokens = base.stop_tokens
        self._max_new_tokens = config.rollout.max_new_tokens
        self.sleep()

    def sleep(self) -> None:
        """Level 2 drops the weights and the KV cache."""
        self._llm.sleep(level=2)

    def wake(self, part: str) -> None:
        assert part in ("weights", "kv_cache")
        self._llm.wake_up([part])

    def load(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        self._llm.collective_rpc("reload_weights", kwargs={"weights_iterator": tensors})
        if not self._llm.reset_prefix_cache():
            raise RuntimeError("vLLM kept its prefix cache, which holds keys and values of the old weights")

    def generate(self, requests: Sequence[Request], temperature: float, go_on: Callable[[], bool]) -> Iterator[Sample]:
        """Samples as they finish. Once `go_on()` is false the rest are dropped."""
        engine = self._llm.llm_engine
        pending = {str(request.id): request for request in requests}
        for name, request in pending.items():
            # One request a sample: with n > 1, vLLM's child seeds are consecutive and overlap between prompts.
            parameters = SamplingParams(
                temperature=temperature,
                seed=request.seed,
                max_tokens=self._max_new_tokens,
                stop_token_ids=self._stop_tokens,
                logprobs=0,
                detokenize=False,
                output_kind=RequestOutputKind.FINAL_ONLY,
            )
            engine.add_request(name, tokens_input(request.prompt), parameters)
        while pending and go_on():
            for result in engine.step():
                request, answer = pending.pop(result.request_id), result.outputs[0]
                if answer.finish_reason not in ("stop", "length"):
                    raise RuntimeError(f"vLLM ended sample {request.id} with `{answer.finish_reason}`")
                tokens = list(answer.token_ids)
                logprobs = [top[token].logprob for token, top in zip(tokens, answer.logprobs, strict=True)]
                yield Sample(request.id, request.prompt, tokens, logprobs, answer.finish_reason == "length")
        engine.abort_request(list(pending))
