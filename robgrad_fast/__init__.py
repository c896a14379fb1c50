"""Exact multi-task gradient balancing for PyTorch, on compiled kernels."""

from . import _pickles, metrics, reference, schedules
from ._balancer.balancer import Balancer
from ._balancer.steps.matrix_free.settings import MatrixFree
from ._diagnostics.measure import diagnose
from ._functional import barrier_qp, combine, gram, robgrad, simplex_qp
from ._methods.aligned_mtl import AlignedMTL
from ._methods.auto_robgrad import AutoRobGrad
from ._methods.base.method import Method
from ._methods.cagrad import CAGrad
from ._methods.config import ConFIG
from ._methods.constant import Constant
from ._methods.dual_proj import DualProj
from ._methods.dwa import DWA
from ._methods.dynamic_barrier import DynamicBarrier
from ._methods.fairgrad import FairGrad
from ._methods.famo import FAMO
from ._methods.graddrop import GradDrop
from ._methods.gradvac import GradVac
from ._methods.group_dro import GroupDRO
from ._methods.imtl_g import IMTLG
from ._methods.mgda import MGDA
from ._methods.modo import MoDo
from ._methods.nash_mtl import NashMTL
from ._methods.pcgrad import PCGrad
from ._methods.psmgd import PSMGD
from ._methods.rlw import RLW
from ._methods.robgrad import RobGrad
from ._methods.sdmgrad import SDMGrad
from ._methods.stch import STCH
from ._methods.uniform import Uniform
from ._methods.upgrad import UPGrad
from ._methods.uw import UW
from ._warnings import BalancerWarning

_pickles.register_old_modules()

__version__ = "0.2.0"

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
    "BalancerWarning",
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
    "diagnose",
    "gram",
    "metrics",
    "reference",
    "robgrad",
    "schedules",
    "simplex_qp",
]
