"""A checkpoint that stacks its experts is read one expert at a time, and is exported as it was stored."""

import shutil

import psutil
import pytest
from safetensors.torch import load_file

from tests.engines.test_export_files import exported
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


def test_a_transposed_stack_is_written_a_matrix_at_a_time_in_any_order(folder, tmp_path):
    """Row by row, Qwen3-VL-235B would take over 100 million small writes."""
    stacked = load_file(tiny.stack_experts(folder, transposed=True) / "model.safetensors")[STACK]
    reader, model = reader_of(folder)
    places = {weight: place for weight in model.weights if (place := reader.stacked.get(weight.name))}
    places = {weight: place for weight, place in reversed(places.items()) if place.stack == STACK}
    file = TensorFile(tmp_path / "written", {STACK: Entry(tuple(stacked.shape), stacked.dtype)})
    before = psutil.Process().io_counters().write_count
    for weight, place in places.items():
        file.write_in_stack(place, reader.read(weight.region))
    assert psutil.Process().io_counters().write_count - before < 4 * len(places)
    assert load_file(file.path)[STACK].equal(stacked)


def test_stacks_in_fp8_are_dequantised(tiny_model, tmp_path):
    """The FP8 releases of Qwen3-VL with experts have transposed stacks, with a matrix of scales for each expert."""
    folder = shutil.copytree(tiny_model("qwen3_vl_moe"), tmp_path / "model")
    meant = tiny.quantize(folder, "fp8", (20, 20))
    stack = STACK.replace("model.", "model.language_model.")
    assert load_file(folder / "model.safetensors")[f"{stack}_scale_inv"].shape == (8, 4, 5)
    reader, model = reader_of(folder)
    (up,) = (weight for weight in model.weights if weight.name == "model.layers.1.mlp.experts.5.up_proj.weight")
    assert reader.read(up.region.narrow(0, 3, 41).narrow(1, 19, 64)).equal(meant[stack][5].T[48:][3:41, 19:])
    export = load_file(exported(folder, tmp_path / "hf") / "model.safetensors")
    assert export.keys() == meant.keys() and all(export[name].equal(tensor) for name, tensor in meant.items())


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
