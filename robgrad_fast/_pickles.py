"""Keeps loading the pickles of release 0.1, which name each class by the module it was then in."""

import importlib
import sys
import types

# The old module, and each of its classes' place today.
_MOVED = {
    "_balancer.backoff": {"Backoff": "_balancer.steps.matrix_free.backoff.Backoff"},
    "_balancer.matrix_free": {
        "MatrixFree": "MatrixFree",
        "Verdicts": "_balancer.steps.matrix_free.gram_operator.ProbeCache",
    },
    "_balancer.setting": {"Setting": "_balancer.inputs.parameters.Parameters"},
    "_methods.barrier": {"DynamicBarrier": "DynamicBarrier"},
    "_methods.context": {"Context": "_methods.base.context.Context"},
    "_methods.dual_cone": {"DualProj": "DualProj", "UPGrad": "UPGrad"},
    "_methods.fairness": {"FairGrad": "FairGrad", "NashMTL": "NashMTL"},
    "_methods.fixed": {"Constant": "Constant", "Uniform": "Uniform"},
    "_methods.method": {"Method": "Method"},
    "_methods.mgda": {"PSMGD": "PSMGD"},
    "_methods.settings": {"PerTask": "_methods.base.hyperparameters.PerTask"},
    "_methods.spectral": {"AlignedMTL": "AlignedMTL", "ConFIG": "ConFIG", "IMTLG": "IMTLG"},
    "_methods.state": {"Memory": "_methods.base.state.Memory"},
    "_methods.stochastic": {"MoDo": "MoDo", "SDMGrad": "SDMGrad"},
    "_methods.surgery": {"GradVac": "GradVac", "PCGrad": "PCGrad"},
}


def register_old_modules() -> None:
    for old_path, classes in _MOVED.items():
        name = f"{__package__}.{old_path}"
        old_module = sys.modules.setdefault(name, types.ModuleType(name))
        for old_name, place in classes.items():
            module, _, attribute = f"{__package__}.{place}".rpartition(".")
            setattr(old_module, old_name, getattr(importlib.import_module(module), attribute))
