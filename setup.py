"""Builds the kernels. Everything else about the package is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

kernels = Extension(
    "actfeed_storage.kernels._native",
    sources=sorted(glob("storage/actfeed_storage/kernels/c/*.c")),
    depends=sorted(glob("storage/actfeed_storage/kernels/c/*.h")),
    extra_compile_args=["-std=gnu11", "-O3", "-fvisibility=hidden"],
    py_limited_api=True,
    optional=True,  # Without a compiler the package still installs, and runs on NumPy.
)
setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp311"}})
