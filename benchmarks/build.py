"""Builds the compiled module in place, with only a compiler and the pybind11 that torch ships.

`pip install -e .` needs the network to fetch its build tools, and a GPU machine may have none.
"""

import os
import shlex
import subprocess
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
MODULE = ROOT / "robgrad_fast" / f"_C{sysconfig.get_config_var('EXT_SUFFIX')}"
# As in setup.py, for Linux: Triton runs nowhere else.
FLAGS = ["-std=c++17", "-O3", "-ffp-contract=fast", "-fopenmp", "-fPIC", "-fvisibility=hidden"]


def is_up_to_date() -> bool:
    newest = max(path.stat().st_mtime for path in ROOT.glob("csrc/*/*"))
    return MODULE.exists() and MODULE.stat().st_mtime >= newest


def build() -> None:
    headers = sysconfig.get_path("include"), Path(torch.__file__).parent / "include"
    compiler = [*shlex.split(os.environ.get("CXX", "c++")), *FLAGS, *(f"-I{x}" for x in headers)]
    with tempfile.TemporaryDirectory() as folder:

        def compile_one(source: Path) -> Path:
            target = Path(folder, f"{source.parent.name}_{source.stem}.o")
            subprocess.run([*compiler, "-DNDEBUG", "-c", source, "-o", target], check=True)
            return target

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            objects = list(pool.map(compile_one, sorted(ROOT.glob("csrc/*/*.cpp"))))
        subprocess.run([*compiler, "-shared", *objects, "-o", MODULE], check=True)


if __name__ == "__main__":
    if is_up_to_date():
        print(f"{MODULE.name} is up to date")
    else:
        build()
        print(f"Built {MODULE.name}")
