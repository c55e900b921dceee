"""The user's cache folder, for what can be worked out again."""

import os
from pathlib import Path


def user_cache_folder(name: str) -> Path | None:
    """`actfeed/NAME` there, which may not exist yet. None for a user with no home."""
    for base in (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")):
        if os.path.isabs(base):
            return Path(base, "actfeed", name)
    return None
