"""Estimates the GPU memory that vLLM needs on one rank, in addition to its weights and its KV cache."""

from launcher.checks.plan import mixers
from launcher.config.settings import Training
from trainer.config.budgets import engine_batch
from trainer.models import Architecture, adapters
from trainer.models.parallel import RolloutLayout

ITEMSIZE = 2  # bfloat16
GRAPHS = 3 * 2**29  # CUDA graphs and kernels' own buffers. It is assumed, and not measured on a GPU
LOGIT_COPIES = 3  # in float32: as computed, after the temperature, and as log-probs


def work(settings: Training, model: Architecture, layout: RolloutLayout) -> int:
    """Return the bytes that a full step needs: its activations and logits, the kernels' workspaces and the graphs."""
    longest = settings.longest(model.max_positions)
    tokens, sequences = engine_batch(settings, layout.replicas, longest)
    width = model.dense_ffn_hidden_size or (model.experts.shared_ffn_hidden_size if model.experts else 0)
    activations = ITEMSIZE * tokens * (4 * model.hidden + 3 * width // layout.tp)
    logits = 4 * LOGIT_COPIES * sequences * model.vocabulary
    shapes = {layer.mixer for layer in model.layers}
    mixing = ITEMSIZE * max(mixers.of(shape).engine_workspace(layout.tp, tokens, longest) for shape in shapes)
    return GRAPHS + activations + logits + expert_workspace(model, layout, tokens) + mixing


def expert_workspace(model: Architecture, layout: RolloutLayout, tokens: int) -> int:
    """Return the bytes of the two buffers of vLLM's Triton experts, with a row for each token and chosen expert."""
    if not model.experts:
        return 0
    width = model.experts.ffn_hidden_size // (1 if layout.ep > 1 else layout.tp)
    return ITEMSIZE * tokens * model.experts.top_k * (max(width, model.hidden) + max(2 * width, model.hidden))


def adapter_bytes(settings: Training, model: Architecture, tp: int, itemsize: int) -> int:
    """Return the bytes of a tensor-parallel rank's share of the LoRA adapters that vLLM applies itself."""
    if not (factors := adapters.factors(adapters.for_engine(model, settings, itemsize))):
        return 0
    numbers = sum(factor.tensor_share_size(tp) for factor in factors)
    return itemsize * numbers * adapters.engine_rank(settings.lora) // settings.lora.rank
