"""`python -m tests.support.interpreted FOLDER`: compare the fused kernels with the references, in Triton's interpreter.

The interpreter must be turned on before Triton is imported, so this has a process of its own. It reads `cases.json` in
the folder, and forks the ranks that the cases need. Each rank writes its results to `RANK.json` there.
"""

import contextlib
import importlib
import itertools
import json
import multiprocessing
import os
import random
import sys
import time
import types
import zlib
from pathlib import Path

os.environ["TRITON_INTERPRET"] = "1"

import numpy as np
import torch
import torch.distributed as dist

from tests.support import as_on_gpu
from tests.support.harness import free_port, merged
from trainer import backends, devices, models
from trainer.backends import kernels
from trainer.backends.ops.interface import PLAIN
from trainer.backends.ops.rope import HeadNorms, Rotation, frequencies
from trainer.backends.trials import Trial
from trainer.batch.kept import KeptSets
from trainer.batch.packed import collate, offsets
from trainer.batch.recurrence import Sequences
from trainer.batch.samples import Sample
from trainer.config import Config
from trainer.core import attempt, schema
from trainer.models.architecture import Rope
from trainer.models.parallel import TrainLayout
from trainer.runtime import distributed
from trainer.weights.pretrained import Pretrained


def config_of(settings):
    return schema.validate(Config, merged({"model": {"path": "none"}, "data": {"train": "none"}}, settings))


def errors(found, expected):
    """Return the largest difference of each tensor, relative to its largest element."""
    assert found.keys() == expected.keys()
    assert all(found[name].shape == expected[name].shape for name in found)
    return {
        name: ((found[name] - wanted).abs().max() / wanted.abs().max().clamp(min=1e-30)).item()
        for name, wanted in expected.items()
        if wanted.numel()
    }


def head(ops, trial):
    found = {}
    for cut, entropy, (rows, vocabulary, chunk, asked) in itertools.product(
        (False, True), (False, True), [(3, 4500, 10**6, 1), (4, 201, 1, 5)]
    ):
        # Large logits would overflow a plain exponential. The kept tokens of the first row all lie in one chunk.
        hidden, weight = trial.normal(rows, 8, scale=4), trial.normal(vocabulary + 3, 8, scale=4)
        likely = (hidden @ weight[:vocabulary].T).topk(9).indices
        sets = [[0, 1, 2], *(each[: 2 + 2 * n].tolist() for n, each in enumerate(likely[1:]))]
        tokens = torch.tensor([[each[n % len(each)] for n in range(asked)] for each in sets])
        options = {"temperature": 0.7, "vocabulary": vocabulary, "chunk": chunk, "entropy_gradient": entropy}
        stats = ops.token_stats(hidden, weight, tokens, None, KeptSets.of(sets) if cut else None, **options)
        outputs = [stats[:, :1], stats[:, 1:]]
        found |= trial.results(f"{cut=} {entropy=} {vocabulary=}", outputs, hidden=hidden, weight=weight)
    hidden, weight, options = trial.normal(2, 8), trial.normal(200, 8), {"temperature": 1, "vocabulary": 200}
    many = torch.arange(260).view(2, -1) % 200
    found |= trial.results("frozen", [ops.token_stats(hidden, weight.detach(), many, None, **options)], hidden=hidden)
    found |= trial.results("no rows", [ops.token_stats(hidden[:0], weight, many[:0], None, **options)], weight=weight)
    wide, narrow_chunks = trial.normal(4200, 8), {"temperature": 1, "vocabulary": 4200, "chunk": 1}
    stats = ops.token_stats(hidden, wide, many[:, :1], None, **narrow_chunks)
    found |= trial.results("66 chunks", [stats], hidden=hidden, weight=wide)
    spoiled = weight.detach().index_fill(0, torch.tensor(199), torch.nan)  # a token that is not asked for
    found["NaNs"] = ops.token_stats(hidden.detach(), spoiled, many[:, :1], None, **options).isnan().float()
    logits = trial.normal(2, 200)
    return found | trial.results("logits", [ops.token_stats(logits, None, many, None, **options)], logits=logits)


def swiglu(ops, trial):
    found = {}
    for rows, size, weighted in ((2, 2100, False), (2, 4200, True), (0, 8, True)):
        both, weights = trial.normal(rows, 2 * size, scale=3), trial.normal(rows) if weighted else None
        found |= trial.results(f"{rows=} {size=}", [ops.swiglu(both, weights)], both=both, weights=weights)
    return found


