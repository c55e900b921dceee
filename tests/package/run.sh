#!/usr/bin/env bash
# Installs the committed project as users do, outside the checkout, and uses each installation:
# from a wheel with the newest dependencies, from an sdist with and without a compiler, from a git
# URL, and with the oldest dependencies that pyproject.toml allows (torch aside). The wheel, the sdist
# and the git URL also run the README's example, which downloads its model. PYTHON picks the
# interpreter.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"${PYTHON:-python3}" -m venv env
pip() { env/bin/python -m pip --disable-pip-version-check --quiet "$@"; }
use() { pip check && env/bin/python "$root/tests/package/round_trip.py" "${1:-C}"; }
example() { PATH=$work/env/bin:$PATH python "$root/tests/package/readme.py" clone/README.md; }

git clone --quiet "$root" clone
pip install build
env/bin/python -m build --outdir dist clone > build.log # The wheel is built from the sdist.
pip install "$(grep '^torch==' "$root/constraints.txt")" dist/actfeed-*-cp311-abi3-*.whl
use
pip install "$(echo dist/actfeed-*.whl)[harvest]"
example

pip uninstall --yes actfeed
CC=no-such-compiler pip install --no-cache-dir dist/actfeed-*.tar.gz
use NumPy

pip uninstall --yes actfeed
pip install --no-cache-dir dist/actfeed-*.tar.gz
use
example

pip uninstall --yes actfeed
pip install "git+file://$root"
use
example

env/bin/python - > oldest.txt <<'PYTHON'
import tomllib

with open("clone/pyproject.toml", "rb") as file:
    for requirement in tomllib.load(file)["project"]["dependencies"]:
        if not requirement.startswith("torch"):
            print(requirement.partition(",")[0].replace(">=", "=="))
PYTHON
pip install -r oldest.txt
use
