import pytest

pytest.register_assert_rewrite("tests.doctor.spark")

from tests.doctor.spark import Spark  # noqa: E402


@pytest.fixture
def spark(tmp_path):
    return Spark(tmp_path)
