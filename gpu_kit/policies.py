"""Builds the trainer's policy for a case, and the batches that it runs on. Make the `Machine` before importing this."""

import contextlib
import random
import statistics
import types
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gpu_kit.machine import Machine
from launcher.checks import shapes
from trainer import backends, models
from trainer.backends import kernels
from trainer.backends.base import Policy
from trainer.batch.packed import PackedBatch, TokenStats, collate
from trainer.batch.samples import Sample
from trainer.config import Config
from trainer.core import files, schema
from trainer.models.parallel import TrainLayout
from trainer.models.slices import TensorSlice

QWEN3_30B = shapes.shipped()["Qwen/Qwen3-30B-A3B"]
QWEN3_8B = shapes.shipped()["Qwen/Qwen3-32B"] | {
    "num_hidden_layers": 36,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "intermediate_size": 12288,
}
# Its text model, with a vocabulary that leaves room for two copies of the gradients.
QWEN3_5_9B = shapes.shipped()["Qwen/Qwen3.5-9B-Base"]["text_config"] | {
    "architectures": ["Qwen3_5ForCausalLM"],
    "vocab_size": 32768,
}
SMALL = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "moe_intermediate_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 512,
    "full_attention_interval": 2,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
SMALL_LENGTH_DIVISOR = 32
TIMED_MICRO_BATCHES, TIMED_REPEATS = 4, 3


@dataclass(frozen=True)
class Workload:
    """A published model with fewer layers and random weights, and a micro-batch of responses to a shared prompt."""

    model: dict[str, Any]
    layers: int
    prompt: int = 256
    responses: int = 3
    response_tokens: int = 1280

    def base(self, machine: Machine) -> Any:
        """Return what stands in for `Pretrained`. Its weights are drawn on the device, as they are read."""
        folder, config = machine.new_folder(), self.model | {"num_hidden_layers": self.layers}
        if machine.small:
            config |= {key: value for key, value in SMALL.items() if key in config}
            config["num_hidden_layers"] = min(self.layers, 2)
        files.write_json(folder / "config.json", config)

        def read(region: TensorSlice) -> Tensor:
            device = machine.device.torch_device
            generator = torch.Generator(device).manual_seed(zlib.crc32(repr((region.name, region.offset)).encode()))
            values = torch.randn(region.shape, generator=generator, device=device)
            # Large embeddings keep the tokens distinct in every layer, and so spread them evenly over the experts.
            scale = 1 if "embed_tokens" in region.name or "conv1d" in region.name else 0.02
            mean = -4 if "A_log" in region.name else len(region.shape) == 1  # a recurrent state outlasts a chunk
            return values.mul_(scale).add_(mean).to(machine.device.dtype)

        architecture, stored = models.of_config(config, "the kit's model"), types.SimpleNamespace(read=read)
        return types.SimpleNamespace(folder=folder, setting="the kit's model", architecture=architecture, stored=stored)

    def batch(self, machine: Machine, vocabulary: int) -> PackedBatch:
        divisor, draw = SMALL_LENGTH_DIVISOR if machine.small else 1, random.Random(0).choices
        prompt = draw(range(vocabulary), k=self.prompt // divisor)
        responses = [draw(range(vocabulary), k=self.response_tokens // divisor) for _ in range(self.responses)]
        return packed([Sample(id, prompt, each, None, False, advantage=1 + id) for id, each in enumerate(responses)])

    @contextlib.contextmanager
    def built(self, machine: Machine, **sections: dict[str, Any]) -> Iterator["Built"]:
        """Build the workload's policy and batch, with these sections of the settings."""
        if not machine.small:
            machine.retire()
        base = self.base(machine)
        with policy_of(machine, base, **sections) as (config, policy):
            yield Built(config, base, policy, self.batch(machine, base.architecture.vocabulary))


@dataclass(frozen=True)
class Built:
    """A workload that is ready to run."""

    config: Config
    base: Any
    policy: Policy
    batch: PackedBatch

    def train(self, micro_batches: int = 1) -> float:
        """Run the forward and the backward pass, and return the loss."""
        return self.policy.run([self.batch] * micro_batches, loss, True)["loss"]

    def micro_batch_ms(self, machine: Machine) -> float:
        """Return the median time of a forward and a backward pass, after a pass that warms the kernels up."""
        self.train()
        times = [machine.milliseconds(lambda: self.train(TIMED_MICRO_BATCHES)) for _ in range(TIMED_REPEATS)]
        return statistics.median(times) / TIMED_MICRO_BATCHES


@contextlib.contextmanager
def policy_of(machine: Machine, base: Any, **sections: dict[str, Any]) -> Iterator[tuple[Config, Policy]]:
    """Build a policy on one rank, from sections of the settings, and free its memory afterwards."""
    # With no momentum and no clipping, Adam's first moment is the gradient that reached the optimizer.
    train = {"betas": [0, 0.9], "max_grad_norm": 0} | sections.get("train", {})
    values = {"model": {"path": str(base.folder), "dtype": "bfloat16"}, "data": {"train": "unused"}}
    config = schema.validate(Config, values | sections | {"train": train})
    layout = TrainLayout.of(config, base.architecture, 1)
    ops = kernels.choose(config, base.architecture, machine.device, lambda problem: problem, print)
    policy = backends.policy(config, base, layout, machine.device, lambda: None, ops)
    yield config, policy
    # Autograd's hooks can keep a model alive beyond the reach of the garbage collector.
    policy.gradients.offload()
    for tensor in [*policy.tensors(), *(view for _, _, view in policy.state())]:
        if tensor.device == machine.device.torch_device:
            tensor.untyped_storage().resize_(0)


def packed(samples: Sequence[Sample], tokens: int | None = None) -> PackedBatch:
    """Return one micro-batch, whose loss is a sum divided by `tokens`, or else the mean over its own targets."""
    tokens = tokens or sum(len(sample.response) for sample in samples)
    return collate(samples, lambda _: 1 / tokens)


def loss(stats: TokenStats, batch: PackedBatch) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the policy-gradient loss. It has no clipping, at whose edge rounding could zero a token's gradient."""
    value = -(batch.weights * batch.advantages * stats.logprobs).sum()
    return value, {"loss": value.detach()}


def gradients(policy: Policy) -> Iterator[tuple[TensorSlice, Tensor]]:
    """Take a step of size 0 after a backward pass, and yield each part of the gradient that the optimizer was given."""
    if not (norm := policy.step(0.0)) < torch.inf:
        raise ArithmeticError(f"the gradient's norm is {norm}")
    return ((region, view) for kind, region, view in policy.state() if kind == "exp_avg")


def relative_error(found: Tensor, expected: Tensor) -> float:
    """Return the norm of the difference over that of `expected`. NaN counts as an infinite error."""
    error = (found.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-30)
    return error.nan_to_num(torch.inf, torch.inf).item()


def problems(failures: dict[str, Any]) -> dict[str, list[str]]:
    """Return the `problems` entry of a result: the keys of `failures` whose values are true."""
    return {"problems": [sentence for sentence, failed in failures.items() if failed]}
