"""Estimates the seconds that the trainer takes in one step."""

import math
from collections import Counter
from dataclasses import dataclass

from launcher.checks.plan import memory
from launcher.checks.plan.hardware import Hardware
from launcher.checks.plan.layer_costs import LayerCost, ModelCosts, imbalance
from launcher.checks.plan.sizes import Sizes
from launcher.checks.plan.workload import Workload
from launcher.config.settings import Training
from trainer.models.parallel import TrainLayout

PACKED_SHARE = 0.9  # how full packing makes a micro-batch
OPERATORS_PER_KERNEL = 2.5  # in training, Python issues this many operators where vLLM has one kernel
UNFUSED_TRAFFIC = 2  # transformers' modules, which FSDP2 trains, move this many times the bytes of fused ones
MIXER_BACKWARD = 2.5  # the backward pass of attention's or the delta rule's kernel, relative to the forward pass
STALLS = 0.02  # the time lost to micro-batches of unequal work, for each doubling of the pipeline's stages
ADAM_BYTES = 28  # read and written per parameter in an update


@dataclass(frozen=True)
class _Pass:
    """The seconds of one micro-batch in one layer or stage."""

    compute: float
    recompute: float
    communication: float


class Network:
    """A model in a training layout. Only settings other than that layout are read from `settings`."""

    def __init__(
        self,
        settings: Training,
        sizes: Sizes,
        costs: ModelCosts,
        layout: TrainLayout,
        hardware: Hardware,
        workload: Workload,
        itemsize: int,
    ) -> None:
        self._settings, self._costs, self._layout, self._workload = settings, costs, layout, workload
        self._speeds, self._itemsize, self._fsdp = hardware.speeds, itemsize, settings.train.backend == "fsdp"
        ranks, tp, cp, ep = layout.ranks, layout.tp, layout.cp, layout.ep
        self._tp, self._cp, self._ep = (hardware.group(*each, ranks) for each in ((tp, 1), (cp, tp), (ep, 1)))
        self._dp = hardware.group(layout.replicas * cp, tp, ranks)
        self._expert_dp = hardware.group(layout.stage_ranks // ep, ep, ranks)
        self._pp = hardware.group(min(layout.pp, 2), layout.stage_ranks, ranks)
        # Equal stages are estimated once. Each has its layers, and whether it has the head.
        self._stages = Counter(
            (tuple(Counter(costs.layers[index] for index in layout.layers(stage)).items()), stage == layout.pp - 1)
            for stage in range(layout.pp)
        )
        fullest = max(range(layout.pp), key=lambda stage: sum(vars(sizes.stage(layout, stage)).values()))
        self._held, self.state = sizes.stage(layout, fullest), memory.state(settings, sizes, layout, fullest, itemsize)

    def run(self, samples: float, budget: int, *, backward: bool = False, recompute: bool = False) -> dict[str, float]:
        """Return the seconds of one pass over `samples`, in micro-batches of up to `budget` tokens, by cause."""
        work, layout = self._workload, self._layout
        own = math.ceil(samples / layout.replicas)
        # The responses that are in one micro-batch share their prompt.
        sharing = min(max((budget - work.prompt) / work.response, 1), work.group, own)
        sample, longest = work.response + work.prompt / sharing, work.prompt + work.longest_of(samples)
        tokens = max(samples / layout.replicas * sample, longest)
        count = min(math.ceil(tokens / (PACKED_SHARE * budget)), own)
        size, targets = tokens / count, work.response / sample * work.sampled_share
        layers = {layer: self._layer(layer, size, backward, recompute) for layer in self._costs.kinds}
        head = self._head(size * targets, backward)
        between = self._pp.all_to_all(2 * size * self._hidden_bytes / (layout.tp * layout.cp)) * (1 + backward)
        terms, slowest = dict.fromkeys(("compute", "recompute", "communication"), 0.0), 0.0
        for (kinds, has_head), stages in self._stages.items():
            passes = [(layers[layer], n) for layer, n in kinds] + [(head, has_head), (_Pass(0, 0, between), 1)]
            stage = {name: sum(n * getattr(each, name) for each, n in passes) for name in terms}
            slowest = max(slowest, sum(stage.values()))
            for name, seconds in stage.items():
                terms[name] += count * seconds * stages / layout.pp
        # The pipeline fills and drains at the pace of the largest micro-batches, and runs at that of its slowest stage.
        whole = slowest * (count * (1 + STALLS * math.log2(layout.pp)) + (layout.pp - 1) * max(longest / size, 1))
        return terms | {"bubbles": max(whole - sum(terms.values()), 0) * (layout.pp > 1)}

    def reduction(self) -> float:
        """Return the seconds in which an update's gradients are summed, and the new weights are gathered."""
        if self._fsdp:  # its micro-batches have done both, except for LoRA's adapters
            return self._dp.all_reduce(self.state["gradients"]) if self._settings.lora.rank else 0
        parts = ((self._dp, self._held.dense), (self._expert_dp, self._held.routed))
        return sum(group.gather(4 * size) + group.gather(self._itemsize * size) for group, size in parts if size)

    def optimizer(self, on_host: bool) -> float:
        """Return the seconds of one update of this rank's shard of the parameters."""
        speeds, own = self._speeds, self.state["optimizer"] / (8 if self._fsdp or self._itemsize == 4 else 12)
        if on_host:  # the gradients go to the host, and the master weights come back
            return own * (8 / speeds.host_link + ADAM_BYTES / speeds.host_memory)
        return own * ADAM_BYTES / speeds.memory

    @property
    def _hidden_bytes(self) -> int:
        return self._costs.model.hidden * self._itemsize

    def _layer(self, layer: LayerCost, size: float, backward: bool, recompute: bool) -> _Pass:
        speeds, layout, itemsize = self._speeds, self._layout, self._itemsize
        tokens = size / (layout.tp * layout.cp)
        busiest = imbalance(layout.ep)
        # Every micro-batch reads the weights, which is what makes small ones slow.
        weights = layer.dense / layout.tp + layer.routed / layout.ep
        products = 2 * tokens * (layer.dense + busiest * layer.active / speeds.experts_share) / speeds.matmul
        products = math.hypot(products, weights * itemsize / speeds.memory)
        mixing = imbalance(layout.cp) * tokens * layer.mixer.flops(self._workload.context)
        mixing /= speeds.matmul * speeds.attention_share
        rest = tokens * layer.traffic * itemsize * (UNFUSED_TRAFFIC if self._fsdp else 1) / speeds.memory
        issuing = OPERATORS_PER_KERNEL * layer.operators * speeds.launch
        forward = max(products + mixing + rest, issuing)
        compute = forward
        if backward:
            trained = not self._settings.lora.rank
            adding = trained * weights * 4 / speeds.memory  # to the float32 gradients
            compute += max((1 + trained) * products + MIXER_BACKWARD * mixing + 2 * rest + adding, 2 * issuing)
        exchange = self._exchange(layer, size, busiest)
        again = recompute * (forward + exchange)
        communication = (1 + backward) * exchange + self._gathering(weights, compute + again, backward)
        return _Pass(compute, again, communication)

    def _exchange(self, layer: LayerCost, size: float, busiest: float) -> float:
        """Return the seconds of a layer's collectives in one direction of the pass."""
        layout, hidden = self._layout, size / self._layout.cp * self._hidden_bytes
        blocks = 2 if not layer.experts or layer.shared_experts or self._fsdp else 1  # tensor-parallel ones
        seconds = 2 * blocks * self._tp.gather(hidden)
        seconds += self._cp.gather(size * layer.mixer.key_value * self._itemsize / layout.tp)
        if layer.experts and self._settings.train.dispatcher == "allgather":
            gathered = layout.ep * hidden / layout.tp
            return seconds + self._ep.gather(gathered) + self._ep.gather(gathered * 4 / self._itemsize)
        return seconds + (2 * self._ep.all_to_all(busiest * layer.top_k * hidden / layout.tp) if layer.experts else 0)

    def _head(self, targets: float, backward: bool) -> _Pass:
        shards = 1 if self._fsdp else self._layout.tp
        products = 1 + backward * (2 if self._settings.lora.rank else 3)  # the backward pass computes the logits again
        compute = products * 2 * self._costs.head * targets / (shards * self._layout.cp) / self._speeds.matmul
        return _Pass(compute, 0, self._gathering(2 * self._costs.head, compute, backward))

    def _gathering(self, parameters: float, compute: float, backward: bool) -> float:
        """Return the seconds in which FSDP2 gathers weights and reduces gradients, beyond those of the computation."""
        if not self._fsdp:
            return 0
        seconds = (1 + backward) * self._dp.gather(parameters * self._itemsize)
        seconds += (backward and not self._settings.lora.rank) * self._dp.gather(4 * parameters)
        return max(seconds - compute, 0)
