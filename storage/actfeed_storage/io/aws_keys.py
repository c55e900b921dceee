"""AWS keys from profiles, roles and SSO, which obstore does not find by itself."""

import os
from typing import Any

from actfeed_proto.errors import (
    AccessDeniedError,
    Error,
    InvalidArgumentError,
    StorageUnavailableError,
)
from actfeed_storage.base.extras import import_extra

_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}


def needs_aws_keys() -> bool:
    """False if the environment holds the keys, or asks for requests without any."""
    unsigned = os.environ.get("AWS_SKIP_SIGNATURE", "").lower() in ("1", "true", "on", "yes", "y")
    return not (unsigned or os.environ.get("AWS_ACCESS_KEY_ID"))


class AwsKeys:
    """boto3 renews keys that it knows to expire, but reads its files only once."""

    def __init__(self) -> None:
        self._provider: Any = None
        self._stamps: list[object] = []

    def settings(self, *, refused: bool) -> dict[str, str]:
        """The keys and region for an `S3Store`. Keys that were `refused` are fetched anew."""
        boto3 = import_extra("boto3", "cloud")
        from botocore.exceptions import BotoCoreError, ClientError
        from obstore.auth.boto3 import Boto3CredentialProvider

        stamps = [_stamp(os.environ.get(name, default)) for name, default in _FILES.items()]
        try:
            if refused or stamps != self._stamps:
                # boto3 reads only AWS_DEFAULT_REGION by itself, and needs a region for a role.
                session = boto3.Session(region_name=os.environ.get("AWS_REGION") or None)
                self._provider, self._stamps = Boto3CredentialProvider(session), stamps
            # Left to call boto3 itself, obstore would keep keys for 30 minutes, even expired ones.
            keys = self._provider()
        except (BotoCoreError, ClientError, OSError, EOFError, ValueError, RuntimeError) as failure:
            raise _typed(failure) from None
        settings = {key: keys[key] for key in ("access_key_id", "secret_access_key", "token")}
        settings |= self._provider.config
        return {name: value for name, value in settings.items() if value}


def _stamp(path: str) -> object:
    try:
        found = os.stat(os.path.expanduser(path))
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns


def _typed(failure: Exception) -> Error:
    from botocore import exceptions as boto

    if "Received None from session.get_credentials" in str(failure):
        return AccessDeniedError(
            "found no AWS credentials; set AWS_PROFILE, or AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, or for a public bucket AWS_SKIP_SIGNATURE=true"
        )
    cause = f"cannot get AWS credentials: {str(failure).strip().rstrip('.')[:400]}"
    reply = failure.response if isinstance(failure, boto.ClientError) else {}
    status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    throttled = status == 429 or "Throttl" in reply.get("Error", {}).get("Code", "")
    unreachable = isinstance(failure, boto.ConnectionError | boto.HTTPClientError)
    if unreachable or throttled or status >= 500:
        return StorageUnavailableError(f"{cause}; check the network")
    mistakes = boto.ConfigParseError, boto.InvalidConfigError, boto.PartialCredentialsError
    if isinstance(failure, (boto.ProfileNotFound, *mistakes)):
        return InvalidArgumentError(f"{cause}; check AWS_PROFILE and the files in ~/.aws")
    return AccessDeniedError(f"{cause}; check the profile, or log in again, as by `aws sso login`")
