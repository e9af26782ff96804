"""Estimates the GPU memory that vLLM needs on one rank, in addition to its weights and its KV cache."""

from launcher.config.settings import Training
from trainer.config.budgets import engine_batch
from trainer.models import Architecture, adapters
from trainer.models.architecture import Attention
from trainer.models.parallel import RolloutLayout

ITEMSIZE = 2  # bfloat16
GRAPHS = 3 * 2**29  # CUDA graphs and kernels' own buffers. It is assumed, and not measured on a GPU
LOGIT_COPIES = 3  # in float32: as computed, after the temperature, and as log-probs
LATENT_CHUNK_TOKENS = 64 * 1024  # the most cached tokens that latent attention expands at a time


def work(settings: Training, model: Architecture, layout: RolloutLayout) -> int:
    """Return the bytes that a full step needs: its activations and logits, the kernels' workspaces and the graphs."""
    longest = settings.longest(model.max_positions)
    tokens, sequences = engine_batch(settings, layout.replicas, longest)
    width = model.dense_ffn_hidden_size or (model.experts.shared_ffn_hidden_size if model.experts else 0)
    activations = ITEMSIZE * tokens * (4 * model.hidden + 3 * width // layout.tp)
    logits = 4 * LOGIT_COPIES * sequences * model.vocabulary
    latent = max(_latent(attention, layout, longest) for attention in model.distinct_attention)
    return GRAPHS + activations + logits + expert_workspace(model, layout, tokens) + latent


def expert_workspace(model: Architecture, layout: RolloutLayout, tokens: int) -> int:
    """Return the bytes of the two buffers of vLLM's Triton experts, with a row for each token and chosen expert."""
    if not model.experts:
        return 0
    width = model.experts.ffn_hidden_size // (1 if layout.ep > 1 else layout.tp)
    return ITEMSIZE * tokens * model.experts.top_k * (max(width, model.hidden) + max(2 * width, model.hidden))


def _latent(attention: Attention, layout: RolloutLayout, longest: int) -> int:
    """Return the bytes in which latent attention expands a chunk of its cache to keys and values during prefill."""
    if not attention.latent:
        return 0
    head = 2 * attention.head_size - attention.rope.size + attention.latent.value_size
    token = attention.latent.key_rank + attention.rope.size + attention.heads // layout.tp * head
    return ITEMSIZE * min(8 * longest, LATENT_CHUNK_TOKENS) * token


def adapter_bytes(settings: Training, model: Architecture, tp: int, itemsize: int) -> int:
    """Return the bytes of a tensor-parallel rank's share of the LoRA adapters that vLLM applies itself."""
    if not (factors := adapters.factors(adapters.for_engine(model, settings, itemsize))):
        return 0
    numbers = sum(factor.tensor_share_size(tp) for factor in factors)
    return itemsize * numbers * adapters.engine_rank(settings.lora) // settings.lora.rank
