"""Learns a better graph for PyTorch Geometric, by bilevel optimisation."""

from . import datasets, paper, parts
from .bilevel.result import Changes, FitResult, Score, Step
from .learners.laplacian import LaplacianRegInner
from .parts.report import Audit, ScoredPairs
from .serialization.migrations import register_old_classes as _register_old_classes
from .serving.node_index import NodeIndex
from .trainer import BilevelTrainer
from .transform import G2GTransform
from .weighting.edge_weighted import EdgeWeighted
from .weighting.errors import UnsupportedModelError
from .weighting.fast.switch import fast_paths

__version__ = '0.3.0'

__all__ = [
    'Audit',
    'BilevelTrainer',
    'Changes',
    'EdgeWeighted',
    'FitResult',
    'G2GTransform',
    'LaplacianRegInner',
    'NodeIndex',
    'Score',
    'ScoredPairs',
    'Step',
    'UnsupportedModelError',
    'datasets',
    'fast_paths',
    'paper',
    'parts',
]

_register_old_classes()
