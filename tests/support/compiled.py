"""`python -m tests.support.compiled WHAT CAPABILITY MODEL...`: compile kernels for a GPU that is not there.

WHAT is `triton` or `flash4`. The start-up check's trials make the calls, at the published model's widths in bfloat16,
and nothing is launched. The last line of the output describes what was compiled.
"""

import importlib
import json
import os
import re
import sys
import types
from unittest import mock

import torch

from launcher.checks import shapes
from trainer import devices, models
from trainer.backends import kernels
from trainer.backends.trials import Trial
from trainer.config import Config
from trainer.core import schema
from trainer.devices import flash4
from trainer.devices.base import Segments

SETTINGS = {"model": {"path": "none"}, "data": {"train": "none"}}
SETTINGS |= {"rollout": {"top_k": 5}, "algorithm": {"entropy_coef": 0.1}}
SHARED_BYTES = 232448  # the most shared memory that a program can have on Hopper and Blackwell


def watch_delta_rule(capability):
    """Load the delta rule as on this GPU. Return a set that gets each launch without a fixed, approved configuration.

    The library approves of the configurations that it would try itself. It leaves out those that Triton miscompiles.
    """
    from triton.runtime import Autotuner

    create, run, unfixed = Autotuner.__init__, Autotuner.run, set()

    def remember(tuner, *args, **kwargs):
        create(tuner, *args, **kwargs)
        tuner.candidates = tuner.configs

    def watched(tuner, *args, **kwargs):
        prune = tuner.early_config_prune or (lambda candidates, *_, **__: candidates)
        if len(tuner.configs) > 1 or tuner.configs[0] not in prune(tuner.candidates, {}, **kwargs):
            unfixed.add(tuner.base_fn.__name__)
            return None
        return run(tuner, *args, **kwargs)

    Autotuner.__init__, Autotuner.run = remember, watched
    answers = {"get_device_name": "Made-up", "get_device_capability": divmod(capability, 10), "device_count": 1}
    with mock.patch.multiple(torch.cuda, **{name: mock.Mock(return_value=each) for name, each in answers.items()}):
        importlib.import_module("trainer.backends.fused.delta_rule")
    assert sys.modules["fla.utils"].IS_NVIDIA_HOPPER == (capability == 90) != sys.modules["fla.utils"].IS_NVIDIA_SM100
    sys.modules["fla.ops.common.chunk_o"].check_shared_mem = lambda *_: True  # it asks about a tensor's own device
    return unfixed


def triton_kernels(capability, architectures):
    import triton
    from triton.backends.compiler import GPUTarget

    driver = types.SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        utils=types.SimpleNamespace(get_device_properties=lambda _: {"max_shared_mem": SHARED_BYTES}),
    )
    triton.runtime.driver.set_active(driver)
    launch, compiled = triton.JITFunction.run, {}

    def only_compile(kernel, *args, warmup, **kwargs):
        binary = launch(kernel, *args, warmup=True, **kwargs)
        compiled[binary.hash] = f"{kernel.module.rpartition('.')[2]}.{kernel.__name__}", binary.asm
        # No allocator for scratch memory is set in the thread of the backward pass.
        assert binary.metadata.shared <= SHARED_BYTES and not binary.metadata.global_scratch_size, kernel.__name__

    triton.JITFunction.run = only_compile
    config, device, counts = schema.validate(Config, SETTINGS), devices.select("cpu", "bfloat16", generates=False), []
    device.fuses = True
    unfixed = watch_delta_rule(capability) if any(model.recurrent for model in architectures) else set()
    # Triton would specialise on an integer that is 1, or a multiple of 16.
    for rows in (19, 1, 32, 7):
        for model in architectures:
            for name in kernels.wanted(config, model, device):
                kernels.KERNELS[name].trial(kernels.loaded([name], device), Trial(config, model, device, rows))
        counts.append(len(compiled))
    return {
        "kernels": sorted({name for name, code in compiled.values() if code["cubin"]}),
        "targets": sorted({re.search(r"\.target (sm_\d+)", code["ptx"])[1] for _, code in compiled.values()}),
        "atomic": [name for name, code in compiled.values() if re.search(r"\s(atom|red)\.", code["ptx"])],
        "unfixed": sorted(unfixed),
        "counts": counts,
    }


def flash_kernels(capability, architectures):
    from torch._subclasses.fake_tensor import FakeTensorMode

    suffix = f"sm_{capability}"
    os.environ.update(FLASH_ATTENTION_ARCH=suffix, CUTE_DSL_ARCH=f"{suffix}a", FLASH_ATTENTION_NUM_SMS="132")
    # vLLM's package for flash attention refuses to load without the driver, which the CuTe kernels in it do not need.
    package = sys.modules["vllm.vllm_flash_attn"] = types.ModuleType("vllm.vllm_flash_attn")
    package.__path__ = [f"{importlib.import_module('vllm').__path__[0]}/vllm_flash_attn"]
    kernel, interface = flash4.load(), sys.modules["vllm.vllm_flash_attn.cute.interface"]
    torch.cuda.current_device = torch.cuda.default_stream = torch.cuda.current_stream = lambda: 0
    fits, counts = [], []
    for tokens, sequences in ((521, 3), (1, 1), (4096, 20)):
        for shape in (shape for model in architectures for shape in model.distinct_attention):
            narrow = shape.latent.value_size if shape.latent else shape.head_size
            sizes = ((shape.heads, shape.head_size), (shape.kv_heads, shape.head_size), (shape.kv_heads, narrow))
            with FakeTensorMode():
                inputs = [torch.empty(tokens, *size, dtype=torch.bfloat16, device="cuda") for size in sizes]
                offsets = torch.empty(sequences + 1, dtype=torch.int32, device="cuda")
                segments = Segments(offsets, offsets, tokens // sequences, shape.scale, shape.window)
                output, total = kernel.forward(*inputs, segments)
                gradients = kernel.backward(torch.empty_like(output), *inputs, output, total, segments)
            expected = [(tokens, shape.heads, narrow), (shape.heads, tokens), *(each.shape for each in inputs)]
            fits.append([each.shape for each in (output, total, *gradients)] == expected)
        counts.append(
            [len(each.compile_cache.cache) for each in (interface._flash_attn_fwd, interface._flash_attn_bwd)]
        )
    return {"shapes_fit": all(fits), "counts": counts}


if __name__ == "__main__":
    what, capability, *names = sys.argv[1:]
    architectures = [models.of_config(shapes.shipped()[name], name) for name in names]
    print(json.dumps({"triton": triton_kernels, "flash4": flash_kernels}[what](int(capability), architectures)))
