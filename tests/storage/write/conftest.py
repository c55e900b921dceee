import pytest

from tests.storage.write.helpers import commit_often, with_listed_commits


@pytest.fixture(scope="session")
def last_listed(tmp_path_factory):
    """A store with the most commits that version 1 is used for, and what it said at the last 80."""
    path = with_listed_commits(tmp_path_factory.mktemp("listed") / "s.zarr", 944)
    return path, commit_often(path, 80)
