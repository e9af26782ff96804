import contextlib
import os

import pytest

from tests.support.cluster import User, started


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"nothing may be skipped in CI: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def shared_cluster():
    with started() as cluster:
        yield cluster


@pytest.fixture
def slurm(request):
    """The private Slurm. Parametrised indirectly with lines of slurm.conf, it is one of the test's own."""
    extra = getattr(request, "param", "")
    with started(extra) if extra else contextlib.nullcontext(request.getfixturevalue("shared_cluster")) as cluster:
        yield cluster
        cluster.empty()


@pytest.fixture
def user(tmp_path, slurm):
    return User(tmp_path, slurm)
