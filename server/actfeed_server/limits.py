"""What one client may ask of the daemon, besides memory. Each limit is far above real use."""

from dataclasses import dataclass

from actfeed_proto.errors import LimitError


class OverLimitError(LimitError):
    """`limit` is the limit's name, which is fit to be a metric's label."""

    limit = ""

    @classmethod
    def of(cls, limit: str, message: str) -> "OverLimitError":
        error = cls(message)
        error.limit = limit
        return error


@dataclass(frozen=True)
class Limits:
    streams: int = 512
    """Open streams, and separately all other calls: each holds two threads."""
    batch_bytes: int = 64 << 30
    """One step, over all ranks."""
    subset_bytes: int = 16 << 30
    prefetch: int = 1024
    gather_rows: int = 1 << 18
    """Row ids in a request, which keeps it under gRPC's 4 MiB."""
    arrays: int = 4096
    idle_seconds: float = 600
    """How long a stream may ask for nothing."""
    stall_seconds: float = 30
    """How long a client may take to send a request that is due, or to read a reply."""


def check_limit(limit: str, asked: int, most: int, unit: str, remedy: str) -> None:
    if asked > most:
        raise OverLimitError.of(
            limit.replace(" ", "_"),
            f"the request asks for {asked:,} {unit}, over the daemon's limit of {most:,} on "
            f"{limit}; {remedy}",
        )
