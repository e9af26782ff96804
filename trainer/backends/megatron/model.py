"""One rank's part of Megatron-Core's GPT model, with no Transformer Engine."""

from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import Tensor

from trainer.backends.megatron import images, spec
from trainer.backends.megatron.attention import Packing
from trainer.backends.megatron.layers import Norm, TensorParallel
from trainer.backends.megatron.routing import Routing
from trainer.backends.ops import rope
from trainer.backends.ops.head import HeadFn
from trainer.backends.ops.interface import PLAIN, Ops
from trainer.batch.packed import PackedBatch
from trainer.batch.recurrence import Recurrence
from trainer.config import Train
from trainer.devices import Device
from trainer.models import Architecture
from trainer.models.parallel import TrainLayout


class LanguageModel(GPTModel):
    """The layers of this rank's pipeline stage, with the embedding, vision tower or head if the stage has them."""

    def __init__(
        self,
        model: Architecture,
        train: Train,
        layout: TrainLayout,
        device: Device,
        groups: ProcessGroupCollection,
        ops: Ops = PLAIN,
    ) -> None:
        config, stage = spec.model_config(model, train, layout, device.dtype), groups.pp.rank()
        config.ops = ops  # Megatron gives its config to every module that it builds
        layers = [spec.layer_spec(model, model.layers[index]) for index in layout.layers(stage)]
        with device.torch_device:
            super().__init__(
                config,
                TransformerBlockSubmodules(layers, Norm),
                model.vocabulary + -model.vocabulary % layout.tp,
                model.max_positions,
                pre_process=stage == 0,
                post_process=stage == layout.pp - 1,
                share_embeddings_and_output_weights=model.tied,
                position_embedding_type="none",
                pg_collection=groups,
            )
        self.architecture, self.tp, self._device = model, TensorParallel(config, groups.tp), device
        self.visual = None
        if model.tower and self.pre_process:
            self.visual = images.build(model.tower, self.tp, self.decoder.layers, device.torch_device)
            self.visual.requires_grad_(not train.freeze_vision)
        kinds = {attention.rope for attention in model.distinct_attention}
        self.frequencies = {kind: rope.frequencies(kind).to(device.torch_device) for kind in kinds}

    def forward(self, batch: PackedBatch, readout: HeadFn, routing: Routing | None = None) -> Tensor:
        """Return one row per target on the last pipeline stage, and the hidden states on the others."""

        def head(hidden_states: Tensor, output_weight: Tensor | None, **unused: Any) -> Tensor:
            weight = self.output_layer.weight if output_weight is None else output_weight
            hidden = self.config.ops.gather_rows(self.tp.spread(hidden_states).squeeze(1), batch.target_rows)
            asked = batch.asked
            if batch.own_targets is None:
                return readout(hidden, weight, asked, self.tp.group, batch.kept)
            # Every context-parallel rank gets all rows, so a loss can ignore context parallelism. Each rank
            # backpropagates only through its own rows.
            own = readout(hidden, weight, asked[batch.own_targets], self.tp.group, batch.kept)
            placed = own.new_zeros(len(asked), own.shape[1]).index_copy(0, batch.own_targets, own)
            return tensor_parallel.reduce_from_tensor_model_parallel_region(placed, self.pg_collection.cp)

        rotations = {
            kind: rope.Rotation(kind, frequencies, batch.positions, self.config.params_dtype)
            for kind, frequencies in self.frequencies.items()
        }
        packing = Packing(qkv_format="sbhd", batch=batch, rotations=rotations, routing=routing)
        if recurrent := self.architecture.recurrent:
            packing.recurrence = Recurrence.of(batch.segments, recurrent.convolution, self._upload)
        return super().forward(
            batch.tokens[None],
            batch.positions[None],
            attention_mask=None,
            packed_seq_params=packing,  # to Megatron the batch is one sequence
            output_processor=head,
        )

    def _upload(self, tensor: Tensor) -> Tensor:
        return self._device.staged(tensor).to(self._device.torch_device, non_blocking=True)

    def _preprocess(self, **arguments: Any) -> tuple[Any, ...]:
        embedded, *rest = super()._preprocess(**arguments)
        if embedded is not None and embedded.requires_grad and self.architecture.padding_token is not None:
            # This is torch's `padding_idx`, which Megatron's embedding lacks. A tied head still trains the row.
            padding = arguments["input_ids"].T[..., None] == self.architecture.padding_token
            if self.config.sequence_parallel:
                padding = padding.chunk(self.tp.group.size())[self.tp.group.rank()]
            embedded = embedded.detach().where(padding, embedded)
        if embedded is not None and self.architecture.embedding_scale != 1:
            # Rounded to the model's precision first, as in transformers and vLLM.
            embedded = embedded * torch.tensor(self.architecture.embedding_scale, dtype=embedded.dtype).item()
        if self.visual is not None:
            packing = arguments["packed_seq_params"]
            embedded, packing.deepstack = images.embed(self.visual, self.tp, embedded, packing.batch)
        if embedded is not None and self.training:
            embedded.requires_grad_()  # after a frozen embedding, recomputed layers would get no backward pass
        return embedded, *rest
