"""The GPU kit builds, and its stages run from the built folder on the CPU."""

import json
import re
import subprocess
import sys

import psutil
import pytest

from gpu_kit import build, runner
from gpu_kit.stages import STAGES
from tests.support.harness import environment, until

# One case of each stage in one process. The training stage starts three trainers, so here it is only imported.
SAMPLE = """
import importlib, json, os, pathlib
from gpu_kit import runner, train
from gpu_kit.stages import STAGES
from gpu_kit.machine import Machine
here = pathlib.Path.cwd()
assert pathlib.Path(runner.__file__).is_relative_to(here)
machine = Machine(runner.Options("cpu", True, "*", 1, 1, here / "unused", here))
cases = {name: importlib.import_module(module).CASES for name, module in STAGES.items()}
wanted = ["gradients qwen3_moe", "offload megatron", "offload weight-sync-merged-lora", "profile qwen3-8b"]
wanted += ["profile qwen3-30b-a3b-parts", "switches recompute"]
results = {name: cases[name.split()[0]][name.split()[1]](machine) for name in wanted}
(here / "results.json").write_text(json.dumps(results))
os._exit(0)
"""


@pytest.fixture(scope="module")
def kit(tmp_path_factory):
    """The kit without its wheels, which this environment has installed."""
    build.copy_sources(folder := tmp_path_factory.mktemp("kit"))
    return folder


def run(folder, *arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=folder, env=environment(PYTHONPATH=""), capture_output=True, text=True)


def lines_of(path):
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]


def test_a_case_of_each_stage_passes(kit):
    ended = run(kit, "-c", SAMPLE)
    assert ended.returncode == 0, ended.stderr
    results = json.loads((kit / "results.json").read_text())
    assert {name: result["problems"] for name, result in results.items() if result["problems"]} == {}
    assert 0 < results["gradients qwen3_moe"]["gradient_error"] < 0.06
    assert results["gradients qwen3_moe"]["empty_expert_tensors"] == 2 * 12 * 3
    assert results["offload megatron"]["held_gib"] > 0
    assert results["profile qwen3-30b-a3b-parts"]["parts_ms"]["permutation_and_router"] > 0


def test_every_way_of_going_wrong_is_a_line_and_later_cases_still_run(tmp_path):
    (out := tmp_path / "results.jsonl").write_text('{"case": "of an earlier run", "status": "passed"}\n')
    runner.run_stage("faults", "tests.support.kit_stage", runner.Options("cpu", True, "*", 540, 8, out, tmp_path))
    lines = {line["case"]: line for line in lines_of(out)}
    assert {case: line["status"] for case, line in lines.items()} == {
        "of an earlier run": "passed",
        "start-up": "passed",
        "fails": "failed",
        "raises": "error",
        "crashes": "crashed",
        "hangs": "timed_out",
        "passes": "passed",
    }
    assert lines["start-up"]["shims"] == []
    assert lines["raises"]["error"] == "ZeroDivisionError: planted"
    assert lines["crashes"]["exit_code"] == -9 and "last words" in lines["crashes"]["log"]
    assert "in hangs" in lines["hangs"]["log"]
    child = int(re.search(r"started child (\d+)", (tmp_path / "results.jsonl.log").read_text())[1])
    until(lambda: not any(p.pid == child and p.info["status"] != "zombie" for p in psutil.process_iter(["status"])))


def test_without_a_gpu_it_says_so_and_does_not_fall_back_to_the_cpu(kit, tmp_path):
    assert run(tmp_path, kit, "offload").returncode == 1
    (line,) = lines_of(tmp_path / "gpu-kit.jsonl")
    assert (line["case"], line["status"]) == ("start-up", "error") and "no usable GPU" in line["error"]


def test_a_stage_that_runs_out_of_time_does_not_stop_the_next(kit, tmp_path):
    assert run(tmp_path, kit, "--device=cpu", "--stage-seconds=0.01").returncode == 1
    found = [(line["stage"], line["status"]) for line in lines_of(tmp_path / "gpu-kit.jsonl")]
    assert found == [(stage, "timed_out") for stage in STAGES]


@pytest.mark.parametrize(
    ("argument", "says"),
    [
        ("gradient", "STAGE=gradient: there is no such stage; choose from gradients"),
        ("--case-seconds=0", "--case-seconds=0: give a positive number"),
        ("--out=.", "--out=.: cannot be written"),
    ],
)
def test_a_mistake_is_named(kit, tmp_path, argument, says):
    ended = run(tmp_path, kit, argument)
    assert ended.returncode == 2 and says in ended.stderr


def test_the_build_refuses_a_kit_of_64_mib_and_a_folder_that_is_not_a_kit(tmp_path):
    with (tmp_path / "large").open("wb") as large:
        large.truncate(64 << 20)
    with pytest.raises(SystemExit, match="must stay under 64"):
        build.checked_size(tmp_path)
    ended = run(build.ROOT, "-m", "gpu_kit.build", tmp_path)
    assert ended.returncode == 2 and "is not a kit" in ended.stderr and (tmp_path / "large").exists()


@pytest.mark.full
def test_every_case_passes_from_a_complete_build(tmp_path):
    built = subprocess.run([sys.executable, "-m", "gpu_kit.build", tmp_path / "kit"], cwd=build.ROOT)
    assert built.returncode == 0
    wheels = ["==".join(path.name.split("-")[:2]).replace("_", "-") for path in (tmp_path / "kit/wheels").iterdir()]
    assert sorted(wheels) == sorted(build.pinned_wheels())
    ended = run(tmp_path, "kit", "--device=cpu", "--stage-seconds=1800", "--case-seconds=600")
    assert ended.returncode == 0, ended.stdout
    assert {line["stage"] for line in lines_of(tmp_path / "gpu-kit.jsonl") if line["case"] != "start-up"} == set(STAGES)
