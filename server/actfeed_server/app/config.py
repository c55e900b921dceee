"""From flags, `ACTFEED_*` variables and a TOML file, in that order of precedence, to `Settings`."""

import dataclasses
import os
import re
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from actfeed_proto.errors import InvalidArgumentError
from actfeed_server.app.settings import Settings
from actfeed_server.engine.folders import is_folder_of_stores
from actfeed_server.limits import Limits
from actfeed_server.toml_files import read_toml, refuse_unknown
from actfeed_storage.base.sizes import parse_size
from actfeed_storage.io.locations import short_name
from actfeed_storage.read.opening import ReadOptions, is_url

_PREFIX = "ACTFEED_"
_DISK_CACHE_BYTES = 64 << 30
_MAX_NUMBER = 1_000_000
_MAX_PORT = 65535
_WORDS = {"true": True, "yes": True, "on": True, "1": True}
_WORDS |= {"false": False, "no": False, "off": False, "0": False}
# A feed's token, the test suite's, and what Kubernetes sets for services named actfeed*.
_NOT_SETTINGS = re.compile(
    r"ACTFEED_(TOKEN|TEST_.*|(.+_)?(SERVICE_HOST|SERVICE_PORT(_.+)?|PORT_\d+_(TCP|UDP|SCTP).*))=.*"
    r"|ACTFEED_(.+_)?PORT=(tcp|udp|sctp)://.*",
    re.DOTALL,
)


class _Given(NamedTuple):
    """A value as text, or as TOML typed it. Relative paths in it start from `base`."""

    value: Any
    what: str
    base: Path = Path()

    def refuse(self, expected: str) -> NoReturn:
        raise InvalidArgumentError(f"{self.what} ({self.value!r}) must be {expected}")

    def text(self) -> str:
        if not isinstance(self.value, str) or not self.value or "\0" in self.value:
            self.refuse("text, and not empty")
        return self.value

    def address(self) -> str | None:
        return None if self.value in ("off", False) else self.text()

    def port(self) -> int | None:
        if self.value == "off" or self.value is False:
            return None
        return int(self._number(int, 0, "'off', or a port", _MAX_PORT))

    def path(self) -> Path:
        return (self.base / os.path.expanduser(self.text())).absolute()

    def size(self) -> int:
        if not isinstance(self.value, str | int | float):
            self.refuse("a size, such as '8GiB'")
        return parse_size(self.value, self.what)

    def switch(self) -> bool:
        if (word := str(self.value).strip().lower()) not in _WORDS:
            self.refuse("true or false")
        return _WORDS[word]

    def seconds(self) -> float:
        return self._number(float, 0, "a number of seconds")

    def whole(self) -> int:
        return int(self._number(int, 1, "a whole number"))

    def choice(self, *choices: str) -> str:
        if self.value not in choices:
            self.refuse(" or ".join(map(repr, choices)))
        return str(self.value)

    def stores(self) -> list[tuple[str | None, str]]:
        """Each store's name, if it was given one, and its location."""
        entries = self.value
        if isinstance(entries, dict):
            return [(name, self._replace(value=at)._location()) for name, at in entries.items()]
        listed = entries if isinstance(entries, list) else [entries]
        return [self._replace(value=entry)._store() for entry in listed]

    def _store(self) -> tuple[str | None, str]:
        """`NAME=LOCATION`, unless the whole is a path, as in a sweep's `lr=1e-3/acts.zarr`."""
        name, named, rest = self.text().partition("=")
        if not named or "/" in name:
            return None, self._location()
        location = self._replace(value=rest)._location
        if not os.path.exists(self.path()):
            return name, location()
        if rest and os.path.exists(location()):
            self.refuse(
                f"one store, but both that path and {rest!r} exist; start it with ./ for the "
                "first, or give the second's absolute path after the ="
            )
        return None, self._location()

    def _location(self) -> str:
        return self.text() if is_url(self.text()) else str(self.path())

    def _number(
        self, kind: Callable[[str], float], least: int, expected: str, most: int = _MAX_NUMBER
    ) -> float:
        try:
            number = kind(str(self.value))
        except ValueError:
            number = -1
        if not least <= number <= most:
            self.refuse(f"{expected} from {least} to {most:,}")
        return number


_Parsers = Mapping[str, Callable[[_Given], Any]]

