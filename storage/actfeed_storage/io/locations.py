"""Where a store lies: a path or a URL."""

import os
import re
import urllib.parse
from pathlib import Path

from actfeed_proto.errors import InvalidArgumentError

Location = str | os.PathLike[str]

BUCKET_SCHEMES = ("s3", "gs", "az")
WEB_SCHEMES = ("https", "http", "hf")

_URL = re.compile(r"([a-z][a-z0-9+.-]{0,15})://", re.I | re.A)
_BUCKET = re.compile(r"[\w.$-]+", re.A)


def url_scheme(location: Location) -> str:
    """In lower case, and empty for a path."""
    found = isinstance(location, str) and _URL.match(location)
    return found[1].lower() if found else ""


def is_url(location: Location) -> bool:
    return bool(url_scheme(location))


def is_zip(location: str) -> bool:
    """By its name. A folder may have such a name too."""
    return location.lower().endswith(".zip")


def short_name(location: str) -> str:
    """The last part of a store's location, without its suffixes."""
    name = os.path.basename(os.path.normpath(location))
    is_archive = is_zip(name) and not os.path.isdir(location)
    return (name[: -len(".zip")] if is_archive else name).removesuffix(".zarr")


def resolved(location: Location) -> str:
    """A URL as it is, or an absolute path."""
    text = os.fspath(location)
    if "\0" in text:
        raise InvalidArgumentError("the store's path has a NUL character in it; check the path")
    if text.startswith("file:///"):
        text = urllib.parse.unquote(text.removeprefix("file://"))
    return text if is_url(text) else str(Path(text).expanduser().absolute())


def bucket_parts(url: str) -> tuple[str, str, list[str]]:
    """The scheme, the bucket, and the names that make up the path."""
    scheme = url_scheme(url)
    bucket, _, path = url.partition("://")[2].partition("/")
    if not _BUCKET.fullmatch(bucket) or "?" in path:
        raise InvalidArgumentError(  # The URL is left out, since it may hold a secret.
            f"the store's URL must be {scheme}://BUCKET/PATH, with no credentials, port or "
            "query; set credentials and endpoints in the environment"
        )
    return scheme, bucket, [name for name in path.split("/") if name]


def writable(location: Location) -> str:
    """The absolute path or the plain URL of a store to be written, or a refusal."""
    text = os.fspath(location)
    if ":/" in text and text.partition(":/")[0] in BUCKET_SCHEMES and not is_url(text):
        raise InvalidArgumentError(
            f"{text} looks like a URL that became a Path, which drops a slash; give it as a str"
        )
    if not is_url(text := resolved(text)):
        if is_zip(text) and os.path.isfile(text):
            raise InvalidArgumentError(f"{text} can only be read; unzip it, and give that folder")
        return text
    if url_scheme(text) not in BUCKET_SCHEMES:
        raise InvalidArgumentError(
            f"actfeed does not write to {url_scheme(text)}:// URLs; give a folder, s3://, gs:// "
            "or az://, and publish the store from there"
        )
    scheme, bucket, names = bucket_parts(text)
    if names and is_zip(names[-1]):  # Readers would open a zip of that name in the store's place.
        raise InvalidArgumentError(
            f"{text} names a zip, which can only be read; give a URL that does not end in .zip"
        )
    return f"{scheme}://{'/'.join([bucket, *names])}"
