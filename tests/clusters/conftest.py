import psutil
import pytest

from tests.ranks import LOOPBACK


@pytest.fixture(scope="session", autouse=True)
def _only_under_alone_sh():
    """Under that script, loopback has a second address, and no other interface is up."""
    addresses = {each.address for found in psutil.net_if_addrs().values() for each in found}
    up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    if up != {LOOPBACK} or "127.0.0.2" not in addresses:
        pytest.skip("needs a network of its own; run make test-slurm or make test-ray")
