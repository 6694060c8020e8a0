"""Rejects candidates that cannot fit in memory, before they are built."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from ..data.input_graph import InputGraph
from ..utils.memory import get_total_memory
from .proposals import AllPairs, Proposal

_BYTES_PER_PAIR = 150


def check_memory(
    graph: InputGraph, proposals: Sequence[Any], scorer: nn.Module
) -> None:
    if graph.size < 1000:
        return
    sizes = graph.batch.bincount().cpu().double()
    built_in = [p for p in proposals if isinstance(p, Proposal)]
    most = AllPairs().estimate_pair_count(sizes)
    count = float(
        most.minimum(
            sum((p.estimate_pair_count(sizes) for p in built_in), 0 * most)
        ).sum()
    )
    byte_count, cause = count * _BYTES_PER_PAIR, "'num_neighbors' and 'num_samples'"
    if AllPairs() in built_in:
        # Training holds the scorer's activations for every pair of a complete
        # graph. Other candidates are few, or are scored a subgraph at a time.
        layers = [m for m in scorer.modules() if isinstance(m, nn.Linear)]
        byte_count += 8 * count * sum(layer.out_features for layer in layers)
        cause = "'complete=True'"
    if byte_count > (capacity := get_total_memory(graph.device)):
        raise ValueError(
            f'With {cause}, {graph.size:,} nodes give {count:,.0f} candidate pairs. '
            f'They need about {byte_count / 1e9:,.0f} GB, and the device has '
            f"{capacity / 1e9:,.0f} GB. Use a small 'num_neighbors' instead"
        )
