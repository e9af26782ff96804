"""Sums, logits and gradients that bfloat16 or a GPU's kernels could spoil, against float64 references."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.bare import each_case
from trainer.batch.packed import collate
from trainer.batch.samples import Sample

aten = torch.ops.aten
HALF = {"model.dtype": "bfloat16"}


def drawn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16()


def rounded_more_than_once(found, exact):
    """Return the share of values that are further from the exact one than its nearest bfloat16 value is.

    An exact value halfway between two has both for its nearest, and kernels differ in which of them they take.
    """
    return ((found.double() - exact).abs() > (exact.bfloat16().double() - exact).abs()).float().mean().item()


class LikeAGpu(TorchDispatchMode):
    """Gives some CPU kernels the faults of CUDA's."""

    def __init__(self):
        super().__init__()
        self.dirtied = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, kwargs = operator.overloadpacket.__name__.rstrip("_"), kwargs or {}
        if name in ("index_add", "scatter_add") and args[0].dtype == torch.bfloat16:
            # Atomics round after each addition.
            result, axis, index, values = args
            result = result if operator._schema.is_mutable else result.clone()
            for at in range(values.shape[axis]):
                own = index.narrow(0 if name == "index_add" else axis, at, 1)
                result.copy_(getattr(result, name)(axis, own, values.narrow(axis, at, 1)))
            return result
        result = operator(*args, **kwargs)
        if name == "_grouped_mm" and result.ndim == 3:  # the matrices' gradient, where a kernel may skip a group
            empty = args[2].diff(prepend=args[2].new_zeros(1)) == 0
            result[empty] = torch.nan
            self.dirtied += int(empty.sum())
        return result


def dispatch_and_combine(bare):
    """Return the shares of the MoE layer's output and input gradient that are not the exact sums, rounded once.

    The real layer and dispatcher run around experts that only scale each row by a number of their own.
    """
    from megatron.core.transformer.moe.moe_layer import MoELayer

    layer = next(module for module in bare.policy._model.modules() if isinstance(module, MoELayer))
    tokens, rank, shape = 40, bare.world.rank, bare.base.architecture.experts
    hidden, gradient = (drawn(tokens, 1, layer.config.hidden_size, seed=2 * rank + n) for n in range(2))
    scales, chosen = drawn(shape.num_experts), drawn(tokens, shape.num_experts, seed=9 + rank).topk(shape.top_k).indices
    routing = torch.zeros(tokens, shape.num_experts, dtype=torch.bool).scatter_(1, chosen, True)
    own = scales[layer.local_expert_indices]
    layer.router.forward = lambda *args, **kwargs: (routing.float(), routing)
    layer.experts.forward = lambda rows, counts, _: (rows * own.repeat_interleave(counts)[:, None], None)
    with LikeAGpu():
        output, _ = layer(hidden.requires_grad_())
        output.backward(gradient)
    exact = [(each * scales[chosen][..., None]).double().sum(1, keepdim=True) for each in (hidden, gradient)]
    return [rounded_more_than_once(found, sums) for found, sums in zip((output, hidden.grad), exact, strict=True)]


def test_each_dispatcher_sums_a_tokens_experts_in_float32_forward_and_backward(tiny_model, tmp_path):
    common = HALF | {"model.path": tiny_model("qwen3_moe", num_experts_per_tok=6)}
    cases = [common | {"train.dispatcher": kind, "train.ep": ep} for kind in ("alltoall", "allgather") for ep in (1, 2)]
    for case, ranks in zip(cases, each_case(tmp_path, 2, dispatch_and_combine, cases), strict=True):
        # float32 itself rounds, which in rare cases decides the rounding to bfloat16.
        assert max(share for shares in ranks for share in shares) < 0.002, case


@pytest.mark.parametrize("taken", [0, 300])
def test_rows_are_gathered_and_summed_with_one_rounding(taken):
    from trainer.backends.ops.indexing import gather_rows, sum_rows

    index = torch.randint(1, 6, (taken,), generator=torch.Generator().manual_seed(0))  # the end rows are never taken
    few, many = drawn(7, 2, 8).requires_grad_(), drawn(taken, 2, 8, seed=1).requires_grad_()
    exact = torch.zeros(7, 2, 8, dtype=torch.float64).index_add(0, index, many.double())
    with LikeAGpu():
        gathered, summed = gather_rows(few, index), sum_rows(many, index, 7)
        torch.autograd.backward([gathered, summed], [many.detach(), few.detach()])
    assert gathered.equal(few[index]) and many.grad.equal(few[index])
    assert rounded_more_than_once(summed, exact) == rounded_more_than_once(few.grad, exact) == 0


