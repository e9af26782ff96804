"""Any box of a published checkpoint reads as transformers would have it, at the cost of that box alone."""

import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support import tiny
from trainer import models
from trainer.core.errors import UserError
from trainer.models.slices import TensorSlice
from trainer.weights import reader as stored

BLOCK = (24, 20)
EXPERTS = "model.layers.0.mlp.experts.gate_up_proj"
MATRIX = "model.layers.0.mlp.gate_proj.weight"


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folders = {}

    def copy(family, kind=None):
        if family not in folders:
            folders[family] = tiny.make_model(tmp_path_factory.mktemp(family), family, dtype="bfloat16")
        folder = shutil.copytree(folders[family], tmp_path_factory.mktemp("copy") / "model")
        if family == "deepseek_v3":
            tiny.add_predictor(folder)
        return folder, tiny.quantize(folder, kind, BLOCK) if kind else None

    return copy


def open_stored(folder):
    architecture = models.describe(folder / "config.json", "mine")
    return stored.SafetensorsReader(folder, "mine", architecture), architecture


def by_transformers(folder):
    tensors = load_file(folder / "model.safetensors")
    for name in list(tensors):
        if name.endswith("_blocks"):
            stem = name.removesuffix("_blocks")
            tensors[stem] = convert_moe_packed_tensors(tensors.pop(name), tensors.pop(f"{stem}_scales"))
        elif name.endswith("_scale_inv"):
            stem, scales = name.removesuffix("_scale_inv"), tensors.pop(name)
            # transformers takes only whole blocks.
            whole, inside = torch.zeros(*(n * size for n, size in zip(scales.shape, BLOCK, strict=True))), tensors[stem]
            index = tuple(map(slice, inside.shape))
            whole[index] = inside.float()
            tensors[stem] = Fp8Dequantize(None)._dequantize_one(whole.to(inside.dtype), scales, torch.float32)[index]
    return tensors


def regions(name, shape):
    """The whole, an empty one, and some that begin and end anywhere."""
    whole, draw = TensorSlice(name, (0,) * len(shape), tuple(shape)), random.Random(name)
    yield from (whole, whole.narrow(0, shape[0], shape[0]))
    for _ in range(4):
        ends = [sorted(draw.sample(range(size + 1), 2)) for size in shape]
        yield TensorSlice(name, tuple(start for start, _ in ends), tuple(end - start for start, end in ends))


@pytest.mark.parametrize(
    ("family", "kind", "carries"),
    [
        ("deepseek_v3", None, "model.layers.2.shared_head.head.weight"),
        ("deepseek_v3", "fp8", "model.layers.2.mlp.experts.7.down_proj.weight"),
        ("qwen3_moe", "fp8", None),
        ("gemma3", None, "multi_modal_projector.mm_input_projection_weight"),
        ("gemma3", "fp8", "vision_tower.vision_model.post_layernorm.bias"),
        ("gpt_oss", "mxfp4", None),
    ],
)
def test_every_box_of_sharded_files_equals_transformers(published, family, kind, carries):
    folder, meant = published(family, kind)
    expected, on_disk = by_transformers(folder), load_file(folder / "model.safetensors")
    quantised = {
        name for name, tensor in expected.items() if name not in on_disk or on_disk[name].dtype != tensor.dtype
    }
    assert bool(quantised) == bool(kind)
    assert all(meant[name].equal(expected[name].float()) for name in quantised)
    reader, model = open_stored(tiny.shard(folder))

    names = {model.prefix + name: name for name in model.tensors}
    assert reader.carried == {
        name: (tensor.shape, None if name in quantised else tensor.dtype)
        for name, tensor in expected.items()
        if name not in names
    }
    assert carries in reader.carried if carries else not reader.carried
    for name, tensor in expected.items():
        for region in regions(names.get(name, name), tensor.shape):
            torch.testing.assert_close(reader.read(region), tensor[region.index()], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "kind", "region", "size"),
    [
        ("qwen3", None, TensorSlice(MATRIX, (23, 19), (2, 3)), 2 * 3 * 2),
        ("qwen3", "fp8", TensorSlice(MATRIX, (23, 19), (2, 3)), 2 * 3 + 2 * 2 * 4),
        ("gpt_oss", "mxfp4", TensorSlice(EXPERTS, (3, 33, 5), (2, 4, 3)), 2 * 3 * (16 + 1)),
    ],
)
def test_only_the_blocks_of_a_box_are_read_and_no_header(published, monkeypatch, family, kind, region, size):
    folder, _ = published(family, kind)
    reader, _ = open_stored(folder)
    before, parts, convert = reader.read(region), [], torch.from_numpy
    with (folder / "model.safetensors").open("r+b") as file:
        file.write(bytes(100))
    monkeypatch.setattr(torch, "from_numpy", lambda copied: parts.append(copied) or convert(copied))
    assert reader.read(region).equal(before)
    assert sum(part.nbytes for part in parts) == size


@pytest.mark.parametrize(
    ("family", "kind", "tensors", "config", "says"),
    [
        ("qwen3", "fp8", {f"{MATRIX}_scale_inv": None}, {}, f"{MATRIX} as torch.float8_e4m3fn without scales"),
        ("qwen3", "fp8", {MATRIX: None}, {}, f"but no {MATRIX};"),
        ("qwen3", "fp8", {f"{MATRIX}_scale_inv": torch.ones(1, 1)}, {}, "does not fit its quantization_config"),
        ("qwen3", "fp8", {MATRIX: torch.ones(96, 64)}, {}, "does not fit its quantization_config"),
        ("qwen3", "fp8", {}, {"quantization_config": None}, "its config.json implies"),
        ("qwen3", None, {MATRIX: torch.ones(96, 64).to(torch.float8_e5m2)}, {}, "as F8_E5M2"),
        ("gpt_oss", "mxfp4", {f"{EXPERTS}_scales": None}, {}, f"{EXPERTS}_blocks as .* no such tensor"),
        ("gpt_oss", "mxfp4", {}, {"intermediate_size": 64}, r"mlp.experts.\w+ as \(8, .* implies \(8, "),
        ("deepseek_v3", None, {}, {"num_nextn_predict_layers": 0}, r"model.layers.2.* no such tensor"),
        ("gemma3", None, {"language_model.model.norm.weight": None}, {}, "has no language_model.model.norm.weight"),
    ],
)
def test_tensors_that_contradict_the_config_are_named(published, family, kind, tensors, config, says):
    folder, _ = published(family, kind)
    changed = load_file(folder / "model.safetensors") | tensors
    kept = {name: tensor.clone() for name, tensor in changed.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    with pytest.raises(UserError, match=f"^model.path=mine: .*{says}"):
        open_stored(folder)