def permutation(ops, trial):
    found = {}
    for index in ([3, 0, 3, 3, 1], []):
        rows, index = trial.normal(len(index), 2, 600), torch.tensor(index, dtype=torch.long)
        found |= trial.results(f"sum of {len(index)}", [ops.sum_rows(rows, index, 5)], rows=rows)
        source = trial.normal(4, 3)
        found |= trial.results(f"gather of {len(index)}", [ops.gather_rows(source, index)], rows=source)
    for sizes in ([[2, 0, 1], [0, 3, 4]], [[1, 2]], [[0, 0], [0, 0]]):
        rows = trial.normal(sum(map(sum, sizes)), 3)
        there, back = ops.regrouping(torch.tensor(sizes), rows.device)
        assert torch.equal(back(there(rows)), rows)
        found |= trial.results(str(sizes), [there(rows), back(rows)], rows=rows)
    return found


def accumulation(ops, trial):
    total = trial.normal(6, 5).detach()
    ops.add_product(total[1:5], trial.normal(7, 4).detach().T, trial.normal(7, 5).detach())
    return {"total": total}


def rope(ops, trial):
    found, counts = {}, (10, 2, 2)
    for tokens, rotated, interleaved, normed, zero_centred, trained in (
        (17, 24, False, True, False, True),
        (2, 24, True, True, True, True),
        (2, 24, False, True, False, False),
        (1, 24, True, False, False, False),
        (2, 6, False, True, True, True),
        (2, 12, True, True, False, True),
        (1, 12, False, False, False, False),
    ):
        shape = Rope("default", 100.0, rotated, interleaved, magnitude=1.3)
        rotation = Rotation(shape, frequencies(shape), 3 + torch.arange(tokens), torch.float32)
        heads, gains = trial.normal(tokens, sum(counts), 24), [trial.normal(24).requires_grad_(trained) for _ in "qk"]
        outputs = ops.rotated_heads(heads, counts, rotation, HeadNorms(*gains, 0.1, zero_centred) if normed else None)
        weights = dict(zip("qk", gains, strict=True)) if trained else {}
        found |= trial.results(f"{rotated=} {interleaved=} {normed=} {trained=}", outputs, heads=heads, **weights)
    return found


def norm(ops, trial):
    found = {}
    for rows, zero_centred, trained, used in ((17, False, True, 2), (2, True, True, 1), (2, False, False, 2)):
        hidden, weight = trial.normal(rows, 1, 50), trial.normal(40).requires_grad_(trained)
        outputs = ops.norm_and_residual(hidden[..., :40], weight, 0.1, zero_centred)[:used]
        found |= trial.results(f"{rows=} {used=}", outputs, hidden=hidden, weight=weight if trained else None)
    return found


def convolution(ops, trial):
    found = {}
    for tokens, channels, width, trained in ((35, 70, 4, True), (1, 8, 4, True), (5, 8, 3, False)):
        inputs, weight = trial.normal(tokens, channels + 2), trial.normal(channels, width).requires_grad_(trained)
        output = ops.convolve(inputs[:, :channels], weight)
        found |= trial.results(f"{tokens=}", [output], inputs=inputs, weight=weight if trained else None)
    return found


def delta_rule(ops, trial):
    """Two value heads share a key head. The states that the first sequences leave are where the others start."""
    found, states = {}, None
    for lengths in ((67, 1), (3, 20)):
        tokens, sequences = sum(lengths), Sequences(lengths, offsets(lengths))
        mixed, gates = trial.normal(tokens, 2 * 72 + 2 * 24), trial.normal(2, tokens, 2)
        query, key, value = mixed[:, None, :72], mixed[:, None, 72:144], mixed[:, 144:].unflatten(1, (2, 24))
        decay = -gates[0].exp() * torch.tensor([0.01, 0.5])
        output, last = ops.delta_rule(query, key, value, decay, gates[1].sigmoid(), sequences, states)
        found |= trial.results(str(lengths), [output, last / 8], mixed=mixed, gates=gates, states=states)
        states = last.detach().requires_grad_()
    return found


OPERATIONS = {
    each.__name__: each for each in (head, swiglu, permutation, accumulation, rope, norm, convolution, delta_rule)
}


def operation(case, device, world):
    """Compare one kernel with its reference, on the variants and the edges that it must handle."""
    name = case["operation"]
    if name == "delta_rule":
        as_on_gpu.prepare_delta_rule()
    both = (kernels.loaded([name], device), PLAIN)
    return {"errors": errors(*(OPERATIONS[name](ops, Trial(None, None, device)) for ops in both))}


def micro_batches(model, replica, top_k, cuts, replays):
    """Return responses to a shared prompt, and then a padding batch or another sample."""
    draw, samples = random.Random(replica), []
    prompt = draw.choices(range(model.vocabulary), k=4)
    for id, length in enumerate((5, 2, 3)):
        response = draw.choices(range(model.vocabulary), k=length)
        samples.append(sample := Sample(id, prompt, response, advantage=id - 0.6))
        if cuts:
            sample.kept = KeptSets.of([sorted({token, *draw.sample(range(model.vocabulary), 6)}) for token in response])
        if top_k:
            sample.teacher_tokens = np.array([[token, *draw.sample(range(model.vocabulary), 2)] for token in response])
        if replays:  # every token goes to the first experts, and so some ranks get no rows
            routes = np.arange(model.experts.top_k, dtype=np.uint8)
            sample.routes = np.tile(routes, (len(sample), model.num_layers, 1))
    return [collate(samples[:2], lambda _: 1.0), collate(samples[2:] if replica == 0 else [], lambda _: 1.0)]


