"""Changes to the whole learned graph that gradient steps do not find. The final
model is trained on each, and validation picks one.

Normalised layers hardly notice the scale of the weights until the edges are as light
as a self-loop. So gradient steps reach a plateau, even where a low-weight graph is
best. And same-class neighbours are no candidates, because they change with the labels
of each fold.
"""

from typing import NamedTuple

import torch

from ..learners.linear import LinearLearner
from ..ops.graph import Graph
from ..parts.model import G2GModel
from ..tasks.base import StepPosition, Task
from ..tasks.node import NodeTask

_SAME_CLASS_WEIGHT = 0.9
# With so few labels for each output, same-class edges may raise the surrogate loss by
# up to this ratio: a model then often does worse than the self-trained predictors, and
# the surrogate learner not. Above the ratio, the predictors are too inaccurate.
_FEW_LABELS, _FEW_LABELS_MAX_LOSS_RATIO = 25, 1.25


class Variant(NamedTuple):
    """A factor on all weights, and the weight of a same-class edge."""

    scale: float = 1.0
    same_class: float = 0.0

    def apply(self, model: G2GModel) -> None:
        model.strength.fill_(self.scale)
        model.same_class.set(self.same_class)


# A variant is tried if the surrogate loss with it is below this multiple of the best
# loss without. The surrogate learner sees only some channels, so it underrates a graph
# that is almost absent. The first that qualifies is taken.
_MAX_LOSS_RATIOS = {Variant(2.0**-6): 1.03, Variant(2.0**-3): 0.95}


def list_laplacian_variants(model: G2GModel, task: Task) -> list[Variant]:
    """Its final solve is cheap, so no surrogate needs to rule a variant out."""
    assert isinstance(task, NodeTask)
    if not (model.is_sparse and model.can_add_same_class_edges(task.candidates)):
        return [Variant()]
    return [Variant(), Variant(1, _SAME_CLASS_WEIGHT)]


@torch.no_grad()
def propose_variants(model: G2GModel, task: Task) -> list[Variant]:
    """The one or two graphs that get a final training."""
    # Not a fixed fold, whose work is reused: same-class neighbours need its own
    # predictors.
    task.prepare(model, position := StepPosition(0, 0, 0))
    objective, inner, *others = task.split(model, position)
    candidates = inner.instance.candidates
    assert candidates is not None
    candidates = model.scoring.precompute_features(candidates) or candidates
    objective, y = objective.for_surrogates, torch.cat([q.y for q in others])

    def compute_loss(edges: list[Graph]) -> float:
        on_edges = inner.with_instance(inner.instance.replace_edges(edges))
        predict, _ = LinearLearner().solve(objective, on_edges, None)
        out = torch.cat([*map(predict, others)])
        return float(objective.compute_selection_loss(out, y))

    pairs, weight = model.compute_weights(candidates)
    base = compute_loss(pairs.to_graphs(weight))
    first = Variant()
    # On a sampled subgraph, same-class edges cannot be evaluated.
    if model.can_add_same_class_edges(candidates) and inner.instance.nodes is None:
        (same_class := Variant(1, _SAME_CLASS_WEIGHT)).apply(model)
        has_few_labels = sum(task.num_labels[:2]) <= _FEW_LABELS * len(
            objective.columns
        )
        max_ratio = _FEW_LABELS_MAX_LOSS_RATIO if has_few_labels else 1
        if (loss := compute_loss(model(candidates))) < max_ratio * base:
            first, base = same_class, min(base, loss)
        Variant().apply(model)
    for variant, limit in _MAX_LOSS_RATIOS.items():
        if compute_loss(pairs.to_graphs(variant.scale * weight)) < limit * base:
            return [first, variant]
    return [first]
