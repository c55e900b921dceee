"""Encodings that both ends share. Bulk data skips protobuf, which would copy it twice more."""

from actfeed_proto.v1 import actfeed_pb2 as pb

SERVICE = "actfeed.v1.Actfeed"
FRAME_BYTES = 2 << 20
HEARTBEAT_SECONDS = 0.4
MOST_LEASE_SECONDS = 120.0
"""The longest that a follower which has died goes on holding its writer back."""
SPARE_SLOTS = 4
"""Ring slots beyond the prefetch depth: the caller's last two parcels, and two never lent."""
MAX_GATHER_ROWS = 1 << 18
"""The most row ids in one Gather request, which keeps it under gRPC's 4 MiB."""

_DATA_TAG = 0x0A  # Field 1, length-delimited.


def encode_reply(data: memoryview, header: pb.Reply | None = None) -> bytes:
    """A serialised `Reply` with this `data` and the other fields of `header`."""
    prefix, size = bytearray([_DATA_TAG]), data.nbytes
    while size >= 0x80:
        prefix.append(size & 0x7F | 0x80)
        size >>= 7
    prefix.append(size)
    return b"".join((prefix, data, header.SerializeToString() if header else b""))


def decode_reply(message: bytes) -> tuple[pb.Reply, memoryview]:
    """A serialised `Reply`, and its `data` as a view of `message`."""
    if not message or message[0] != _DATA_TAG:
        reply = pb.Reply.FromString(message)
        return reply, memoryview(reply.data)
    size, start = 0, 1
    while True:
        byte = message[start]
        size |= (byte & 0x7F) << 7 * (start - 1)
        start += 1
        if byte < 0x80:
            break
    return pb.Reply.FromString(message[start + size :]), memoryview(message)[start : start + size]


def shuffle_message(mode: str, rows: int, block_rows: int, lanes: int) -> pb.Shuffle:
    return pb.Shuffle(mode=mode.upper(), window_rows=rows, block_rows=block_rows, lanes=lanes)


def shuffle_fields(shuffle: pb.Shuffle) -> tuple[str, int, int, int]:
    modes = {number: name.lower() for name, number in pb.Shuffle.Mode.items()}
    mode = modes.get(shuffle.mode, str(shuffle.mode))
    return mode, shuffle.window_rows, shuffle.block_rows, shuffle.lanes
