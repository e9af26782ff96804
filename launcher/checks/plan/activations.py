"""Estimates the trainer's activation memory, by counting the tensors that the code in `trainer/backends` makes.

The peak is what the layers save for the backward pass, plus the temporary tensors of the most demanding operation. It
assumes that experts are evenly loaded, and that prompts are shared in the way that needs the most memory. In half
precision it counts for the fused kernels that the settings leave on.
"""

from collections import Counter

from launcher.checks.plan import mixers, tower
from launcher.checks.plan.micro_batch import MicroBatch, Part
from trainer.config import Config
from trainer.config.budgets import CHUNK_LOGITS
from trainer.models import Architecture
from trainer.models.architecture import DenseMlp, Experts, Layer
from trainer.models.parallel import TrainLayout


def peak(
    config: Config,
    model: Architecture,
    layout: TrainLayout,
    stage: int,
    tokens: int,
    itemsize: int,
    image_share: float = 0,
) -> int:
    """Return the peak bytes of a forward and backward pass on one rank of a stage, for micro-batches of `tokens`."""
    batch = MicroBatch(config, model, layout, tokens, itemsize)
    layers = Counter(model.layers[index] for index in layout.layers(stage))
    parts = {layer: _parts(batch, layer) for layer in layers}
    recompute = config.train.recompute  # then only each layer's input is kept, and one layer at a time is run again
    kept = sum(n * (batch.hidden if recompute else sum(part.kept for part in parts[k])) for k, n in layers.items())
    # By the time of the mixer's backward pass, that of the layer's MLP has freed what it kept.
    extras = [
        recompute * (mixer.kept + mlp.kept) + max(mlp.training, mixer.training - mlp.kept) + 3 * batch.hidden
        for mixer, mlp in parts.values()
    ]
    if stage == layout.pp - 1:
        extras.append(_head(batch, training=True))
    if stage == 0:  # the tower's and the embedding's gradients come last, when the layers hold nothing any more
        seeing = tower.activations(batch, image_share)
        extras.append(seeing.training - kept)
        kept += seeing.kept
        extras.append(batch.table_gradient + 2 * batch.hidden - kept)
    # A stage starts a micro-batch for each stage after it before the first comes back.
    return int((kept + batch.hidden) * (layout.pp - stage) + max(extras) + batch.gathered)


def forward_peak(
    config: Config,
    model: Architecture,
    layout: TrainLayout,
    stage: int,
    tokens: int,
    itemsize: int,
    image_share: float = 0,
) -> int:
    """Return the peak bytes of a pass without gradients, in which nothing is saved from one layer to the next."""
    batch = MicroBatch(config, model, layout, tokens, itemsize)
    layers = {model.layers[index] for index in layout.layers(stage)}
    parts = [part for layer in layers for part in _parts(batch, layer)]
    extras = [part.forward + 3 * batch.hidden for part in parts]
    if stage == 0:
        extras = [tower.activations(batch, image_share).forward, max(extras) + tower.added(batch)]
    if stage == layout.pp - 1:
        extras.append(_head(batch, training=False))
    return int(batch.hidden + max(extras) + batch.gathered)


def _parts(batch: MicroBatch, layer: Layer) -> tuple[Part, Part]:
    return mixers.of(layer.mixer).activations(batch), _mlp(batch, layer.mlp)


def _mlp(batch: MicroBatch, mlp: DenseMlp | Experts) -> Part:
    return _experts(batch, mlp) if isinstance(mlp, Experts) else _dense(batch, mlp)


def _dense(batch: MicroBatch, mlp: DenseMlp) -> Part:
    # It saves the gate, the value and their product. transformers' MLP also saves the activation.
    inner = batch.tokens * mlp.ffn_hidden_size / batch.layout.tp * batch.itemsize
    weight_gradient = batch.trained * 2 * mlp.ffn_hidden_size / batch.layout.tp * batch.model.hidden * batch.itemsize
    # The backward pass makes the gradients of both factors. Our plain one first computes the activation and
    # the product again.
    fused = batch.fused("swiglu") and batch.model.activation == "silu"
    temporaries = (2 if batch.fsdp or fused else 4) * inner
    return Part(batch.norms + (3 + batch.fsdp) * inner, max(temporaries, weight_gradient), (4 - fused) * inner)


def _experts(batch: MicroBatch, experts: Experts) -> Part:
    model, itemsize, clamped = batch.model, batch.itemsize, experts.activation is not None
    # A row is one token's copy for one of its experts.
    rows, inner = (
        batch.own_tokens * experts.top_k * size * itemsize for size in (model.hidden, experts.ffn_hidden_size)
    )
    # The router works in float32, and keeps its input only if it is trained.
    router_input = model.hidden * (itemsize < 4 and batch.trained and not batch.config.train.freeze_router)
    router = batch.own_tokens * (router_input + 4 * experts.num_experts) * 4
    shared = 5 * batch.tokens * experts.shared_ffn_hidden_size / batch.layout.tp * itemsize
    shared += experts.shared_gate * batch.hidden  # the gate's gradient needs their output
    # The experts save their rows, the gate, the value, the weighted product and, unless fused, the product. A
    # clamped activation has more steps. Experts with a bias, and all experts in transformers, weight their outputs
    # and so save them.
    weights_outputs = experts.expert_bias or batch.fsdp
    kept = rows + (7 if clamped else 4 - batch.fused("swiglu")) * inner + weights_outputs * rows
    # Beside what they keep, the experts' rows are alive in the forms in which they are sent and received.
    if batch.fsdp or batch.config.train.dispatcher == "allgather":
        sent = 0.0
        # Between ranks, the outputs are summed in float32, for the tokens of all ranks. The plain sum first
        # copies them.
        copied = rows * (not batch.fused("permutation"))
        combined = rows + (batch.layout.ep > 1) * (copied + batch.layout.ep * batch.hidden) * 4 / itemsize
    else:
        sent = rows * (2 if batch.layout.ep > 1 else 1)
        combined = sent + 2 * rows  # the outputs, in the experts' order and in the senders'
    # The outputs are made beside the activation. Weighting them takes a float32 copy, and an adapter two more.
    outputs = rows * (1 + (4 / itemsize + 1) * weights_outputs + 2 * (not batch.trained))
    matrices = (
        batch.trained * experts.num_experts / batch.layout.ep * 2 * experts.ffn_hidden_size * model.hidden * itemsize
    )
    training = max(sent + outputs, combined, matrices + rows - 2 * inner)
    forward = max(sent + rows + outputs + (4 if clamped else 3) * inner, combined + bool(sent) * rows)
    return Part(batch.norms + router + shared + kept, training, forward)


def _head(batch: MicroBatch, training: bool) -> float:
    """Return the head's peak. A chunk of logits exists in float32, three times unless it is fused."""
    chunk = min(batch.tokens * batch.vocabulary, batch.config.train.chunk_logits or CHUNK_LOGITS)
    targets = batch.tokens * batch.model.hidden * batch.itemsize
    if batch.fused("head"):
        logits = chunk * (4 + batch.config.rollout.cuts_distribution)
        # Megatron gets a placeholder for the head's gradient at the end, unless the stage also has its embedding.
        placeholder = batch.table_gradient * (not batch.model.tied or batch.layout.pp > 1)
        backward = max(logits + chunk * batch.itemsize + batch.fsdp * batch.table_gradient, placeholder)
        # The targets' gradient is summed in float32.
        return batch.hidden + targets + (backward + targets * 4 / batch.itemsize if training else logits)
    backward = batch.table_gradient + chunk * batch.itemsize + targets
    return batch.hidden + targets + max(12 * chunk, training * backward)
