"""`python -m tests.support.fake_step FOLDER`: run one update of each case on fake CUDA tensors, and measure it.

It reads the cases from `cases.json` in the folder, and writes `results.json` there.
"""

import functools
import gc
import importlib
import json
import os
import sys
import time
import types
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from launcher.checks.plan import activations, memory
from launcher.checks.plan.sizes import Sizes
from tests.support import fake_cuda
from tests.support.harness import merged
from trainer import algorithms, backends, models
from trainer.backends import kernels
from trainer.batch import packing
from trainer.batch.packed import collate
from trainer.batch.samples import Image, Sample
from trainer.config import Config
from trainer.core import schema
from trainer.learner.objective import micro_batch_loss
from trainer.models.parallel import TrainLayout


def micro_batch(model, prompts, prompt, answers, length, budget, side=4):
    """Return a micro-batch of this many prompts, each with `answers` answers. It must be one that packing allows.

    If the model has a vision tower, each prompt has an image of `side` x `side` tokens.
    """
    images, zeros = (), [0.0] * length
    if tower := model.tower:
        pixels = np.zeros((side**2 * tower.merge**2, 3 * tower.frames * tower.patch**2), np.float32)
        images = (Image(1, side, side, "0", pixels),)
    samples = [
        Sample(id, [id // answers] * prompt, [1] * length, zeros, False, zeros, zeros, 1.0, images=images)
        for id in range(prompts * answers)
    ]
    sizes = [packing.Size(sample.id, sample.prompt[0], prompt, len(sample)) for sample in samples]
    assert sum(bundle.tokens for bundle in packing.bundle(sizes, 1, budget)) <= budget
    return collate(samples, lambda _: 1.0)


def all_alike(gathered, own, group=None):
    gathered[:] = [own] * len(gathered)


def build(device, case, folder):
    """Return a case's settings, and one rank's policy. Its kernels are not checked, since nothing has values."""
    config = schema.validate(Config, merged({"model": {"path": "none"}, "data": {"train": "none"}}, case["settings"]))
    (folder / "config.json").write_text(json.dumps(case["model"]))
    model = models.describe(folder / "config.json", "none", images=config.model.sees)
    layout = TrainLayout.of(config, model, case["gpus"])
    stored = types.SimpleNamespace(read=lambda region: torch.empty(region.shape, dtype=device.dtype, device="cuda"))
    base = types.SimpleNamespace(architecture=model, stored=stored, folder=folder, setting="model.path=none")
    ops = kernels.loaded(kernels.wanted(config, model, device), device)
    with mock.patch.object(dist, "all_gather_object", all_alike):
        return config, backends.policy(config, base, layout, device, lambda: None, ops)


def update(gpu, device, case, folder):
    """Build one rank, run a pass without gradients and an update, and return their bytes beside the plan's."""
    before = gpu.held
    config, policy = build(device, case, folder)
    model, layout = policy.architecture, policy.layout
    gc.collect()
    state, tokens = gpu.held, device.micro_batch_tokens * layout.cp
    side = case.get("image_side", 0)  # the plan is not told of the small image that is the default
    images = side**2 / tokens

    def run(prompts, micro_batches, train):
        batch = micro_batch(model, prompts, *case["samples"], prompts * tokens, side or 4)
        gpu.shape_from_neighbour = (-(-len(batch.tokens) // (layout.tp * layout.cp)), 1, model.hidden)
        gpu.peak, gpu.waits = gpu.held, 0
        policy.run(
            [batch] * micro_batches,
            functools.partial(micro_batch_loss, loss=algorithms.from_config(config).loss),
            train,
        )

    sizes, stage = (
        Sizes(model, config.lora, config.train.freeze_router, config.train.freeze_vision),
        layout.stage(case["rank"]),
    )
    measured = {"state": state - before}
    planned = {"state": sum(memory.state(config, sizes, layout, stage, 2).values())}
    if case["forward"]:
        run(2, 1, train=False)  # by default such a pass takes twice the tokens
        measured["forward"] = gpu.peak - state
        planned["forward"] = activations.forward_peak(config, model, layout, stage, 2 * tokens, 2, images)
    # Under FSDP2 the second micro-batch finds the gradients of the first.
    run(1, 2 if config.train.backend == "fsdp" else layout.pp, train=True)
    waits = gpu.waits
    policy.step(1e-6)
    measured["training"] = gpu.peak - state
    planned["training"] = memory.work(config, sizes, layout, stage, tokens, 2, images)
    return {"measured": measured, "planned": planned, "waits": waits}


def mistakes(gpu):
    """Make each mistake that the fake GPU is there to find, and return what it says of them."""
    rows, index = torch.ones(4, 8, dtype=torch.bfloat16, device="cuda"), torch.zeros(4, dtype=torch.long, device="cuda")
    rows.requires_grad_().index_select(0, index).sum().backward()
    rows[index].sum().backward()
    dist.all_reduce(torch.ones(1))
    try:
        rows + torch.ones(8)
    except RuntimeError as error:
        gpu.faults.add(str(error))
    return {}


def main(folder):
    gpu, device = fake_cuda.install()
    from megatron.core import parallel_state

    cases, results = json.loads((folder / "cases.json").read_text()), {}
    for name, case in cases.items():
        fsdp = case.get("settings", {}).get("train.backend") == "fsdp"
        importlib.import_module(
            "trainer.backends.fsdp.policy" if fsdp else "trainer.backends.megatron.policy"
        )  # slow under the mode
        dist.init_process_group("fake", store=FakeStore(), rank=case["rank"], world_size=case["gpus"])
        with gpu:
            result = update(gpu, device, case, folder) if "model" in case else mistakes(gpu)
        results[name] = result | {"faults": sorted(gpu.faults)}
        print(name, results[name], f"after {time.process_time():.0f} s of CPU time", flush=True)
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()
        gpu.faults.clear()
        gc.collect()
    (folder / "results.json").write_text(json.dumps(results))
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
