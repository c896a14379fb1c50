"""Exact multi-task gradient balancing for PyTorch, on compiled kernels."""

from . import metrics, reference, schedules
from ._balancer.balancer import Balancer
from ._balancer.matrix_free import MatrixFree
from ._functional import barrier_qp, combine, gram, robgrad, simplex_qp
from ._methods.auto import AutoRobGrad
from ._methods.barrier import DynamicBarrier
from ._methods.cagrad import CAGrad
from ._methods.dual_cone import DualProj, UPGrad
from ._methods.dwa import DWA
from ._methods.fairness import FairGrad, NashMTL
from ._methods.famo import FAMO
from ._methods.fixed import Constant, Uniform
from ._methods.graddrop import GradDrop
from ._methods.group_dro import GroupDRO
from ._methods.method import Method
from ._methods.mgda import MGDA, PSMGD
from ._methods.rlw import RLW
from ._methods.robgrad import RobGrad
from ._methods.spectral import IMTLG, AlignedMTL, ConFIG
from ._methods.stch import STCH
from ._methods.stochastic import MoDo, SDMGrad
from ._methods.surgery import GradVac, PCGrad
from ._methods.uw import UW

__version__ = "0.1.0"

__all__ = [
    "DWA",
    "FAMO",
    "IMTLG",
    "MGDA",
    "PSMGD",
    "RLW",
    "STCH",
    "UW",
    "AlignedMTL",
    "AutoRobGrad",
    "Balancer",
    "CAGrad",
    "ConFIG",
    "Constant",
    "DualProj",
    "DynamicBarrier",
    "FairGrad",
    "GradDrop",
    "GradVac",
    "GroupDRO",
    "MatrixFree",
    "Method",
    "MoDo",
    "NashMTL",
    "PCGrad",
    "RobGrad",
    "SDMGrad",
    "UPGrad",
    "Uniform",
    "barrier_qp",
    "combine",
    "gram",
    "metrics",
    "reference",
    "robgrad",
    "schedules",
    "simplex_qp",
]
