import runpy
import sys

from tests.methods.catalogue import METHODS


def test_the_benchmark_times_every_method_that_has_a_peer(monkeypatch, capsys, set_threads):
    monkeypatch.setattr(sys, "argv", ["methods", "--tasks", "2", "--rounds", "1"])
    runpy.run_module("benchmarks.methods", run_name="__main__")
    output = capsys.readouterr().out
    missing = {name for name in METHODS if f"| {name} " not in output}
    ours = {"AutoRobGrad", "AutoRobGrad-worst", "DynamicBarrier", "RobGrad"}
    assert missing == ours | {"GradDrop", "GroupDRO", "NashMTL-period", "PSMGD"}
