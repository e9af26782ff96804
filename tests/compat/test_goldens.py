"""Scripts, metrics, samples and weights stay as they were recorded."""

import json

import pytest

from tests.compat import goldens

EVERYDAY = ("grpo", "one-step-off")
NEWER_METRICS = ("train/response_length", "train/decode_steps")  # than the records


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    goldens.write_inputs(folder := tmp_path_factory.mktemp("goldens"))
    return folder


def measured(row):
    return {name: value for name, value in row.items() if value is not None}


@pytest.mark.parametrize("case", goldens.SCRIPTS)
def test_the_batch_script_is_the_recorded_one(folder, case):
    assert goldens.script(folder, case) == (goldens.FOLDER / f"{case}.sbatch").read_text()


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=() if case in EVERYDAY else pytest.mark.full) for case in goldens.RUNS]
)
def test_a_run_gives_the_recorded_results(folder, case):
    """On the kind of CPU that recorded them, they are equal bit for bit.

    Another CPU rounds differently, and training soon amplifies that. There the values are compared only up to the end
    of the first step.
    """
    found, recorded = goldens.run(folder, case), json.loads((goldens.FOLDER / f"{case}.json").read_text())
    for rows in (found["metrics"], recorded["metrics"]):
        rows[:] = [{name: value for name, value in row.items() if name not in NEWER_METRICS} for row in rows]
    assert [list(row) for row in found["metrics"]] == [list(row) for row in recorded["metrics"]]
    assert found["samples"].keys() == recorded["samples"].keys()
    for name, records in recorded["samples"].items():  # later releases add fields
        pairs = zip(found["samples"][name], records, strict=True)
        found["samples"][name] = [{key: new[key] for key in old} for new, old in pairs]
    assert found["samples"].get("train-000001.jsonl") == recorded["samples"].get("train-000001.jsonl")
    for row, expected in zip(found["metrics"][:2], recorded["metrics"], strict=False):
        assert measured(row) == pytest.approx(measured(expected), rel=1e-3, abs=1e-5)
    if found["machine"] == recorded["machine"]:
        assert found == recorded
