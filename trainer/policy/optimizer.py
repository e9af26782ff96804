"""Megatron-Core's distributed AdamW, with state that can be named, saved and moved."""

import math
from collections.abc import Iterator

import torch
from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer.clip_grads import clip_grad_by_total_norm_fp32
from torch import Tensor

from trainer.config import Train
from trainer.devices import Device
from trainer.policy.model import engine_config


class Optimizer:
    """Build it after the weights are loaded: its float32 master weights are copied from them."""

    def __init__(self, model: DistributedDataParallel, train: Train, device: Device) -> None:
        config = engine_config(
            OptimizerConfig,
            train,
            lr=train.lr,
            weight_decay=train.weight_decay,
            adam_beta1=train.betas[0],
            adam_beta2=train.betas[1],
            adam_eps=train.eps,
            bf16=device.dtype == torch.bfloat16,
            params_dtype=device.dtype,
            use_distributed_optimizer=True,
        )
        self._model = model
        self._max_norm = train.max_grad_norm
        self._chain = get_megatron_optimizer(config, [model])
        self._parts = [part for part in self._chain.chained_optimizers if not part.is_stub_optimizer]
        # Adam's state exists from the start, so that a fresh run and a resumed one move and load the same tensors.
        for part in self._parts:
            for group in part.optimizer.param_groups:
                group["fused"] = True
                # Megatron only marks the norms and biases; its scheduler, which is not used, would exempt them.
                group["weight_decay"] = train.weight_decay * group["wd_mult"]
                for master in group["params"]:
                    part.optimizer.state[master] = {
                        "step": torch.zeros((), device=master.device),
                        "exp_avg": torch.zeros_like(master),
                        "exp_avg_sq": torch.zeros_like(master),
                    }

    def shards(self) -> Iterator[tuple[torch.nn.Parameter, int, dict[str, Tensor]]]:
        """Each parameter of which this rank owns a flat range: where the range starts, and its float32 state."""
        for part in self._parts:
            for parameter, (group, place) in part.model_param_group_index_map.items():
                master = part.optimizer.param_groups[group]["params"][place]
                state = part.optimizer.state[master]
                start = part._get_model_param_range_map(parameter)["param"].start
                yield (
                    parameter,
                    start,
                    {"weight": master.data, "exp_avg": state["exp_avg"], "exp_avg_sq": state["exp_avg_sq"]},
                )

    def step(self, lr: float) -> float:
        """Update from the reduced gradients and return their norm. If that is not finite, nothing changes."""
        self._chain.prepare_grads()
        norm = float(self._chain.get_grad_norm())
        if math.isfinite(norm):
            for group in self._chain.param_groups:
                group["lr"] = lr
            if self._max_norm and (masters := self._chain.get_parameters()):
                clip_grad_by_total_norm_fp32(masters, self._max_norm, norm)
            self._chain.step_with_ready_grads()
        self._chain.zero_grad()
        return norm

    def resume(self, updates: int) -> None:
        """After the shards have been filled: set Adam's count, and rebuild the model's weights from the masters."""
        for part in self._parts:
            for state in part.optimizer.state.values():
                state["step"].fill_(updates)
            part._copy_main_params_to_model_params()
        self._model.start_param_sync(force_sync=True)
