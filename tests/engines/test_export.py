"""Weights leave any training layout whole: to any rollout layout, and to a folder that transformers loads."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import reference, tiny
from tests.support.bare import each_case
from tests.support.gradient_check import make_samples
from tests.support.harness import tensors_in, wrap

BUCKET = 8192
LAYOUTS = {
    "llama": {"train.tp": 2, "rollout.tp": 4},
    "qwen3": {"train.tp": 2, "train.pp": 2, "rollout.tp": 2},
    "gemma3": {"train.tp": 2, "train.pp": 2},
    "qwen3_moe": {"train.ep": 2, "train.pp": 2, "rollout.tp": 4, "rollout.ep": 4},
    "deepseek_v3": {"train.tp": 2, "train.ep": 4, "rollout.tp": 2},
    "gpt_oss": {"train.ep": 2, "train.cp": 2, "rollout.tp": 2},
    "qwen3_5_moe": {"train.tp": 2, "train.ep": 2, "train.pp": 2, "rollout.tp": 2},
}


def sync_weights_and_export(bare):
    from trainer.export import writer
    from trainer.models.parallel import RolloutLayout
    from trainer.weights.transfer import Transfer

    model, sizes = bare.base.architecture, []
    rollout = RolloutLayout.of(bare.config, model, bare.world.size)
    transfer = Transfer(model.weights, bare.policy.source, rollout, bare.device, BUCKET / 2**20)
    original = torch.distributed.all_to_all_single

    @wrap(torch.distributed, "all_to_all_single")
    def _(exchange, inbox, outbox, *rest):
        sizes.append((inbox.nbytes, outbox.nbytes))
        exchange(inbox, outbox, *rest)

    given = {name: tensor.clone().numpy() for name, tensor in transfer.stream(bare.policy.read, lambda: None)}
    torch.distributed.all_to_all_single = original
    bare.config.run_dir.mkdir(exist_ok=True)
    for writer.SHARD_BYTES in (2**30, 40_000):  # the second replaces the first
        bare.exporter.model(bare.config.run_dir / "hf")
    return given, {weight.name: rollout.shares(weight, bare.world.rank) for weight in model.weights}, sizes


@pytest.fixture(scope="module")
def moved(tiny_model, tmp_path_factory):
    """By family: the model's folder, its export, and each rank's weight sync."""
    folder = tmp_path_factory.mktemp("moved")
    tied = {"llama": {"tie_word_embeddings": True}}
    cases = [
        layout | {"model.path": tiny_model(family, **tied.get(family, {})), "runs_dir": str(folder), "name": family}
        for family, layout in LAYOUTS.items()
    ]
    results = each_case(folder, 4, sync_weights_and_export, cases)
    return {c["name"]: (c["model.path"], folder / c["name"] / "hf", r) for c, r in zip(cases, results, strict=True)}


@pytest.mark.parametrize("family", LAYOUTS)
def test_each_rank_receives_its_share_and_no_more_in_bounded_buckets(moved, family):
    source, _, ranks = moved[family]
    model = reference.load(source)
    stored = {
        name: tensor.float().numpy() for name, tensor in reference.as_published(model, model.state_dict()).items()
    }
    for given, shares, sizes in ranks:
        assert given.keys() == {name for name, region in shares.items() if region}
        for name, values in given.items():
            assert all(np.array_equal(values[at.index()], stored[name][at.index()]) for at in shares[name]), name
            assert np.isfinite(values).sum() == sum(region.size for region in shares[name]), name
        assert len(sizes) > 3 and max(max(size) for size in sizes) <= BUCKET
        wanted = sum(4 * region.size + 16 for regions in shares.values() for region in regions)
        assert sum(received for received, _ in sizes) < wanted


@pytest.mark.parametrize("family", LAYOUTS)
def test_the_export_equals_the_input_and_loads_with_the_same_logits(moved, family):
    source, exported, _ = moved[family]
    before, after = tensors_in(source), tensors_in(exported)
    assert before.keys() == after.keys()
    assert all(after[name].dtype == tensor.dtype and after[name].equal(tensor) for name, tensor in before.items())
    index = json.loads((exported / "model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 4 and not (exported / "model.safetensors").exists()

    _, report = AutoModelForCausalLM.from_pretrained(exported, output_loading_info=True)
    assert not any(report.values()), report
    sample = make_samples()[-1]
    logprobs = [reference.distributions(reference.load(folder), sample, 1.0) for folder in (source, exported)]
    assert logprobs[0].equal(logprobs[1])
    assert json.loads((exported / "generation_config.json").read_text())["eos_token_id"] == [tiny.EOS, tiny.END]


def build_with_a_link_left_out(bare):
    from dataclasses import replace

    from trainer.backends.megatron.shard_map import ShardMap
    from trainer.core.errors import MismatchError

    model = bare.policy._model
    mappings = tuple(
        mapping for mapping in model.architecture.mappings if "layers.1.mlp.experts.linear_fc2" not in mapping.parameter
    )
    model.architecture = replace(model.architecture, mappings=mappings)
    with pytest.raises(MismatchError) as caught:
        ShardMap(model, [], 1.0, bare.policy.layout, 0)
    return str(caught.value)


def test_an_unmapped_parameter_is_an_error(tiny_model, tmp_path):
    ((error,),) = each_case(tmp_path, 1, build_with_a_link_left_out, [{"model.path": tiny_model("qwen3_moe")}])
    assert error.endswith("differ in decoder.layers.1.mlp.experts.linear_fc2.weight")
