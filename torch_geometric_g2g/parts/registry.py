"""The built-in parts by name, which is how saved files refer to them."""

from dataclasses import asdict
from typing import Any

import torch
from torch import nn

from ..utils.rng import fork_rng
from .correlations import Correlations
from .pair_features import ObservedWeight, PairFeatures, Similarities
from .prior import Evidence
from .proposals import AllPairs, NearestNeighbors, RandomPairs
from .scorer import PairScorer

_PARTS: dict[str, Any] = {
    part.__name__: part
    for part in (
        Evidence,
        ObservedWeight,
        Similarities,
        Correlations,
        NearestNeighbors,
        RandomPairs,
        AllPairs,
    )
}


def serialize_part(part: Any) -> list[Any] | None:
    """A built-in's name and arguments, or ``None`` for a user's own part."""
    if _PARTS.get(type(part).__name__) is not type(part):
        return None
    return [
        type(part).__name__,
        part.options if isinstance(part, PairFeatures) else asdict(part),
    ]


def serialize_pair_features(scorer: nn.Module) -> list[Any] | None:
    return serialize_part(scorer.features) if type(scorer) is PairScorer else None


def build_part(name: list[Any]) -> Any:
    return _PARTS[name[0]](**name[1])


def build_scorer(features: list[Any], *sizes: int) -> PairScorer:
    """Draws nothing from the user's random generators."""
    with fork_rng(torch.device('cpu')), torch.device('cpu'):
        return PairScorer(build_part(features), *sizes)
