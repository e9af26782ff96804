"""What the submitit plugin makes of each `slurm_*` parameter. tests/slurm/test_plugin.py runs such jobs."""

import pytest
import submitit

# For each parameter, a value and a part of the batch script that it causes.
HONOURED = {
    "account": ("lab", "--account=lab"),
    "additional_parameters": ({"mail-user": "me", "time": "1:00:00", "no-requeue": True}, "--time=1:00:00"),
    "array_parallelism": (7, "--array=0-1%7"),
    "comment": ("a b", "--comment='a b'"),
    "constraint": ("big", "--constraint=big"),
    "cpus_per_task": (3, "--cpus-per-task=3"),
    "dependency": ("afterok:1", "--dependency=afterok:1"),
    "exclude": ("n1", "--exclude=n1"),
    "exclusive": (True, "--exclusive\n"),
    "gpus_per_node": ("h100:2", "--gres=gpu:h100:2"),
    "gres": ("gpu:a100:2,tmp:1G", "--gres=gpu:a100:2,tmp:1G"),
    "job_name": ("mine", "--job-name=mine"),
    "mail_type": ("END", "--mail-type=END"),
    "mail_user": ("me", "--mail-user=me"),
    "mem": ("3G", "--mem=3G"),
    "mem_gb": (3, "--mem=3072M"),
    "mem_per_cpu": ("3G", "--mem-per-cpu=3G"),
    "mem_per_gpu": ("3G", "--mem-per-gpu=3G"),
    "name": ("mine", "--job-name=mine"),
    "nodelist": ("n1", "--nodelist=n1"),
    "nodes": (3, "--nodes=3"),
    "ntasks_per_node": (3, "--ntasks-per-node=3"),
    "num_gpus": (3, "--gres=gpu:3"),
    "partition": ("long", "--partition=long"),
    "qos": ("high", "--qos=high"),
    "setup": (["export A=1"], "\nexport A=1\n"),
    "signal_delay_s": (30, "--signal=B:USR2@30"),
    "srun_args": (["--mpi", "pmix", "--overlap"], "--mpi=pmix --overlap"),
    "stderr_to_stdout": (True, '_log.out" \\\n'),
    "tasks_per_node": (3, "--ntasks-per-node=3"),
    "time": ("1-12", "--time=1-12"),
    "timeout_min": (9, "--time=9"),
    "wckey": ("key", "--wckey=key"),
}
REFUSED = {"cpus_per_gpu": 2, "gpus_per_task": 1, "teardown": ["true"], "use_srun": False}


@pytest.fixture
def script(user):
    """Return a function that submits an array of two jobs with these parameters, and returns the batch script."""
    user.on_path("srun", "exit 1")
    user.on_path("sbatch", "echo Submitted batch job 1")

    def submitted(*updates, **options):
        executor = submitit.AutoExecutor(user.folder / "jobs", cluster="profile", profile_cluster="h100", **options)
        for parameters in updates:
            executor.update_parameters(**parameters)
        executor.map_array(abs, [1, 2])
        return (user.folder / "jobs/1_submission.sh").read_text()

    return submitted


def test_every_parameter_of_the_slurm_executor_is_honoured_or_refused(script):
    accepted = submitit.SlurmExecutor._valid_parameters() | submitit.AutoExecutor._valid_parameters()
    assert HONOURED.keys() | REFUSED.keys() == accepted
    plain = script()
    for name, (value, effect) in HONOURED.items():
        assert effect in script({f"slurm_{name}": value}) and effect not in plain, name
    for name, value in REFUSED.items():
        with pytest.raises(ValueError, match=f"^slurm_{name}=.*cannot be used"):
            script({f"slurm_{name}": value})


@pytest.mark.parametrize(
    ("parameters", "says"),
    [
        ({"slurm_additional_parameters": {"output": "x"}}, "slurm_additional_parameters: --output=x cannot be passed"),
        ({"slurm_srun_args": ["--ntasks=3"]}, "slurm_srun_args: --ntasks=3 cannot be passed"),
        ({"slurm_srun_args": ["-vv"]}, "slurm_srun_args='-vv'"),
        ({"slurm_time": "4h"}, "slurm_time=4h: is not a Slurm time"),
        ({"slurm_nodes": "2-4"}, "give one whole number"),
        ({"slurm_gres": "gpu:2", "gpus_per_node": 4}, "gpus_per_node=4 asks for other GPUs"),
        ({"slurm_gres": "gpu:9"}, "the nodes of h100 have 8"),
        ({"slurm_partition": "a", "profile_overrides": {"partition": "b"}}, "sets partition=b, but another"),
    ],
)
def test_a_value_that_cannot_take_effect_is_refused(script, parameters, says):
    with pytest.raises(ValueError, match=says):
        script(parameters)


def test_parameters_take_precedence_as_under_submitit(script, user, capsys):
    assert "--time=7\n" in script({"slurm_time": 7, "timeout_min": 9})
    assert "--time=9\n" in script({"slurm_time": 7}, {"timeout_min": 9, "slurm_time": None})
    user.profile("site", "extends: h100\npartition: a\nsbatch: {mem-per-cpu: 1G}\nsetup: [echo site]")
    text = script({"profile_cluster": "site", "slurm_partition": "b", "mem_gb": 2, "slurm_setup": ["echo mine"]})
    assert "--partition=b" in text and "--mem=2048M" in text and "--mem-per-cpu" not in text
    assert text.index("echo site") < text.index("echo mine")
    script({"slurm_signal_delay_s": 120, "timeout_min": 5})
    assert "stopped 60 s before the limit" in capsys.readouterr().err


def test_a_profiles_template_keeps_its_blocks(script, user):
    user.write("own.j2", "{% extends 'job.sbatch.j2' %}{% block task %}echo 'in' {{ job.name }}{% endblock %}")
    assert "\necho 'in' 'a b'\n" in script({"profile_overrides": {"template": "own.j2"}, "name": "a b"})


def test_the_constructors_parameters_are_honoured_or_refused(script):
    assert "export RL_PYTHON=/opt/python\n" in script(slurm_python="/opt/python")
    with pytest.raises(RuntimeError, match="max_pickle_size_gb=0"):
        script(slurm_max_pickle_size_gb=0)
    with pytest.raises(ValueError, match=r"slurm_python=.*`wrapper`"):
        script(slurm_python="apptainer exec a.sif python")


@pytest.mark.filterwarnings("ignore:Setting .* is deprecated")
def test_old_names_without_a_prefix_work_here_and_on_submitits_own_executor(script, user):
    text = script({"partition": "old", "array_parallelism": 3})
    assert "--partition=old" in text and "--array=0-1%3" in text
    stock = submitit.AutoExecutor(user.folder, cluster="slurm")
    stock.update_parameters(array_parallelism=3, slurm_teardown=["true"], profile_cluster="h100")
    assert stock.parameters == {"array_parallelism": 3, "teardown": ["true"]}
