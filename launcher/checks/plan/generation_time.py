"""Estimates the seconds of one round of generation, on the replica that gets the round's longest response."""

import math
from collections.abc import Callable

from launcher.checks.plan.hardware import Hardware
from launcher.checks.plan.layer_costs import LayerCost, ModelCosts, imbalance
from launcher.checks.plan.memory import Engine
from launcher.checks.plan.mixers import Mixer
from launcher.checks.plan.workload import Workload
from launcher.config.settings import Training
from trainer.config.budgets import SPREAD_REPLICAS, engine_batch

SEQUENCE_SECONDS = 40e-6  # of vLLM's Python for each sequence in a step, which runs beside the GPU's work
LOGIT_PASSES = 6  # how often sampling reads or writes the float32 logits
TILE = 128  # shards of an expert with fewer channels than this do not fill the kernel's tiles
ADAPTER_KERNELS = 8  # in each layer, if vLLM applies LoRA adapters itself


class Replica:
    """One vLLM replica."""

    def __init__(
        self, settings: Training, costs: ModelCosts, hardware: Hardware, engine: Engine, itemsize: int
    ) -> None:
        self._settings, self._costs, self._engine, self._itemsize = settings, costs, engine, itemsize
        self._speeds, self._tp = hardware.speeds, engine.layout.tp
        self._group = hardware.group(self._tp, 1, engine.layout.ranks)
        adapters = ADAPTER_KERNELS * (engine.held > engine.weights)
        self._kernels = sum(count * (layer.operators + adapters) for layer, count in costs.kinds.items())
        self._eager = settings.rollout.vllm.get("enforce_eager") or hardware.speeds.name == "CPU"

    def round(self, workload: Workload) -> dict[str, float]:
        """Return the seconds of a round, by cause.

        `decode` is what the tokens would take if the batch stayed full and the KV cache had no limit. `cache_waves` is
        what the limit adds, and `tail` is what is added because the last batch empties while its longest go on.
        """
        settings, layout, model = self._settings, self._engine.layout, self._costs.model
        samples = -(-workload.round_samples // layout.replicas)
        chunk, batch = engine_batch(settings, layout.replicas, settings.longest(model.max_positions))
        batch = min(samples, batch, settings.rollout.concurrent_episodes * self._tp if settings.multi_turn else batch)
        # If the GPU's memory is unknown or the run does not fit, the cache is taken to have no limit.
        cache = self._engine.cache if self._engine.cache >= self._engine.sequence else math.inf
        spread = settings.spreads_groups("eval" if settings.eval.only else "train")
        together = -(-workload.group // min(layout.replicas, SPREAD_REPLICAS if spread else 1))  # of a group
        reused = self._reusable(workload.prompt)
        shared = reused * (1 - 1 / min(together, samples))  # of the cache, by the responses to a prompt
        last_wave = min(batch, max(cache / self._cache_bytes(workload.context - shared), 1))
        # Each stretch of positions has its end, and the share of the responses that reach it.
        stretches = [(end, 1 - index / len(workload.lengths)) for index, end in enumerate(workload.lengths)]
        longest = workload.longest_of(workload.round_samples)
        decode = limited = tail = evicted = start = 0.0
        for end, reaching in [*stretches, (longest, 0)]:
            if (end := min(end, longest)) <= start:
                continue
            steps, context = (end - start) * workload.sampled_share, workload.prompt + (start + end) / 2
            room = max(cache / self._cache_bytes(context - shared), 1)
            full = min(batch, room)
            per_token = self.decode_step(full, context) / full
            decode += steps * reaching * samples * self.decode_step(batch, context) / batch
            limited += steps * reaching * samples * per_token
            if (alive := max(reaching * last_wave, 1)) < full or not reaching:
                tail += steps * (self.decode_step(alive, context) - reaching * last_wave * per_token)
            evicted, start = max(evicted, (min(reaching * samples, batch) - room) * (context - shared)), end
        prompts = -(-samples // together) * reused + samples * (workload.prompt - reused)
        observations = samples * workload.response * (1 - workload.sampled_share)
        carried = 0.0  # the unfinished responses, which are read again under the new weights
        if settings.rollout.partial and not settings.eval.only:
            steps = self._partial_steps(workload)
            alive = samples * workload.response / steps
            tail = steps * workload.sampled_share * self.decode_step(min(alive, last_wave), workload.context) - limited
            carried = min(alive, samples * (settings.round_prompts / settings.algorithm.prompts_per_step - 1))
        return {
            "prefill": self._prefill(prompts, workload.prompt / 2, chunk)
            + self._prefill(observations + carried * workload.context, workload.context, chunk),
            "decode": decode,
            # vLLM makes room by evicting sequences, and computes them again later.
            "cache_waves": max(limited - decode, 0) + self._prefill(evicted, workload.context, chunk),
            "tail": max(tail, 0),
        }

    def _reusable(self, prompt: float) -> float:
        """Return the tokens of a prompt that its responses share. With recurrent layers, those are whole blocks."""
        model = self._costs.model
        return prompt - prompt % model.cache_block(self._tp, self._itemsize)[0] if model.recurrent else prompt

    def _partial_steps(self, workload: Workload) -> float:
        """Return how many tokens an unfinished response gains in a round of partial rollouts.

        A group holds its slot until its longest response ends, and on average for half a round more.
        """
        settings = self._settings
        share = settings.algorithm.prompts_per_step / settings.round_prompts
        longest = workload.longest_of(workload.round_samples)
        in_time = longest / (settings.rollout.max_lag * workload.rounds + 1)
        return min(max(workload.longest_of(workload.group) * share / (1 - share / 2), in_time), longest)

    def decode_step(self, sequences: float, context: float) -> float:
        """Return the seconds in which each of `sequences` gets one more token, after `context` tokens."""
        speeds, model = self._speeds, self._costs.model
        moved = self._over_layers(lambda mixer: mixer.decode_bytes(context, self._tp, self._itemsize))
        mixing = max(moved / speeds.memory, self._arithmetic(lambda mixer: mixer.decode_flops(context)))
        logits = 4 * sequences * model.vocabulary
        head = self._product(self._costs.head, self._costs.head * sequences, speeds.matmul)
        gpu = self._layers(sequences) + sequences * mixing + head
        gpu += self._group.gather(logits) + LOGIT_PASSES * logits / speeds.memory
        return max(gpu, sequences * SEQUENCE_SECONDS + self._eager * self._kernels * speeds.launch)

    def _prefill(self, tokens: float, context: float, chunk: int) -> float:
        if tokens <= 0:
            return 0
        steps = math.ceil(tokens / chunk)
        return steps * self._layers(tokens / steps) + tokens * self._arithmetic(lambda mixer: mixer.flops(context))

    def _layers(self, tokens: float) -> float:
        """Return the seconds of all layers for a step of `tokens`, without the mixers' own kernels."""
        speeds, seconds = self._speeds, self._kernels * self._speeds.kernel
        reduction = self._group.all_reduce(tokens * self._costs.model.hidden * self._itemsize)
        for layer, count in self._costs.kinds.items():
            each = self._product(layer.dense, layer.dense * tokens, speeds.matmul) + 2 * reduction
            each += tokens * layer.traffic * self._itemsize / self._tp / speeds.memory
            seconds += count * (each + self._experts(layer, tokens) if layer.experts else each)
        return seconds

    def _experts(self, layer: LayerCost, tokens: float) -> float:
        """Return the seconds of a layer's routed experts. Only those that some token has chosen are read."""
        ep, rate = self._engine.layout.ep, self._speeds.matmul * self._speeds.experts_share
        chosen, work = 1 - (1 - layer.top_k / layer.experts) ** tokens, layer.active * tokens
        if ep > 1:  # all ranks wait for the one whose experts were chosen most
            chosen = min(chosen + math.sqrt(2 * math.log(ep) * chosen * (1 - chosen) * ep / layer.experts), 1)
            return self._product(layer.routed * chosen, work * imbalance(ep), rate)
        width = layer.routed / (3 * self._costs.model.hidden * layer.experts * self._tp)
        return self._product(layer.routed * chosen, work, rate) * max(math.sqrt(TILE / width), 1)

    def _product(self, parameters: float, multiplications: float, rate: float) -> float:
        """Return the seconds of a matrix product, which waits for either its weights or its arithmetic."""
        return max(parameters * self._itemsize / self._speeds.memory, 2 * multiplications / rate) / self._tp

    def _arithmetic(self, flops: Callable[[Mixer], float]) -> float:
        """Return the seconds of one token's arithmetic in the mixers' own kernels."""
        return self._over_layers(flops) / self._tp / (self._speeds.matmul * self._speeds.attention_share)

    def _cache_bytes(self, context: float) -> float:
        """Return the bytes of vLLM's cache that one sequence has on a rank while it is decoded."""
        return self._over_layers(lambda mixer: mixer.cache_bytes(context, self._tp, self._itemsize))

    def _over_layers(self, amount: Callable[[Mixer], float]) -> float:
        return sum(count * amount(layer.mixer) for layer, count in self._costs.kinds.items())
