"""Requests to one bucket through obstore: its client, its keys, and what its failures mean."""

import contextlib
import functools
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from actfeed_proto.errors import (
    AccessDeniedError,
    Error,
    InvalidArgumentError,
    NotFoundError,
    StorageError,
    StorageUnavailableError,
)
from actfeed_storage.base.extras import import_extra
from actfeed_storage.io.aws_keys import AwsKeys, needs_aws_keys
from actfeed_storage.io.retries import retrying

T = TypeVar("T")

SCHEMES = {"s3": ("S3Store", "AWS_"), "gs": ("GCSStore", "GOOGLE_"), "az": ("AzureStore", "AZURE_")}
"""obstore's class for each, and how the names of its environment variables start."""

# obstore's `timeout` covers the whole body, and cannot be turned off.
_TIMEOUTS = {"read_timeout": "30s", "timeout": "1day"}
# Its `read_timeout` runs all the while that a request's own body is being sent.
_UPLOAD_TIMEOUTS = {"read_timeout": "30min"}
_KEYS_TRUSTED_SECONDS = 1.0
_URL_SECRETS = re.compile(r"(?<=://)[^/\s]*@|\?[^\s\"')]+")
_PAST_THE_END = re.compile(r"416 Range Not Satisfiable|Wanted range starting at")
_STATUS = re.compile(r"status code: (\d{3})[A-Za-z ]*")
_CODE = re.compile(r"<Code>(\w+)</Code>")
_NETWORK_FAULT = re.compile(r"HttpError \{\s*kind: (\w+)")
_BAD_KEYS = ("ExpiredToken", "InvalidToken", "TokenRefreshRequired")


class PastTheEnd(Exception):
    """The range asked for starts after the object's last byte."""


class Conflict(Exception):
    """A conditional write was refused, because the object has changed or is changing."""


def no_conditional_writes(name: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"cannot write {name}: the object store lacks conditional writes (If-Match and "
        "If-None-Match), without which one writer could change another's rows; write to a folder "
        "and upload that, or use a provider that has them"
    )


class Bucket:
    """Safe to share by threads. A `patient` one is for large uploads."""

    def __init__(self, scheme: str, name: str, patient: bool) -> None:
        self.address = self._scheme, self._name = scheme, name
        self._patient = patient
        self._class = getattr(import_extra("obstore.store", "cloud"), SCHEMES[scheme][0])
        self._keys = AwsKeys() if scheme == "s3" and needs_aws_keys() else None
        self._lock = threading.Lock()
        self._client: Any = None
        self._settings: dict[str, str] = {}
        self._checked_at = self._refused_at = -_KEYS_TRUSTED_SECONDS

    def request(
        self, ask: Callable[[Any], T], name: str, retry_seconds: float, verb: str = "read"
    ) -> T:
        """`ask(client)`, repeated after passing faults. `name` and `verb` are for messages."""
        if _first_process() != os.getpid():  # obstore would wait for ever.
            raise StorageError(
                f"cannot {verb} {name}: this process was forked from one that had used an object "
                'store, whose threads do not survive a fork; start it with "spawn" or "forkserver"'
            )

        def attempt() -> T:
            client = self._current()
            try:
                with _typed_errors(name, verb):
                    return ask(client)
            except StorageUnavailableError:
                raise
            except (AccessDeniedError, StorageError):  # To a HEAD, expired keys are a bare 400.
                if (renewed := self._renewed(client)) is client:
                    raise
            with _typed_errors(name, verb):
                return ask(renewed)

        return retrying(attempt, retry_seconds)

    def _current(self) -> Any:
        with self._lock:
            if self._client is None:
                self._update(refused=False)
            elif self._keys and time.monotonic() - self._checked_at > _KEYS_TRUSTED_SECONDS:
                # The old keys may still be good. If they are refused, the error is raised then.
                with contextlib.suppress(Error):
                    self._update(refused=False)
            return self._client

    def _renewed(self, refused: Any) -> Any:
        with self._lock:
            # Where access is denied, each read in flight must not fetch keys of its own.
            rested = time.monotonic() - self._refused_at > _KEYS_TRUSTED_SECONDS
            if self._keys and self._client is refused:
                self._update(refused=rested)
                if rested:
                    self._refused_at = time.monotonic()
            return self._client

    def _update(self, *, refused: bool) -> None:
        try:
            settings = self._keys.settings(refused=refused) if self._keys else {}
        finally:
            self._checked_at = time.monotonic()
        if self._client is None or settings != self._settings:
            self._client, self._settings = self._connect(settings), settings

    def _connect(self, settings: dict[str, str]) -> Any:
        from obstore.exceptions import BaseError

        # Given as `client_options`, these would displace all such options of the environment.
        prefix = SCHEMES[self._scheme][1]
        timeouts = {k: v for k, v in _TIMEOUTS.items() if prefix + k.upper() not in os.environ}
        timeouts |= _UPLOAD_TIMEOUTS if self._patient else {}
        try:
            return self._class(self._name, retry_config={"max_retries": 0}, **timeouts, **settings)
        except (BaseError, OSError, ValueError) as failure:
            raise InvalidArgumentError(
                f"cannot use {self._scheme}://{self._name}: {_summary(str(failure))}; check the "
                "credentials and settings in the environment"
            ) from None


