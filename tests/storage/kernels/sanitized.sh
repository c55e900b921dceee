#!/usr/bin/env bash
# Runs the kernels' tests under AddressSanitizer and UBSan: with the instructions of this processor,
# with the portable C that others run, and as a processor without AVX-512. Takes the Python to use.
set -euo pipefail
cd "$(dirname "$0")/../../.."
python=$1 copy=$PWD/build/sanitized
include=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')

rm -rf "$copy" && mkdir -p "$copy"
cp -r storage/actfeed_storage "$copy"
kernels=$copy/actfeed_storage/kernels

# Takes a flag for the compiler, and the tests to run.
check() {
  gcc -std=gnu11 -O1 -g -shared -fPIC -fsanitize=address,undefined -fno-sanitize-recover=all \
    "$1" -isystem "$include" "$kernels"/c/*.c -o "$kernels/_native.abi3.so"
  # Python's own allocator would hide small blocks, and the interpreter frees little at exit.
  PYTHONPATH=$copy PYTHONMALLOC=malloc ASAN_OPTIONS=detect_leaks=0 \
    LD_PRELOAD=$(gcc -print-file-name=libasan.so) "$python" - "$kernels" "$2" <<'PYTHON'
import sys

import pytest

from actfeed_storage.kernels import _native

assert _native.__file__.startswith(sys.argv[1]), _native.__file__
sys.exit(pytest.main(["-q", "--noconftest", "--capture=sys", sys.argv[2]]))
PYTHON
}

check -UACTFEED_PORTABLE tests/storage/kernels
check -DACTFEED_PORTABLE tests/storage/kernels
supports=__builtin_cpu_supports
check "-D$supports(name)=($supports(name) && __builtin_strcmp(name, \"avx512f\"))" \
  tests/storage/kernels/test_quantized.py
