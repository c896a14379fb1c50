"""Builds the module, runs the GPU tests and benchmarks in under 9 minutes, and reports."""

import argparse
import os
import signal
import subprocess
import sys
import time
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).parents[1]
SECONDS = 520


class Stage(NamedTuple):
    title: str
    command: str  # the arguments of `python -m`
    share: int  # of the time; what it leaves goes to the later ones. 0 if they cannot do without it


def stages(architecture: int, small: bool) -> list[Stage]:
    tests = "pytest -q --tb=short -p no:cacheprovider --on-gpu tests/backends"
    steps = "benchmarks.step --device cuda --no-plot"
    if small:
        return [
            Stage("Build", "benchmarks.build", 0),
            Stage("Tests", f"{tests} -k each_formulation", 3),
            Stage("Kernels", "benchmarks.gpu_kernels --small", 1),
            Stage("Whole steps", f"{steps} --rounds 1 --models MLP --tasks 3 --batch 2", 2),
        ]
    return [
        Stage("Build", "benchmarks.build", 0),
        # Several at once, which also fills Triton's cache for the other stages.
        Stage("Compilation", f"tests.backends.compilation {architecture} --all", 6),
        Stage("Tests", f"{tests} tests/kernels", 4),
        Stage("Kernels", "benchmarks.gpu_kernels", 2),
        Stage("Whole steps", f"{steps} --rounds 3", 3),
    ]


def run(stage: Stage, limit: float) -> tuple[str, str]:
    """The verdict and the output. A stage that overruns is stopped, and keeps its output."""
    with subprocess.Popen(
        [sys.executable, "-u", "-m", *stage.command.split()],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=limit)
        except BaseException as error:
            os.killpg(process.pid, signal.SIGKILL)  # with its workers
            if not isinstance(error, subprocess.TimeoutExpired):
                raise
            return "OUT OF TIME", process.communicate()[0]
    return "FAILED" if process.returncode else "passed", output


def write_report(path: Path, heading: str, work: list[Stage], seconds: float) -> bool:
    """Returns whether every stage passed. Each is printed and saved as soon as it ends."""
    deadline, text, passed = time.monotonic() + seconds, f"# {heading}\n", True
    path.write_text(text, "utf-8")
    print(text, end="", flush=True)
    for index, stage in enumerate(work):
        start, shares = time.monotonic(), sum(later.share for later in work[index:])
        verdict, output = run(
            stage, (deadline - start) * (stage.share / shares if stage.share else 1)
        )
        passed &= verdict == "passed"
        section = f"\n## {stage.title}: {verdict}, {time.monotonic() - start:.0f} s\n"
        section += f"\n`python -m {stage.command}`\n\n```\n{output.strip()}\n```\n"
        print(section, end="", flush=True)
        text += section
        path.write_text(text, "utf-8")
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu_report.md"))
    parser.add_argument("--seconds", type=float, default=SECONDS, help="default: %(default)s")
    parser.add_argument("--small", action="store_true", help="try the command on tiny inputs")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    # The package cannot be asked, since it may not be built yet.
    if not find_spec("triton") or torch.version.hip or torch.cuda.get_device_capability() < (8, 0):
        parser.error("it needs Triton, and an NVIDIA GPU of compute capability 8.0 or later")
    from triton import __version__ as triton_version

    peer = f"TorchJD {version('torchjd')}" if find_spec("torchjd") else "no TorchJD"
    software = f"torch {torch.__version__}, Triton {triton_version}, {peer}"
    major, minor = torch.cuda.get_device_capability()
    heading = f"{torch.cuda.get_device_name()}: {software}"
    work = stages(10 * major + minor, options.small)
    passed = write_report(options.report, heading, work, options.seconds)
    print(f"\nReport: {options.report}")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
