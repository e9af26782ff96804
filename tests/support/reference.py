"""What transformers and a loss written out by hand say. It shares no code with the trainer."""

import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText


def load(folder, weights=None):
    options = {"dtype": torch.float64, "attn_implementation": "eager", "experts_implementation": "eager"}
    wrapped = "vision_config" in json.loads(Path(folder, "config.json").read_text())
    model = (AutoModelForImageTextToText if wrapped else AutoModelForCausalLM).from_pretrained(folder, **options)
    with torch.no_grad():
        for name, tensor in as_published(model, dict(model.named_parameters())).items() if weights else ():
            if name in weights or not name.startswith("visual."):  # a run without images may have no tower
                tensor.copy_(torch.as_tensor(weights[name]))
    return model


def as_published(model, tensors):
    """Views of the text model's tensors under the checkpoint's names. transformers stacks experts as it loads them."""
    views = {}
    for name, tensor in tensors.items():
        name = name.replace("model.language_model.", "model.").replace("model.visual.", "visual.")
        experts, _, matrix = name.rpartition(".")
        if experts.endswith(".experts") and model.config.model_type != "gpt_oss":
            for index, each in enumerate(tensor):
                parts = matrix.split("_")[:-1]
                for part, view in zip(parts, each.chunk(len(parts)), strict=True):
                    views[f"{experts}.{index}.{part}_proj.weight"] = view
        elif "vision_tower" not in name and "multi_modal" not in name:
            views[name] = tensor
    return views


def gradients(model):
    return as_published(model, {name: p.grad for name, p in model.named_parameters() if p.grad is not None})


def with_images(model, tokens, images):
    """The logits. transformers would take a sampled image token for a part of an image, so it is handed embeddings."""
    covered = torch.zeros_like(tokens)
    for image in images:
        covered[0, image.start : image.start + image.height * image.width] = 1
    grids = torch.tensor([[1, 2 * image.height, 2 * image.width] for image in images])
    pixels = torch.cat([torch.as_tensor(image.pixels) for image in images])
    model = model.get_base_model() if hasattr(model, "peft_config") else model
    seen = model.model.get_image_features(pixels, grids)
    features, deep = torch.cat(seen.pooler_output), {}
    if getattr(seen, "deepstack_features", None):
        deep = {
            "visual_pos_masks": covered.bool(),
            "deepstack_visual_embeds": [*map(torch.cat, seen.deepstack_features)],
        }
    embedded = model.get_input_embeddings()(tokens).masked_scatter(covered.bool()[..., None], features)
    positions, _ = model.model.get_rope_index(tokens, covered, grids)
    inputs = {"inputs_embeds": embedded, "position_ids": positions, "attention_mask": torch.ones_like(tokens)}
    return model.lm_head(model.model.language_model(**inputs, **deep).last_hidden_state)


def distributions(model, sample, temperature):
    """[response tokens, vocabulary] log-probs."""
    tokens = torch.tensor([sample.prompt + sample.response])
    logits = (with_images(model, tokens, sample.images) if sample.images else model(tokens).logits)[0]
    return (logits[len(sample.prompt) - 1 : -1] / temperature).log_softmax(-1)


def logprobs(model, sample, temperature):
    return distributions(model, sample, temperature)[range(len(sample.response)), sample.response]


def loss(model, old_model, base_model, samples, advantages, temperature, clip, kl_coef):
    """The formula in docs/algorithms.md, and the share of tokens that it clips."""
    total, clipped = 0, 0
    for sample, advantage in zip(samples, advantages, strict=True):
        new = logprobs(model, sample, temperature)
        with torch.no_grad():
            old, base = logprobs(old_model, sample, temperature), logprobs(base_model, sample, temperature)
        ratio = torch.exp(new - old)
        gain = torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)
        total = total + (-gain + kl_coef * (torch.exp(base - new) - (base - new) - 1)).sum()
        clipped += int((gain < ratio * advantage).sum())
    tokens = sum(len(sample.response) for sample in samples)
    return total / tokens, clipped / tokens


def relative_error(found, expected):
    """An expert that no token chose has a gradient of exactly zero."""
    return float((torch.as_tensor(found).double() - expected).norm() / expected.norm().clamp(min=1e-30))
