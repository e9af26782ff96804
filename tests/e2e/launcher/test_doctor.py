"""`doctor` on this machine, in jobs that fail early."""

from tests.support.doctor_report import doctor


def test_this_machine_without_gpus_or_the_python(user):
    assert "this machine has 0 GPU(s)" in doctor(user, "cluster.device=cuda").only_failure("job")
    assert "cluster.python=/nope: not found" in doctor(user, "cluster.python=/nope").only_failure("Python")
