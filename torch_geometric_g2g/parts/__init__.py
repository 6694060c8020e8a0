"""The parts of a G2G model, in the order in which they act."""

from .correlations import Correlations
from .feature_space import FeatureSpace
from .label_predictors import LabelPredictors
from .pair_features import ObservedWeight, PairFeatures, Similarities
from .prior import Evidence
from .proposals import AllPairs, NearestNeighbors, RandomPairs
from .scorer import Encoder, PairScorer, Regressor, squared_difference

__all__ = [
    'AllPairs',
    'Correlations',
    'Encoder',
    'Evidence',
    'FeatureSpace',
    'LabelPredictors',
    'NearestNeighbors',
    'ObservedWeight',
    'PairFeatures',
    'PairScorer',
    'RandomPairs',
    'Regressor',
    'Similarities',
    'squared_difference',
]
