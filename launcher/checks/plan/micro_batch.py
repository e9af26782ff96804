"""The sizes of one rank's share of a micro-batch, from which the activations of each part of a layer are counted."""

import math
from dataclasses import dataclass

from trainer.config import Config
from trainer.config.budgets import KEYS_PER_TOKEN
from trainer.models import Architecture
from trainer.models.parallel import TrainLayout

FSDP_KERNELS = ("head", "convolution", "delta_rule")


@dataclass(frozen=True)
class Part:
    """The bytes of a layer's mixer or MLP, with the norms around it, for one micro-batch."""

    kept: float  # for the backward pass
    training: float  # the most that is alive at once beside what is kept
    forward: float  # the most that is alive at once in a pass without gradients


def packs(config: Config, model: Architecture) -> bool:
    """Return whether samples share micro-batches. Under FSDP2, recurrent layers take one sample at a time."""
    return config.train.backend == "megatron" or not model.recurrent


def keys_per_token(config: Config, model: Architecture, tokens: int) -> float:
    """Return the most keys per token that a micro-batch can have, given that each response copies its prompt's.

    Packing charges a response at least 1 / KEYS_PER_TOKEN of its keys. So the most keys fit when that is also the
    response's length, which for 8 keys per token is a seventh of its prompt's.
    """
    algorithm = config.algorithm
    responses = algorithm.samples_per_prompt
    if responses == 1 or not packs(config, model):
        return 1
    prompt = longest_prompt(config, model)
    copies = -(-algorithm.prompts_per_step // algorithm.updates_per_step) * (responses - 1) * prompt  # in a full update
    return min(KEYS_PER_TOKEN * responses / (KEYS_PER_TOKEN - 1 + responses), 1 + copies / tokens)


def longest_prompt(config: Config, model: Architecture) -> int:
    longest = max(view.data.max_prompt_tokens for view in config.sources("train"))
    return min(longest, config.model.max_positions or model.max_positions)


class MicroBatch:
    """One rank's share of a micro-batch of `tokens`."""

    def __init__(self, config: Config, model: Architecture, layout: TrainLayout, tokens: int, itemsize: int) -> None:
        self.config, self.model, self.layout, self.itemsize = config, model, layout, itemsize
        self.fsdp = config.train.backend == "fsdp"
        self.tokens = tokens / layout.cp
        # With sequence parallel, the tensor-parallel ranks split the tokens between layers and for the experts.
        sharing = layout.tp if not self.fsdp and config.train.sequence_parallel is not False else 1
        self.own_tokens = self.tokens / sharing
        self.hidden = self.own_tokens * model.hidden * itemsize
        self.gathered = (sharing > 1) * sharing * self.hidden  # Megatron's buffer for all those ranks' tokens
        if config.train.keep_gathered:  # `memory.work` counts the embedding and the head
            layers = (weight for weight in model.weights if weight.name not in (model.embedding, model.head))
            self.gathered += sum(math.prod(weight.shape) for weight in layers) * itemsize / layout.tp
        # A context-parallel rank's early and late chunks of one long sequence see more keys than the sequence has.
        self.keys = self.tokens * max(keys_per_token(config, model, tokens), layout.cp + (layout.cp > 1) / 2)
        self.trained = not config.lora.rank
        self.vocabulary = model.vocabulary // (1 if self.fsdp else layout.tp)
        self.table_gradient = self.trained * self.vocabulary * model.hidden * itemsize
        # A norm keeps its input, and the next matrix its output. Unfused, as on a CPU and in transformers, it also
        # keeps a float32 tensor. Without our kernel, a zero-centred norm keeps its input in float32.
        self.unfused = 4 / itemsize * (self.fsdp or itemsize == 4)
        norm = (4 / itemsize if model.zero_centred_norms and not self.fused("norm") else 1) + self.unfused
        self.norms = self.hidden * (1 + norm * (2 if model.post_norms else 1))

    def fused(self, kernel: str) -> bool:
        """Return whether a kernel of `trainer/backends/kernels.py` is on. Under FSDP2 only some count."""
        return (
            self.itemsize < 4 and self.config.train.allows_kernel(kernel) and (kernel in FSDP_KERNELS or not self.fsdp)
        )
