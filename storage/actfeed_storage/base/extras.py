"""Imports the packages that only an extra installs."""

import importlib
from typing import Any

from actfeed_proto.errors import MissingExtraError


def import_extra(module: str, extra: str) -> Any:
    """The module, or an error that names the extra which brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"this needs {module.partition('.')[0]} ({error}); "
            f"install it with: pip install 'actfeed[{extra}]'"
        ) from error