_READ_KEYS: _Parsers = {
    "missing_chunks": lambda given: given.choice("error", "fill"),
    "direct_io": _Given.switch,
    "disk_cache": _Given.path,
    "disk_cache_size": _Given.size,
}
_KEYS: _Parsers = {
    "stores": _Given.stores,
    "listen": _Given.text,
    "metrics": _Given.address,
    "health": _Given.address,
    "bulk_port": _Given.port,
    "memory": _Given.size,
    "threads": _Given.whole,
    "insecure": _Given.switch,
    "tls_cert": _Given.path,
    "tls_key": _Given.path,
    "tls_client_ca": _Given.path,
    "tokens": _Given.path,
    "drain_seconds": _Given.seconds,
    "idle_seconds": _Given.whole,
    "max_streams": _Given.whole,
    "log_format": lambda given: given.choice("json", "text"),
    "address_file": _Given.path,
    **_READ_KEYS,
}


def load_options(flags: Mapping[str, object], environ: Mapping[str, str]) -> dict[str, Any]:
    """The checked value of each key that was set. `flags` has None for a flag not given."""
    given = _variables(environ, [*_KEYS, "config"])
    ours = _without_others(environ)
    known = [_PREFIX + key.upper() for key in [*_KEYS, "config"]]
    refuse_unknown((n for n in ours if n.startswith(_PREFIX)), known, "variable", "the environment")
    for key, value in flags.items():
        if value is not None:
            given[key] = _Given(value, "STORE" if key == "stores" else f"--{key}".replace("_", "-"))
    if config := given.pop("config", None):
        path = config.path()
        document = read_toml(path, "the config file")
        refuse_unknown(document, _KEYS, "key", str(path))
        if not isinstance(document.get("tokens", ""), str):  # Do not quote them in the error.
            raise InvalidArgumentError(
                f"tokens in {path} must be a path; put the [[tokens]] in a file of their own"
            )
        for key, value in document.items():
            given.setdefault(key, _Given(value, f"{key} in {path}", path.parent))
    return {key: _KEYS[key](value) for key, value in given.items()}


def settings_from(options: Mapping[str, Any]) -> Settings:
    if not options.get("stores"):
        raise InvalidArgumentError(
            "there is nothing to serve; name a store or a folder of stores, as in "
            "`actfeed serve acts.zarr`, or set `stores` in the config file"
        )
    stores: dict[str, str] = {}
    folders: list[tuple[str, Path]] = []
    for given_name, location in options["stores"]:
        if not is_url(location) and is_folder_of_stores(Path(location)):
            folders.append((f"{given_name}/" if given_name else "", Path(location)))
            continue
        name = given_name or short_name(location)
        if not (name and name.isprintable()):
            raise InvalidArgumentError(f"{name!r} cannot name a store; give it one with NAME=")
        if name in stores:
            raise InvalidArgumentError(f"two stores are named {name!r}; rename one with NAME=")
        stores[name] = location
    limits = Limits(
        streams=options.get("max_streams", Limits.streams),
        idle_seconds=options.get("idle_seconds", Limits.idle_seconds),
    )
    plain = {field.name for field in dataclasses.fields(Settings)} & options.keys() - {"stores"}
    return Settings(
        stores,
        folders=tuple(folders),
        read=_read_options(options),
        limits=limits,
        **{key: options[key] for key in plain},
    )


def read_options_from(environ: Mapping[str, str]) -> ReadOptions:
    """For a private daemon, which takes no other setting from the environment."""
    given = _variables(environ, list(_READ_KEYS))
    return _read_options({key: _KEYS[key](value) for key, value in given.items()})


def _without_others(environ: Mapping[str, str]) -> dict[str, str]:
    return {n: v for n, v in environ.items() if not _NOT_SETTINGS.fullmatch(f"{n}={v}")}


def _variables(environ: Mapping[str, str], keys: list[str]) -> dict[str, _Given]:
    """An empty variable counts as unset, since that is what a template leaves."""
    names = {key: _PREFIX + key.upper() for key in keys}
    ours = _without_others(environ)
    given = {key: _Given(ours[name], name) for key, name in names.items() if ours.get(name)}
    if stores := given.get("stores"):
        try:
            given["stores"] = stores._replace(value=shlex.split(stores.value))
        except ValueError:
            stores.refuse("stores separated by spaces, and quoted as in a shell")
    return given


def _read_options(options: Mapping[str, Any]) -> ReadOptions:
    if "disk_cache_size" in options and "disk_cache" not in options:
        raise InvalidArgumentError("--disk-cache-size needs a folder; give it with --disk-cache")
    return ReadOptions(
        missing_chunks=options.get("missing_chunks", "error"),
        direct_io=options.get("direct_io", True),
        disk_cache=options.get("disk_cache"),
        disk_cache_bytes=options.get("disk_cache_size", _DISK_CACHE_BYTES),
    )
