import pytest

pytest.register_assert_rewrite("tests.support.harness", "tests.support.gradient_check", "tests.support.loss_check")