def shared_bucket(scheme: str, name: str, *, patient: bool = False) -> Bucket:
    """One for each bucket and settings, since a store is opened again for every window."""
    prefix = SCHEMES[scheme][1]
    settings = frozenset(item for item in os.environ.items() if item[0].startswith(prefix))
    return _bucket(scheme, name, patient, settings)


@functools.lru_cache(256)
def _bucket(scheme: str, name: str, patient: bool, settings: object) -> Bucket:
    return Bucket(scheme, name, patient)


@functools.cache
def _first_process() -> int:
    """The one that made the first request. A child that it forks inherits the answer."""
    return os.getpid()


@contextlib.contextmanager
def _typed_errors(name: str, verb: str) -> Iterator[None]:
    """obstore's errors quote URLs and replies, which can hold secrets, so none is chained."""
    from obstore import exceptions

    try:
        yield
    except Error:
        raise
    except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
        raise Conflict from None
    except NotImplementedError:  # They are turned off, as by AWS_CONDITIONAL_PUT=disabled.
        raise no_conditional_writes(name) from None
    except (exceptions.BaseError, OSError, ValueError) as failure:
        absent = isinstance(failure, FileNotFoundError | exceptions.NotFoundError)
        raise _meaning(name, verb, str(failure), absent) from None


def _meaning(name: str, verb: str, text: str, absent: bool) -> Exception:
    answer, coded, network = _STATUS.search(text), _CODE.search(text), _NETWORK_FAULT.search(text)
    status, code = int(answer[1]) if answer else 0, coded[1] if coded else ""
    if code in ("NoSuchBucket", "ContainerNotFound"):
        return NotFoundError(f"the bucket of {name} does not exist; check the URL")
    if absent:
        return FileNotFoundError(name)
    if _PAST_THE_END.search(text):
        return PastTheEnd()
    if status == 501 and verb == "write":
        return no_conditional_writes(name)
    why = f"{answer[0].removeprefix('status code: ').strip()} {code}".strip() if answer else ""
    if status in (401, 403) or code in _BAD_KEYS:
        return AccessDeniedError(
            f"the object store refuses access to {name} ({why}); check the credentials in the "
            f"environment, and that they may list the bucket and {verb} its objects"
        )
    if status in (408, 429) or (status >= 500 and status != 501) or code == "RequestTimeout":
        return StorageUnavailableError(
            f"cannot {verb} {name}: the object store answers {why}; check its health and its limits"
        )
    kind = StorageError
    detail = f" ({code})" if code else ""
    if network and not re.search(r"kind: Builder|InvalidCertificate", text):
        kind, detail = StorageUnavailableError, f" ({network[1]})"
    return kind(
        f"cannot {verb} {name}: {_summary(text)}{detail}; check the endpoint, the region and the "
        "network"
    )


def _summary(text: str) -> str:
    line = re.split(r"\n|<\?xml|<Error>", text)[0]
    return _URL_SECRETS.sub("", line)[:400].rstrip(": ")
