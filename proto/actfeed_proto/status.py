"""Carries actfeed's errors across gRPC with their types."""

from typing import NoReturn

import grpc

from actfeed_proto import errors
from actfeed_proto.spelling import option

_KIND = "actfeed-error"
_MAX_DETAIL_BYTES = 2000  # Percent-encoding may triple it, and gRPC drops headers above 8 KiB.


class UnauthenticatedError(errors.AccessDeniedError):
    """The token is missing or unknown."""


class IdleError(errors.UnavailableError):
    """The daemon ended a stream that had asked for nothing in a long time."""


_CODES: dict[type[errors.Error], grpc.StatusCode] = {
    errors.InvalidArgumentError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.NotFoundError: grpc.StatusCode.NOT_FOUND,
    errors.SubsetMissingError: grpc.StatusCode.NOT_FOUND,
    errors.DroppedRowsError: grpc.StatusCode.NOT_FOUND,
    errors.NotYetKnownError: grpc.StatusCode.OUT_OF_RANGE,
    errors.MismatchError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.MissingExtraError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.LimitError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.AccessDeniedError: grpc.StatusCode.PERMISSION_DENIED,
    UnauthenticatedError: grpc.StatusCode.UNAUTHENTICATED,
    errors.CorruptDataError: grpc.StatusCode.DATA_LOSS,
    errors.StorageError: grpc.StatusCode.ABORTED,
    # A client that does not know this name goes by the status, and so retries too.
    errors.StorageUnavailableError: grpc.StatusCode.UNAVAILABLE,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
    IdleError: grpc.StatusCode.UNAVAILABLE,
    errors.Error: grpc.StatusCode.INTERNAL,
}
_BY_NAME = {kind.__name__: kind for kind in _CODES}
# For failures that gRPC itself reports. Whatever is not listed is a broken connection.
_BY_CODE: dict[grpc.StatusCode, type[errors.Error]] = {
    grpc.StatusCode.UNAUTHENTICATED: errors.AccessDeniedError,
    grpc.StatusCode.PERMISSION_DENIED: errors.AccessDeniedError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: errors.LimitError,
    grpc.StatusCode.UNIMPLEMENTED: errors.MismatchError,
}
_OTHER_NAME = (
    "the daemon's certificate is for another host name; use that name in {server}, or give it as "
    "actfeed.TLS(server_name=NAME)"
)
# gRPC reports a failed handshake as a broken connection. These will not mend by waiting.
_TLS_FAULTS = {
    "WRONG_VERSION_NUMBER": "the daemon does not use TLS; leave out {tls}, or give it --tls-cert",
    "certificate has expired": "the daemon's certificate has expired; ask its operator to renew it",
    "CERTIFICATE_VERIFY_FAILED": (
        "the daemon's certificate is not trusted; name its authority with tls=actfeed.TLS(ca=PATH)"
    ),
    "Hostname Verification": _OTHER_NAME,
    "not in peer certificate": _OTHER_NAME,
}
# A daemon that is stopping hangs up in the same way, so this one is worth a retry.
_HUNG_UP = (
    "it hung up while connecting: if it uses TLS, pass {tls}, and if it checks clients, "
    "actfeed.TLS(cert=, key=) from an authority that it trusts"
)


def abort(context: grpc.ServicerContext, error: errors.Error) -> NoReturn:
    """End a call on the daemon's side with `error`."""
    kind = next(kind for kind in type(error).__mro__ if kind in _CODES)
    detail = str(error).encode(errors="replace")
    if len(detail) > _MAX_DETAIL_BYTES:  # The remedy comes last, so keep both ends.
        detail = detail[: _MAX_DETAIL_BYTES // 2] + b" ... " + detail[-_MAX_DETAIL_BYTES // 2 :]
    context.set_trailing_metadata(((_KIND, kind.__name__),))
    context.abort(_CODES[kind], detail.decode(errors="ignore"))


def from_rpc_error(failure: grpc.RpcError) -> errors.Error:
    """The error that ended a call, on the client's side."""
    name = next((m.value for m in failure.trailing_metadata() or () if m.key == _KIND), None)
    kind = _BY_NAME.get(str(name)) or _BY_CODE.get(failure.code(), errors.UnavailableError)
    detail = failure.details() or failure.code().name
    if name is None and detail.startswith("failed to connect"):
        for sign, fault in _TLS_FAULTS.items():
            if sign in detail:
                return errors.AccessDeniedError(
                    f"the TLS handshake failed: {_spelled(fault)} ({detail})"
                )
        if any(sign in detail for sign in ("Socket closed", "reset by peer", "Broken pipe")):
            detail += f"; {_spelled(_HUNG_UP)}"
    return kind(detail)


def _spelled(remedy: str) -> str:
    return remedy.format(server=option("server="), tls=option("tls="))
