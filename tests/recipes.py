"""Runs the manual's commands."""

import contextlib
import re
import shlex

import pytest

from tests.docs import ROOT
from tests.support import run_cli


def recipes(page, command="harvest"):
    """The arguments of each such `actfeed` command in a page's `sh` blocks."""
    blocks = re.findall(r"^```sh\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.M | re.S)
    lines = "".join(blocks).replace("\\\n", " ").splitlines()
    return [shlex.split(line)[1:] for line in lines if line.startswith(f"actfeed {command} ")]


def run_recipe(page, output, folder):
    """Run, in `folder`, the one command of the page that writes `output`. Returns its path.

    The test is skipped if the command's model cannot be downloaded.
    """
    from transformers import AutoConfig

    [arguments] = [each for each in recipes(page) if each[each.index("-o") + 1] == output]
    try:
        AutoConfig.from_pretrained(arguments[1])
    except OSError as error:
        pytest.skip(f"cannot load {arguments[1]}: {error}")
    with contextlib.chdir(folder):
        outcome = run_cli(*arguments)
    assert outcome.code == 0, outcome.err
    return folder / output
