import pytest

from tests.support.harness import Jobs


@pytest.fixture
def remote(daemons, tmp_path):
    """Jobs on the test's own daemons."""
    (tmp_path / "remote").mkdir()
    return Jobs(daemons.client, tmp_path / "remote")
