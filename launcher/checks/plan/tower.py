"""Counts the activations of the vision tower in `trainer/backends/tower.py`, which is on the first pipeline stage."""

from launcher.checks.plan.micro_batch import MicroBatch, Part, longest_prompt


def added(batch: MicroBatch) -> float:
    """Return the bytes of the features that the first layers add to their outputs, which stay for the whole pass."""
    tower = batch.model.tower
    return (len(tower.deepstack) + 1) * batch.hidden if tower and tower.deepstack else 0


def activations(batch: MicroBatch, image_share: float) -> Part:
    """Return the tower's bytes, if `image_share` of the micro-batch's tokens stand for images."""
    config, model, layout, tower = batch.config, batch.model, batch.layout, batch.model.tower
    if not tower:
        return Part(0, 0, 0)
    # Each context-parallel rank encodes all images. Megatron's tensor-parallel ranks split them, but only as wholes.
    images = image_share * batch.tokens * layout.cp
    own = max(images / (1 if batch.fsdp else layout.tp), min(images, longest_prompt(config, model)))
    widths = (tower.hidden, tower.width, 3 * tower.frames * tower.patch**2)
    hidden, inner, pixels = (own * tower.merge**2 * width * batch.itemsize for width in widths)
    # The result has a row for every token. It is made twice.
    placed = 2 * (len(tower.deepstack) + 1) * batch.tokens * model.hidden * batch.itemsize
    features = added(batch)
    forward = max(pixels + 7 * hidden + (3 if tower.gated else 2) * inner, placed)
    if not batch.trained or config.train.freeze_vision:
        return Part(features, forward, forward)
    block = 8 * hidden + (4 if tower.gated else 2) * inner
    mergers = (len(tower.deepstack) + 1) * 4 * hidden
    kept = pixels + tower.layers * (hidden if config.train.recompute else block) + mergers
    return Part(features + kept, config.train.recompute * block + 2 * inner + features, forward)
