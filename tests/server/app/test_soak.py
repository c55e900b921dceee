import numpy as np
import pytest

import actfeed
from benchmarks import soak
from tests.daemons import serve
from tests.support import rows_for


@pytest.mark.parametrize("array", ["x", "token"])
def test_the_soaks_clients_notice_one_wrong_value(tmp_path, array):
    ids = np.arange(2048)
    columns = {"x": rows_for(ids, soak.WIDTH), "token": (ids % 997).astype(np.int32)}
    columns[array][1500:1501].flat[0] += 1
    with actfeed.Writer(tmp_path / "acts.zarr") as writer:
        writer.append(columns)
    board = soak.Board(2)
    with (
        serve({"acts": tmp_path / "acts.zarr"}) as daemon,
        pytest.raises(SystemExit, match=f"wrong {array} at step 2"),
    ):
        soak.client(1, daemon.address, board)
    assert board.steps[1] == 2
