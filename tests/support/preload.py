"""Imported once by the fork server, so that each rank it forks starts with the engines loaded."""

import gc
import importlib

from trainer import devices
from trainer.models import FAMILIES

devices.select("cpu")

for name in (
    "pytest",
    "compressed_tensors",
    "vllm.entrypoints.common.cli_args",
    "trainer.build",
    "tensorboardX",
    "trainer.rollout.vllm.engine",
    "megatron.core.models.mimo",
    "vllm.v1.executor.uniproc_executor",
    "vllm.v1.worker.cpu.standalone_model_runner",
):
    importlib.import_module(name)
for name in FAMILIES.keys() - {"Gemma3ForConditionalGeneration"}:  # only its text model is ever built
    importlib.import_module("vllm").ModelRegistry.models[name].load_model_cls()
gc.freeze()
