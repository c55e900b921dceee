#!/usr/bin/env bash
# Runs the kernels' tests under AddressSanitizer and UBSan: once with the instructions of this
# processor, and once with the portable C that others run. Takes the Python to use.
set -euo pipefail
cd "$(dirname "$0")/../../.."
python=$1 copy=$PWD/build/sanitized
include=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')

rm -rf "$copy" && mkdir -p "$copy"
cp -r storage/actfeed_storage "$copy"
kernels=$copy/actfeed_storage/kernels
for instructions in -UACTFEED_PORTABLE -DACTFEED_PORTABLE; do
  gcc -std=gnu11 -O1 -g -shared -fPIC -fsanitize=address,undefined -fno-sanitize-recover=all \
    "$instructions" -isystem "$include" "$kernels"/c/*.c -o "$kernels/_native.abi3.so"
  # Python's own allocator would hide small blocks, and the interpreter frees little at exit.
  PYTHONPATH=$copy PYTHONMALLOC=malloc ASAN_OPTIONS=detect_leaks=0 \
    LD_PRELOAD=$(gcc -print-file-name=libasan.so) "$python" - "$kernels" <<'PYTHON'
import sys

import pytest

from actfeed_storage.kernels import _native

assert _native.__file__.startswith(sys.argv[1]), _native.__file__
sys.exit(pytest.main(["-q", "--noconftest", "--capture=sys", "tests/storage/kernels"]))
PYTHON
done
