import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from actfeed_server.engine.parcels import Parcel
from actfeed_server.engine.pinned import Output
from actfeed_storage.format.arrays import ArrayInfo
from actfeed_storage.kernels.loops import Rows


@given(st.integers(0, 40), st.integers(0, 300), st.none() | st.integers(0, 90))
def test_a_parcel_gathered_in_pieces_has_the_bytes_of_one_gathered_whole(rows, spare, items):
    infos = [ArrayInfo(name, "uint8", (width,), 1) for name, width in (("a", 101), ("b", 3))]
    outputs = [
        Output((infos[1],), False, (None,)),
        Output((infos[0],) * 2, True, (None,) * 2),
        Output((infos[1],), False, (None,)),
    ]
    stored = {i.name: np.random.default_rng(0).integers(1, 256, (rows, i.row_bytes)) for i in infos}

    class Stored(Parcel):
        def take(self, name, rows, out, coding):
            out[:] = stored[name][rows]

    def locate(name, part, coding):
        return Rows(stored[name].astype(np.uint8), np.arange(rows)[part])

    lengths = None if items is None else np.full(items, -1)
    parcel = Stored(outputs, np.arange(rows), lengths)
    parcel.fill(whole := np.zeros(parcel.size, np.uint8))
    assert np.count_nonzero(whole) == rows * 208 + 8 * (items or 0)
    pieces = [piece.copy() for piece in parcel.pieces(np.zeros(202 + 64 + spare, np.uint8))]
    np.testing.assert_array_equal(np.concatenate(pieces)[whole > 0], whole[whole > 0])
    cuts = [parcel.row_start(parcel.size * third // 3) for third in range(4)]
    stacks = [
        np.hstack([table[sources] for table, sources, _ in layers]).tobytes()
        for start, stop in itertools.pairwise(cuts)
        for layers in parcel.parts(start, stop, locate)
    ]
    assert b"".join(stacks) == whole.tobytes()