def loss(stats, batch):
    terms = batch.advantages * stats.logprobs + 0.3 * stats.entropy + 0.2 * stats.top_k_logprobs.sum(1)
    value = (batch.weights * terms).sum()
    return value, {"loss": value.detach()}


def random_model(folder):
    """Return what stands in for `Pretrained` where there is only a config.json."""
    model = models.describe(folder / "config.json", "none")

    def read(region):
        generator = torch.Generator().manual_seed(zlib.crc32(region.name.encode()))
        whole = 0.2 * torch.randn(model.tensors[region.name], generator=generator)
        return whole[region.index()] + (whole.ndim == 1)

    return types.SimpleNamespace(architecture=model, stored=types.SimpleNamespace(read=read))


def whole_model(case, device, world):
    """Compare the log-probs, the loss and every gradient of a model with and without the kernels."""
    folder = Path(case["folder"])
    config = config_of(case["settings"] | {"train.betas": [0, 0.9], "train.max_grad_norm": 0})
    if (folder / "model.safetensors").exists():
        base = Pretrained(folder, str(folder), backend=config.train.backend)
    else:
        base = random_model(folder)
    model, notices = base.architecture, []
    if model.recurrent:
        as_on_gpu.prepare_delta_rule()
    layout = TrainLayout.of(config, model, world.size)
    variants = (case.get(name, False) for name in ("top_k", "cuts", "replays"))
    batches = micro_batches(model, layout.replica(world.rank), *variants)

    def results(ops):
        policy = backends.policy(config, base, layout, device, lambda: None, ops)
        if policy.adapters:  # they start at zero, which would leave half of them without a gradient
            for kind, region, view in policy.state(copies=True):
                if kind == "weight":
                    view.copy_(torch.linspace(-0.3, 0.4, region.size).view(view.shape))
            policy.resume(0)
        found = dict(enumerate(policy.logprobs(batches[:1])))
        if config.train.megatron.get("overlap_grad_reduce"):  # Megatron overlaps from the second update on
            policy.run(batches[:1], loss, True)
        found |= {name: torch.tensor(value) for name, value in policy.run(batches, loss, True).items()}
        assert policy.step(0.0) > 0
        return found | {
            f"{at.name} {at.offset}": view.clone() for kind, at, view in policy.state() if kind == "exp_avg"
        }

    if case.get("checked"):
        ops = kernels.choose(config, model, device, lambda own: max(world.all_gather(own)), notices.append)
    else:
        ops = kernels.loaded(kernels.wanted(config, model, device), device)
    found = errors(results(ops), results(PLAIN))
    importlib.import_module("megatron.core.parallel_state").destroy_model_parallel()
    return {"errors": found, "fused": sorted(ops.fused), "notices": notices}


def start_up(case, device, world):
    """Run the start-up check alone, for a published model in bfloat16."""
    device, notices = devices.select("cpu", "bfloat16", generates=False), []
    model = models.of_config(case["model"], "none")
    if model.recurrent:
        as_on_gpu.prepare_delta_rule()
    with as_on_gpu.bfloat16_arithmetic() if model.recurrent else contextlib.nullcontext():
        ops = kernels.choose(config_of(case["settings"]), model, device, lambda own: own, notices.append)
    return {"fused": sorted(ops.fused), "notices": notices}


def run_rank(rank, cases, device, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    distributed.connect(attempt.Attempt.from_environment(), "gloo")
    world, results = distributed.ControlGroup(), {}
    groups = dist.distributed_c10d._world.pg_map
    lasting = set(groups)
    for name, case in cases.items():
        body = operation if "operation" in case else whole_model if "folder" in case else start_up
        results[name] = body(case, device, world)
        print(
            name,
            rank,
            max(results[name].get("errors", {}).values(), default=""),
            f"after {time.process_time():.0f} s of CPU time",
            flush=True,
        )
        world.barrier()
        for group in [group for group in groups if group not in lasting]:
            dist.destroy_process_group(group)
    (folder / f"{rank}.json").write_text(json.dumps(results))
    world.barrier()
    os._exit(0)


def main(folder):
    work = json.loads((folder / "cases.json").read_text())
    device = devices.select("cpu", generates=False)
    importlib.import_module("trainer.backends.megatron.policy")  # once for all ranks

    os.environ.update(WORLD_SIZE=str(work["ranks"]), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=run_rank, args=(n, work["cases"], device, folder)) for n in range(work["ranks"])]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    os._exit(any(process.exitcode for process in ranks))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
