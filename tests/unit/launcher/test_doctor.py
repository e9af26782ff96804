"""`doctor` before any job."""

import subprocess
import sys

import pytest

from tests.support.doctor_report import doctor


@pytest.mark.parametrize(
    "setting",
    ["model.path=model", "recipe=r.yaml", "data.train=data.jsonl", "cluster.partiton=x", "gpus=2..4", "after=a"],
)
def test_a_setting_that_would_not_be_used_is_refused(user, setting):
    assert setting.partition("=")[0] in user("doctor", setting, code=2).stderr
    assert not (user.folder / "runs").exists()


def test_an_existing_run_is_left_alone(user):
    weights = user.write("runs/mine/hf/model.safetensors", "trained")
    assert "name=mine" in user("doctor", "name=mine", code=2).stderr
    assert weights.read_text() == "trained"


def test_a_machine_without_slurm_or_a_controller(user, monkeypatch):
    for name in ("scontrol", "srun"):
        user.on_path(name, "exit 1")
    said = doctor(user, "cluster=h100").only_failure("Slurm")
    assert "the controller does not respond" in said and "scontrol ping" in said
    monkeypatch.setenv("PATH", str(user.folder))
    assert "there is no sbatch" in doctor(user, "cluster=h100").only_failure("Slurm")


def test_the_launcher_and_a_ranks_first_checks_import_nothing_heavy():
    def loaded(module):
        code = f"import sys, {module}; print(*sys.modules)"
        return set(subprocess.check_output([sys.executable, "-c", code], text=True).split())

    assert "torch" not in loaded("launcher.commands.doctor")
    assert not {"torch", "pydantic", "yaml", "psutil"} & loaded("trainer.doctor.__main__, trainer.doctor.node")
