"""The table of fused kernels, and the check that decides which of them a job uses."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from trainer.backends import trials
from trainer.backends.ops.interface import PLAIN, Ops
from trainer.backends.trials import Trial
from trainer.config import Config
from trainer.devices import Device
from trainer.models import Architecture
from trainer.models.architecture import Experts

# How far a kernel's result may be from the reference's, relative to its size, by the precision that it is computed in.
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.03}


@dataclass(frozen=True)
class Kernel:
    """A fused kernel. Its reference is the default of the fields of `Ops` that it replaces."""

    load: Callable[[Device], dict[str, Any]]  # imports it, and returns those fields
    trial: Callable[[Ops, Trial], dict[str, Tensor]]  # runs the operation, and returns its results and gradients
    applies: Callable[[Config, Architecture, Device], bool] = lambda *_: True
    float32: str = ""  # the results whose names begin with this are computed in float32 throughout


def _head(_: Device) -> dict[str, Any]:
    from trainer.backends.fused.head import token_stats

    return {"token_stats": token_stats}


def _swiglu(_: Device) -> dict[str, Any]:
    from trainer.backends.megatron.swiglu import swiglu

    return {"swiglu": swiglu}


def _attention(device: Device) -> dict[str, Any]:
    assert device.load_flash
    return {"flash_kernel": device.load_flash()}


def _permutation(_: Device) -> dict[str, Any]:
    from trainer.backends.fused.indexing import regrouping, sum_by_index

    return {"sum_by_index": sum_by_index, "regrouping": regrouping}


def _accumulation(_: Device) -> dict[str, Any]:
    from trainer.backends.fused.products import add_product

    return {"add_product": add_product}


def _rope(_: Device) -> dict[str, Any]:
    from trainer.backends.fused.rope import rotated_heads

    return {"rotated_heads": rotated_heads}


def _norm(_: Device) -> dict[str, Any]:
    from trainer.backends.fused.norm import norm_and_residual

    return {"norm_and_residual": norm_and_residual}


def _convolution(_: Device) -> dict[str, Any]:
    from trainer.backends.fused.convolution import convolve

    return {"convolve": convolve}


def _delta_rule(_: Device) -> dict[str, Any]:
    from trainer.backends.fused.delta_rule import delta_rule

    return {"delta_rule": delta_rule}


def _on_megatron(config: Config, *_: Any) -> bool:
    return config.train.backend == "megatron"


def _has_swiglu(config: Config, model: Architecture, _: Device) -> bool:
    megatrons_own = config.train.megatron.get("bias_activation_fusion")
    in_mlps = any(
        mlp.activation is None if isinstance(mlp, Experts) else model.activation == "silu" and not megatrons_own
        for mlp in model.distinct_mlps
    )
    return _on_megatron(config) and (in_mlps or model.recurrent is not None)


def _has_faster_flash(_: Config, model: Architecture, device: Device) -> bool:
    # Only a family's head sizes are known for certain.
    return device.load_flash is not None and model.has_family and all(map(device.flash_suits, model.distinct_attention))


def _trains_linears(config: Config, *_: Any) -> bool:
    return _on_megatron(config) and not config.lora.rank


def _has_grouped_attention(config: Config, model: Architecture, _: Device) -> bool:
    return _on_megatron(config) and any(not shape.latent for shape in model.distinct_attention)


def _is_recurrent(_: Config, model: Architecture, __: Device) -> bool:
    return model.recurrent is not None


# The launcher checks settings without torch, so a name also goes into `KernelName` in trainer/config/engines.py.
KERNELS = {
    "head": Kernel(_head, trials.head, float32="statistics"),
    "swiglu": Kernel(_swiglu, trials.swiglu, _has_swiglu),
    "attention": Kernel(_attention, trials.attention, _has_faster_flash),
    "permutation": Kernel(_permutation, trials.permutation, float32="float32"),
    "accumulation": Kernel(_accumulation, trials.accumulation, _trains_linears),
    "rope": Kernel(_rope, trials.rope, _has_grouped_attention),
    "norm": Kernel(_norm, trials.norm, _on_megatron),
    "convolution": Kernel(_convolution, trials.convolution, _is_recurrent),
    "delta_rule": Kernel(_delta_rule, trials.delta_rule, _is_recurrent),
}


def available(config: Config, model: Architecture, device: Device) -> list[str]:
    """Return the names of the kernels that suit a run, including those that the user has turned off."""
    return [name for name, kernel in KERNELS.items() if device.fuses and kernel.applies(config, model, device)]


def wanted(config: Config, model: Architecture, device: Device) -> list[str]:
    """Return the names of the kernels that a run uses if they pass the check."""
    return [name for name in available(config, model, device) if config.train.allows_kernel(name)]


def loaded(names: Iterable[str], device: Device) -> Ops:
    """Return the operations with these kernels, without checking them."""
    ops = PLAIN
    for name in names:
        ops = replace(ops, fused=ops.fused | {name}, **KERNELS[name].load(device))
    return ops


def choose(
    config: Config,
    model: Architecture,
    device: Device,
    first_problem: Callable[[str], str],
    notice: Callable[[str], None],
) -> Ops:
    """Check each wanted kernel, and return the operations with those that pass on every rank. Collective.

    `first_problem` takes a text from each rank, and returns the first that is not empty. It is called for every kernel
    in the table, because ranks with different GPUs may not have the same ones.
    """
    own, passed = wanted(config, model, device), []
    for name, kernel in KERNELS.items():
        anywhere = first_problem(name if name in own else "")
        if not anywhere:
            continue
        problem = (
            check(name, kernel, config, model, device) if name in own else f"{device.description} does not have it"
        )
        if problem := first_problem(problem):
            notice(
                f"the fused kernel `{name}` failed its check ({problem}), so plain torch is used, which is slower; "
                f"train.disable_kernels={name} skips the check"
            )
        else:
            passed.append(name)
    return loaded(passed, device)


def without_effect(config: Config, models: Iterable[Architecture], device: Device) -> list[str]:
    """Return a notice for each entry of `train.disable_kernels` that turns nothing off for any of the models."""
    names = {name for model in models for name in available(config, model, device)}
    return [
        f"train.disable_kernels={name}: has no effect, because this run has no such kernel on {device.description}"
        for name in config.train.disable_kernels
        if not (names if name == "all" else name in names)
    ]


def check(name: str, kernel: Kernel, config: Config, model: Architecture, device: Device) -> str:
    """Compare a kernel with its reference and with a second run of its own. Return what is wrong, or an empty text."""

    def run(ops: Ops) -> dict[str, Tensor]:
        with torch.enable_grad():
            return kernel.trial(ops, Trial(config, model, device))

    try:
        fused = replace(PLAIN, **kernel.load(device))
        expected, found, again = run(PLAIN), run(fused), run(fused)
        for key, values in found.items():
            exact = kernel.float32 and key.startswith(kernel.float32)
            if not (error := _error(values, expected[key])) < TOLERANCES[torch.float32 if exact else device.dtype]:
                return f"{key}: a relative error of {error:.2g}"
            if not torch.equal(values, again[key]):
                return f"{key}: two runs differ"
    except Exception as error:
        try:
            device.synchronize()
        except RuntimeError as lasting:  # after an illegal access, every call of CUDA fails
            raise RuntimeError(
                f"the check of the fused kernel `{name}` left the GPU unusable; set train.disable_kernels={name}"
            ) from lasting
        last_line = str(error).strip().rpartition("\n")[2]  # Triton's errors begin with the kernel's source
        return f"{type(error).__name__}: {last_line[:300]}"
    return ""


def _error(found: Tensor, expected: Tensor) -> float:
    """Return the larger of the relative errors in the Euclidean norm and in the maximum norm."""
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return torch.inf
    difference, expected = (found.float() - expected.float()).abs(), expected.float().abs()
    return torch.maximum(difference.norm() / expected.norm(), difference.max() / expected.max()).item()