def gradients_of_one_token(bare):
    """Return how many groups were dirtied, and whether the gradients equal those of a kernel that leaves zeros."""
    samples, found = [Sample(0, [5], [6], [0.0], False, advantage=1.0)], []
    if bare.policy.adapters:  # a step away from zero, so that both factors have a gradient
        bare.learner.update(samples, 1e-2)
    mode = LikeAGpu()
    for context in (mode, torch.enable_grad()):
        with context:
            sums = bare.learner.update(samples, 0.0)
        found.append((sums["grad_norm"], [view.clone() for kind, _, view in bare.policy.state() if kind == "exp_avg"]))
    (norm, dirty), (clean_norm, clean) = found
    return mode.dirtied, norm, clean_norm, all(one.equal(other) for one, other in zip(dirty, clean, strict=True))


def test_experts_without_tokens_get_zero_gradients_whatever_grouped_mm_leaves(tiny_model, tmp_path):
    kinds = [{}, {"lora.rank": 3}, {"train.backend": "fsdp"}]
    cases = [
        kind | {"model.path": tiny_model(family), "train.betas": [0, 0.9]}  # so Adam's first moment is the gradient
        for family in ("qwen3_moe", "gpt_oss")
        for kind in kinds
    ]
    for case, (result,) in zip(cases, each_case(tmp_path, 1, gradients_of_one_token, cases), strict=True):
        dirtied, norm, clean_norm, equal = result
        assert dirtied > 0 and norm == clean_norm > 0 and equal, case


def logprob_errors(bare):
    """Return how far log-probs and a teacher's logits are from float64's, given the same bfloat16 hidden states."""
    policy, seen = bare.policy, []
    if bare.config.train.backend == "fsdp":
        model = policy._model.model
        norm, weight = model.model.norm, policy.local.get("lm_head.weight", policy.local["model.embed_tokens.weight"])
        cap = getattr(model.config, "final_logit_softcapping", None)
    else:
        norm, weight, cap = policy._model.decoder.final_layernorm, policy._model.output_layer.weight.data, None
    weight.copy_(2 * drawn(*weight.shape))  # for large logits, as a trained model has
    norm.register_forward_hook(lambda module, inputs, output: seen.append(output.flatten(0, 1)))
    batch = collate([Sample(0, [4, 5], list(range(6, 36)), None, False)], lambda _: 1.0)
    (logprobs,), (top_k_logits,) = policy.logprobs([batch]), policy.top_k_logits([batch], 4, len(weight))
    logits = F.linear(seen[0][1:].double(), weight.double())
    logits = cap * (logits / cap).tanh() if cap else logits
    expected = logits.log_softmax(-1).gather(1, batch.targets[:, None])[:, 0]
    errors = (logprobs - expected, top_k_logits[:, 1] - logits.topk(4).values)
    return logits.max().item(), max(error.abs().max().item() for error in errors)


def test_logits_are_never_rounded_to_bfloat16_for_the_policy_or_a_teacher(tiny_model, tmp_path):
    fsdp = {"train.backend": "fsdp"}
    kinds = [("qwen3", {}), ("qwen3", fsdp), ("gemma2", fsdp)]  # Gemma 2 caps its logits, so they are made whole
    cases = [HALF | changes | {"model.path": tiny_model(family)} for family, changes in kinds]
    for case, ((highest, error),) in zip(cases, each_case(tmp_path, 1, logprob_errors, cases), strict=True):
        assert highest > 2 and error < 1e-4, case  # bfloat16 rounds a logit above 2 by up to 0.008


def bytes_kept_by_attention(bare):
    """Return the bytes that a forward pass keeps for 8 answers to one prompt, and for one sample of as many tokens."""
    kept = []
    for answers, length in ((8, 4), (1, 25)):
        samples = [Sample(n, [4] * 60, [5 + n] * length, None, False) for n in range(answers)]
        storages = {}

        def note(tensor, storages=storages):
            if tensor.is_floating_point():
                storages[tensor.untyped_storage()._cdata] = tensor.untyped_storage().nbytes()
            return tensor

        def loss(stats, batch):
            return stats.logprobs.sum(), {}

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            bare.policy.run([collate(samples, lambda _: 1.0)], loss, True)
        kept.append(sum(storages.values()))
    return kept


def test_a_shared_prompts_keys_and_values_are_kept_once(tiny_model, tmp_path):
    kinds = [("qwen3", {}), ("deepseek_v3", {}), ("gpt_oss", {}), ("qwen3", {"train.backend": "fsdp"})]
    cases = [changes | {"model.path": tiny_model(family)} for family, changes in kinds]
    for case, ((shared, alone),) in zip(cases, each_case(tmp_path, 1, bytes_kept_by_attention, cases), strict=True):
        assert shared == pytest.approx(alone, rel=0.01), case
