import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from actfeed_proto.v1 import actfeed_pb2 as pb
from actfeed_proto.wire import decode_reply, encode_reply
from tests.daemons import serve
from tests.docs import ROOT, python_blocks
from tests.support import write_store


def test_the_manuals_client_gets_the_batches_of_a_feed(tmp_path, open_feed):
    (block,) = python_blocks(ROOT / "docs" / "protocol.md", runnable=False)
    exec(block, client := {})
    with serve({"s": write_store(tmp_path / "s", 700, 4000)}) as daemon:  # Two frames a batch.
        batches = list(client["first_batches"](daemon.address, "s", 3))
        feed = open_feed("s", server=daemon.address, arrays="x", batch_size=256)
        for batch, expected in zip(batches, feed, strict=True):
            np.testing.assert_array_equal(batch, expected)


@given(st.sampled_from([0, 1, 127, 128, 16_383, 16_384, 2 << 20]), st.booleans())
def test_replies_framed_by_hand_are_ordinary_protobuf(size, with_header):
    data = np.random.default_rng(size).bytes(size)
    header = pb.Reply(parcel=pb.Parcel(rows=[3], size=size)) if with_header else None
    whole = pb.Reply(data=data, parcel=header and header.parcel)
    ours = encode_reply(memoryview(data), header)
    assert pb.Reply.FromString(ours) == whole
    for message in (ours, whole.SerializeToString()):
        reply, payload = decode_reply(message)
        assert (reply.parcel, bytes(payload)) == (whole.parcel, data)
