"""Pictures of a fit. They need the extra ``[plot]``."""

from typing import Any

import matplotlib.pyplot as plt
import networkx as nx
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from torch import Tensor
from torch_geometric.data import Data

from .bilevel.result import FitResult
from .data.from_pyg import normalize_edge_format
from .transform import G2GTransform

__all__ = ['before_and_after', 'training_curves', 'weights']

_LEARNED, _GIVEN = 'tab:blue', 'tab:gray'
_MAX_LAYOUT_NODES = 5000


def training_curves(result: FitResult, ax: Axes | None = None) -> Axes:
    r"""Plots the losses over the outer steps, against the control.

    Args:
        result (FitResult): What :meth:`BilevelTrainer.fit` returned.
        ax (matplotlib.axes.Axes, optional): Where to draw.
    """
    ax = ax or plt.subplots(layout='constrained')[1]
    steps, learners, _, val = zip(*result.history, strict=True)
    ax.plot(steps, val, color=_LEARNED, label='during the outer steps')
    ax.plot(
        result.best_step, val[result.best_step], 'o', color=_LEARNED, label='best step'
    )
    if learners[0] != learners[-1]:
        ax.axvspan(0, learners.index(learners[-1]) - 0.5, color='0.94', label='warm-up')
    ax.axhline(
        result.learned.loss, color=_LEARNED, ls='--', label='final model, learned graph'
    )
    ax.axhline(result.given.loss, color=_GIVEN, ls='--', label='control, given graph')
    ax.set(xlabel='outer step', ylabel='validation loss')
    ax.legend()
    return ax


def weights(transform: G2GTransform, data: Data, ax: Axes | None = None) -> Axes:
    r"""Plots histograms of the learned weights of observed and added edges.

    Args:
        transform (G2GTransform): A trained transform.
        data (Data): The raw graph.
        ax (matplotlib.axes.Axes, optional): Where to draw.
    """
    ax = ax or plt.subplots(layout='constrained')[1]
    scored = transform.scored_pairs(data)
    parts = scored.values() if isinstance(scored, dict) else [scored]
    weight, observed, kept = (
        torch.cat([part[k] for part in parts]).cpu().numpy() for k in (1, 2, 3)
    )
    for mask, color, label in (
        (observed, _GIVEN, 'observed'),
        (kept & ~observed, _LEARNED, 'added'),
    ):
        ax.hist(
            weight[mask],
            bins=40,
            range=(0, 1),
            color=color,
            alpha=0.6,
            label=f'{label} ({mask.sum():,} pairs)',
        )
    ax.set(xlabel='learned weight', ylabel='pairs')
    ax.legend()
    return ax


def before_and_after(
    transform: G2GTransform,
    data: Data,
    *,
    pos: Tensor | None = None,
    color: Tensor | None = None,
    axes: Any = None,
) -> tuple[Axes, Axes]:
    r"""Draws the given and the learned graph, with the nodes in the same
    places. Stronger edges are darker.

    Args:
        transform (G2GTransform): A trained transform.
        data (Data): The raw graph.
        pos (torch.Tensor, optional): Positions :obj:`[N, 2]`.
            (default: a spring layout of the learned graph)
        color (torch.Tensor, optional): A class or value for each node.
        axes (optional): Two axes to draw on.
    """
    learned = transform(data)
    xy = _compute_layout(learned) if pos is None else pos.cpu().numpy()
    left, right = (
        plt.subplots(1, 2, figsize=(10, 5), layout='constrained')[1]
        if axes is None
        else axes
    )
    for ax, graph, title in ((left, data, 'given'), (right, learned, 'learned')):
        draw_graph(ax, xy, *_get_drawn_edges(graph), color)
        ax.set_title(f'{title}: {_get_drawn_edges(graph)[0].size(1):,} edges')
    return left, right


def draw_graph(
    ax: Axes,
    xy: np.ndarray,
    edge_index: Tensor,
    weight: Tensor | None,
    color: Tensor | None,
) -> None:
    weight = torch.ones_like(edge_index[0]) if weight is None else weight.flatten()
    if len(weight):
        # The more weight there is in all, the lighter each edge.
        strength = (weight / weight.max()).cpu().numpy()
        shade = np.zeros((len(weight), 4))
        shade[:, 3] = strength * min(0.6, 60 / strength.sum() ** 0.75)
        ax.add_collection(
            LineCollection(list(xy[edge_index.t().cpu()]), colors=shade, lw=0.5)
        )
    style: dict[str, Any] = (
        {}
        if color is None
        else dict(
            c=color.cpu().flatten(),
            cmap='viridis' if color.is_floating_point() else 'tab10',
        )
    )
    ax.scatter(
        xy[:, 0], xy[:, 1], s=min(30, max(6000 / len(xy), 2)), lw=0, zorder=2, **style
    )
    ax.set_axis_off()


def _get_drawn_edges(data: Data) -> tuple[Tensor, Tensor | None]:
    data = normalize_edge_format(data)
    return data.edge_index, data.edge_weight


def _compute_layout(data: Data) -> np.ndarray:
    size = data.num_nodes or 0
    if size > _MAX_LAYOUT_NODES:
        raise ValueError(
            f"{size:,} nodes are too many to lay out. Draw a subgraph, or pass 'pos'"
        )
    graph, (edge_index, weight) = nx.empty_graph(size), _get_drawn_edges(data)
    weight = torch.ones_like(edge_index[0]) if weight is None else weight
    graph.add_weighted_edges_from(
        zip(*edge_index.tolist(), weight.flatten().tolist(), strict=True)
    )
    return np.stack(list(nx.spring_layout(graph, seed=0).values()))
