"""The small computations on which a job compares each fused kernel with its reference.

They have the model's own widths on this rank, so they check, and compile, the kernels that training then uses. Each
returns results and gradients by name, and none communicates.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from trainer.backends.ops.interface import Ops
from trainer.backends.ops.rope import HeadNorms, Rotation, frequencies
from trainer.batch.kept import KeptSets
from trainer.batch.packed import collate, offsets
from trainer.batch.recurrence import Sequences
from trainer.batch.samples import Sample
from trainer.config import Config
from trainer.devices import Device
from trainer.models import Architecture
from trainer.models.architecture import DeltaNet, Experts

Results = dict[str, Tensor]
ROWS = 19  # more than one program's share in every kernel, and a multiple of none


class Trial:
    """What a trial knows of the run. Every instance draws the same numbers, and leaves torch's global seed alone."""

    def __init__(self, config: Config, model: Architecture, device: Device, rows: int = ROWS) -> None:
        self.config, self.model, self.device, self.dtype = config, model, device.torch_device, device.dtype
        self.rows, self.generator = rows, torch.Generator().manual_seed(0)

    def normal(self, *shape: int, scale: float = 1, dtype: torch.dtype | None = None) -> Tensor:
        values = scale * torch.randn(shape, generator=self.generator)
        return values.to(self.device, dtype or self.dtype).requires_grad_()

    def own(self, size: int) -> int:
        """Return this rank's part of a size that tensor parallelism divides."""
        return max(size // self.config.train.tp, 1)

    @property
    def recurrent(self) -> DeltaNet:
        """Return this rank's part of a recurrent layer. Under FSDP2, every rank runs all of its heads."""
        shape = self.model.recurrent
        assert shape
        if self.config.train.backend == "fsdp":
            return shape
        return replace(shape, key_heads=self.own(shape.key_heads), value_heads=self.own(shape.value_heads))

    def results(self, case: str, outputs: Sequence[Tensor], **inputs: Tensor | None) -> Results:
        """Return the outputs, and the inputs' gradients for random gradients of the outputs."""
        leaves = {name: tensor for name, tensor in inputs.items() if tensor is not None}
        grads = [self.normal(*output.shape, dtype=output.dtype).detach() for output in outputs]
        gradients = zip(leaves, torch.autograd.grad(outputs, list(leaves.values()), grads), strict=True)
        found = {f"{case}, output {index}": output.detach() for index, output in enumerate(outputs)}
        return found | {f"the gradient of {name} for {case}": gradient for name, gradient in gradients}


def head(ops: Ops, trial: Trial) -> Results:
    """Run two chunks of a padded vocabulary, of which the first spans two blocks.

    Triton compiles one kernel for widths that 16 divides and one for the others, so there is a chunk of each kind.
    """
    config, size, vocabulary = trial.config, min(trial.model.hidden, 256), 2403
    found: Results = {}
    sets = torch.rand(trial.rows, vocabulary, generator=trial.generator).topk(5).indices
    options: dict[str, Any] = {"temperature": 0.7, "vocabulary": vocabulary, "chunk": trial.rows * 2112}
    options["entropy_gradient"] = config.algorithm.trains_entropy
    for kept in [None, KeptSets.of(sets.tolist())][: 1 + config.rollout.cuts_distribution]:
        hidden, weight = trial.normal(trial.rows, size), trial.normal(vocabulary + 8, size, scale=2 * size**-0.5)
        rows = ops.token_stats(hidden, weight, sets[:, [0, 1, 0]].to(trial.device), None, kept, **options)
        found |= trial.results("statistics" + " with kept sets" * bool(kept), [rows], hidden=hidden, weight=weight)
    return found


def swiglu(ops: Ops, trial: Trial) -> Results:
    found: Results = {}
    for mlp in trial.model.distinct_mlps:
        routed = isinstance(mlp, Experts)
        size = mlp.ffn_hidden_size if routed else trial.own(mlp.ffn_hidden_size)
        both, weights = (
            trial.normal(trial.rows, 2 * size),
            trial.normal(trial.rows, dtype=torch.float32) if routed else None,
        )
        case = f"{'an expert' if routed else 'an MLP'} of {size}"
        found |= trial.results(case, [ops.swiglu(both, weights)], input=both, weights=weights)
    if trial.model.recurrent:
        both = trial.normal(trial.rows, 2 * trial.recurrent.channels[2])
        found |= trial.results("a recurrent layer's gate", [ops.swiglu(both)], input=both)
    return found


def attention(ops: Ops, trial: Trial) -> Results:
    """Run responses that share a prompt, and so have fewer queries than keys, beside a sequence of one token.

    The prompt is so long that with a window, a response sees nothing of its first tile of keys.
    """
    samples = [Sample(id, [0] * 470, [1] * length) for id, length in enumerate((300, 70))] + [Sample(2, [1], [1])]
    batch = collate(samples, lambda _: 1.0).to(trial.device)
    found: Results = {}
    for index, shape in enumerate(trial.model.distinct_attention):
        tokens, heads, kv_heads = len(batch.tokens), trial.own(shape.heads), trial.own(shape.kv_heads)
        query, key = (trial.normal(tokens, count, shape.head_size) for count in (heads, kv_heads))
        value = trial.normal(tokens, kv_heads, shape.latent.value_size if shape.latent else shape.head_size)
        sinks, window = trial.normal(heads) if shape.sinks else None, shape.window and min(shape.window, 200)
        output = ops.attend(query, key, value, batch, shape.head_size**-0.5, window, sinks)
        found |= trial.results(f"attention {index}", [output], query=query, key=key, value=value, sinks=sinks)
    return found


def permutation(ops: Ops, trial: Trial) -> Results:
    """Sum rows into targets of which one gets none, and regroup runs of which one is empty."""
    rows, part = trial.normal(trial.rows, trial.model.hidden), trial.rows // 9
    sizes = torch.tensor([[2 * part, 0, 3 * part], [part, trial.rows - 7 * part, part]])
    index = (torch.randperm(trial.rows, generator=trial.generator) % 5).to(trial.device)
    found = trial.results("sums", [ops.sum_rows(rows, index, 6)], rows=rows)
    found["float32 sums"] = ops.sum_by_index(rows.detach(), index, 6, torch.float32)
    return found | trial.results("regrouping", [move(rows) for move in ops.regrouping(sizes, trial.device)], rows=rows)


def accumulation(ops: Ops, trial: Trial) -> Results:
    found: Results = {}
    for tokens in (1, trial.rows):  # a padding batch has one token
        found[f"the sum over {tokens} token(s)"] = total = trial.normal(96, 128, dtype=torch.float32).detach()
        ops.add_product(total, trial.normal(tokens, 96).detach().T, trial.normal(tokens, 128).detach())
    return found


def rope(ops: Ops, trial: Trial) -> Results:
    model = trial.model
    found: Results = {}
    for index, shape in enumerate(each for each in model.distinct_attention if not each.latent):
        counts = [trial.own(count) for count in (shape.heads, shape.kv_heads, shape.kv_heads)]
        positions = 7 * torch.arange(trial.rows, device=trial.device)
        rotation = Rotation(shape.rope, frequencies(shape.rope).to(trial.device), positions, trial.dtype)
        heads, weights, norms = trial.normal(trial.rows, sum(counts), shape.head_size, scale=3), {}, None
        if shape.qk_norm:
            weights = {name: trial.normal(shape.head_size) for name in ("q_norm", "k_norm")}
            norms = HeadNorms(weights["q_norm"], weights["k_norm"], model.norm_epsilon, model.zero_centred_norms)
        outputs = ops.rotated_heads(heads, counts, rotation, norms)
        found |= trial.results(f"attention {index}", outputs, heads=heads, **weights)
    return found


def norm(ops: Ops, trial: Trial) -> Results:
    model = trial.model
    found: Results = {}
    cases = [("a norm", 1, model.hidden), ("a norm and its residual", 2, model.hidden)]
    for latent in filter(None, (shape.latent for shape in model.distinct_attention)):
        cases += [("the queries' norm", 1, latent.query_rank), ("the keys' norm", 1, latent.key_rank)]
    for case, used, size in cases:
        hidden, weight = trial.normal(trial.rows, 1, size, scale=3), trial.normal(size)
        outputs = ops.norm_and_residual(hidden, weight, model.norm_epsilon, model.zero_centred_norms)
        found |= trial.results(case, outputs[:used], hidden=hidden, weight=weight)
    if model.recurrent:  # this one is never zero-centred
        heads, size = trial.recurrent.value_heads, trial.recurrent.value_size
        hidden, weight = trial.normal(trial.rows, heads, size, scale=3), trial.normal(size)
        normed, _ = ops.norm_and_residual(hidden, weight, model.norm_epsilon, False)
        found |= trial.results("the value heads' norm", [normed], hidden=hidden, weight=weight)
    return found


def convolution(ops: Ops, trial: Trial) -> Results:
    channels, width = sum(trial.recurrent.channels), trial.recurrent.convolution
    inputs, weight = trial.normal(3 * trial.rows, channels), trial.normal(channels, width)
    return trial.results("the convolution", [ops.convolve(inputs, weight)], inputs=inputs, weight=weight)


def delta_rule(ops: Ops, trial: Trial) -> Results:
    """Run sequences that start from zero and sequences that start from a state, from one token to many chunks long."""
    shape = trial.recurrent
    heads, sizes = shape.value_heads, (shape.key_size, shape.value_size)
    found: Results = {}
    for case, lengths in (("openings", (30 * trial.rows, 1)), ("continuations", (trial.rows, 7 * trial.rows))):
        tokens, sequences = sum(lengths), Sequences(lengths, offsets(lengths).to(trial.device))
        query, key = (trial.normal(tokens, shape.key_heads, shape.key_size) for _ in "qk")
        value = trial.normal(tokens, heads, shape.value_size)
        shares = torch.rand(2, tokens, heads, generator=trial.generator).to(trial.device)
        # The first head remembers hundreds of tokens, and the last one only a few.
        decay = (-shares[0] * torch.logspace(-2, 0, heads, device=trial.device)).requires_grad_()
        rate, states = shares[1].to(trial.dtype).requires_grad_(), None
        if case == "continuations":
            states = trial.normal(len(lengths), heads, *sizes, scale=0.3, dtype=torch.float32)
        output, last = ops.delta_rule(query, key, value, decay, rate, sequences, states)
        inputs = {"query": query, "key": key, "value": value, "decay": decay, "rate": rate, "states": states}
        # At its own size, the gradient that comes from the last states would hide the one from the output.
        found |= trial.results(case, [output, last / shape.key_size**0.5], **inputs)
    return found
