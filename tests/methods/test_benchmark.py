import runpy
import sys

from tests.methods.catalogue import LARGE, METHODS


def test_the_benchmarks_time_every_method_that_has_a_peer(monkeypatch, capsys, set_threads):
    for module, options in (
        ("methods", ["--tasks", "2"]),
        ("method_steps", ["--tasks", "3", "--models", "convolutional", "--batch", "2"]),
    ):
        monkeypatch.setattr(sys, "argv", [module, *options, "--rounds", "1"])
        runpy.run_module(f"benchmarks.{module}", run_name="__main__")
    output = capsys.readouterr().out
    names = {name.partition("-")[0] for name in METHODS | LARGE}
    missing = {name for name in names if f"| {name} " not in output}
    assert missing == {"AutoRobGrad", "DynamicBarrier", "GroupDRO", "PSMGD", "RobGrad"}
