"""A checkpoint that stacks its experts is read one expert at a time, and is exported as it was stored."""

import shutil

import pytest
from safetensors.torch import load_file

from tests.support import tiny
from trainer import models
from trainer.core.errors import UserError
from trainer.export.files import Entry, TensorFile
from trainer.weights.reader import SafetensorsReader

STACK = "model.layers.1.mlp.experts.gate_up_proj"


@pytest.fixture
def folder(tiny_model, tmp_path):
    """Its stacks are not square, so that their shapes show whether they are transposed."""
    return shutil.copytree(tiny_model("qwen3_moe", moe_intermediate_size=24), tmp_path / "model")


def reader_of(folder):
    model = models.describe(folder / "config.json", "mine")
    return SafetensorsReader(folder, "mine", model), model


@pytest.mark.parametrize("transposed", [False, True])
def test_stacks_are_read_as_their_experts_and_written_back_unchanged(folder, tmp_path, transposed):
    one_by_one = load_file(shutil.copy(folder / "model.safetensors", tmp_path))
    stacked = load_file(tiny.stack_experts(folder, transposed) / "model.safetensors")
    reader, model = reader_of(folder)
    stacks = {place.stack: stacked[place.stack] for place in reader.stacked.values()}
    file = TensorFile(tmp_path / "written", {name: Entry(tuple(t.shape), t.dtype) for name, t in stacks.items()})
    for weight in (weight for weight in model.weights if weight.routed):
        part = weight.region.narrow(0, 3, 17).narrow(1, 5, 11)
        assert reader.read(part).equal(one_by_one[weight.name][3:17, 5:11])
        file.write_in_stack(reader.stacked[weight.name], reader.read(weight.region))
    written = load_file(file.path)
    assert len(written) == 4 and all(written[name].equal(stack) for name, stack in stacks.items())


def test_a_stack_of_another_shape_is_refused(folder):
    stack = load_file(tiny.stack_experts(folder) / "model.safetensors")[STACK]
    with pytest.raises(UserError, match=rf"has {STACK} as \(7, 48, 64\), but its config.json implies"):
        reader_of(tiny.edit(folder, {STACK: stack[:7].clone()}))


def test_a_text_model_may_keep_the_names_that_it_had_in_its_wrapper(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("qwen3_5_text"), tmp_path / "model")
    tensors = load_file(shutil.copy(folder / "model.safetensors", tmp_path))
    plain = {name.replace("language_model.", ""): tensor for name, tensor in tensors.items()}
    nested = {name.replace("model.", "model.language_model."): tensor for name, tensor in plain.items()}
    reader, model = reader_of(tiny.edit(folder, nested, without=tensors.keys() - nested.keys()))
    assert all(reader.read(weight.region).equal(plain[weight.name]) for weight in model.weights)
