"""What a fit reports."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor


class Step(NamedTuple):
    """One outer step."""

    #: Its number, from 0.
    step: int
    #: The inner learner, :obj:`"model"`, or :obj:`"laplacian"`, which in a
    #: warm-up has a linear GCN beside it.
    learner: str
    #: The loss on the outer examples, with the penalty.
    outer_loss: float
    #: The same learner's loss on the validation examples.
    val_loss: float


@dataclass(frozen=True)
class Score:
    """How a final model does on the validation examples."""

    #: The loss, at the best temperature for classes. Lower is better.
    loss: float
    #: The metric that :attr:`FitResult.metric` names.
    metric: float
    #: The model's output for each node, graph or pair of the data.
    out: Tensor = field(repr=False)
    #: The loss by epoch. Empty for the Laplacian.
    curve: dict[int, float] = field(repr=False)
    #: The model's :obj:`state_dict`, on the CPU. Empty for the Laplacian.
    state: dict[str, Any] = field(repr=False)


class Changes(NamedTuple):
    """What the transform does to the directed edges of one relation."""

    #: Edges of the input that its output has too.
    kept: int
    #: Those that it lacks.
    dropped: int
    #: Those that only the output has.
    added: int
    #: The mean factor on the input's edges, a dropped one counting 0. For a
    #: relation that was empty, the mean weight of the output's.
    mean_weight: float


@dataclass(frozen=True, repr=False)
class FitResult:
    """The outcome of :meth:`BilevelTrainer.fit`. Print it for a summary."""

    #: The final model on the learned graph.
    learned: Score
    #: The control: the same model and labels on the given graph.
    given: Score
    #: Whether the transform now returns the learned graph, not the given one.
    uses_learned: bool
    #: The mean factor on the weights of the given edges, a dropped one counting 0.
    strength: float
    #: The name of the scores' metric.
    metric: str
    #: The outer steps that ran.
    history: list[Step]
    #: The step whose state the transform has.
    best_step: int
    #: The examples whose labels trained the inner model.
    inner_mask: Tensor
    #: The examples whose labels trained the graph. Reshuffling pools them with
    #: the inner ones.
    outer_mask: Tensor
    #: The examples whose labels only selected.
    val_mask: Tensor
    #: Directed edges of the input that the transform's output has too.
    num_kept: int
    #: Those that it lacks.
    num_dropped: int
    #: Those that only the output has.
    num_added: int
    #: The seed, which repeats the fit.
    seed: int
    #: The standard error of :obj:`learned.metric - given.metric`, from a jackknife
    #: over the validation examples. It excludes the variance of training.
    standard_error: float = math.nan
    #: The :class:`Changes` to each relation, if the graph has types of edge.
    relations: dict[Any, Changes] = field(default_factory=dict)
    #: How many inner, outer and validation examples there are, with those of
    #: :obj:`val`.
    num_labels: tuple[int, ...] = ()
    #: What selected the graph on the validation examples: :obj:`"loss"`, or the metric.
    criterion: str = 'loss'
    #: The improvement in it that the learned graph needed, or :obj:`None` without
    #: :obj:`fallback`.
    margin: float | None = 0.0
    #: Whether the data had edges. If not, the control has a nearest-neighbour graph.
    has_given_edges: bool = True
    #: Whether candidates come from a metric that was learned from the labels.
    uses_learned_metric: bool = False

    def _describe_selection(self) -> str:
        learned, given = (
            score.loss if self.criterion == 'loss' else score.metric
            for score in (self.learned, self.given)
        )
        values = f'{self.criterion} {learned:.4g} against {given:.4g}'
        if self.margin is None:
            return f'No selection, because fallback=False. Validation {values}.'
        return f'Selected by validation {values}; required margin {self.margin:.2g}.'

    def __repr__(self) -> str:
        masks = (self.inner_mask, self.outer_mask, self.val_mask)
        inner, outer, val = self.num_labels or (int(mask.sum()) for mask in masks)
        rows = [
            f'{name:<14}{score.metric:>10.4f}{score.loss:>10.4g}'
            for name, score in (
                ('learned graph', self.learned),
                ('given graph' if self.has_given_edges else 'kNN graph', self.given),
            )
        ]
        gain = self.learned.metric - self.given.metric
        verdict = 'The transform uses the learned graph.'
        if not self.uses_learned:
            kept = 'given' if self.has_given_edges else 'kNN'
            verdict = f'The transform keeps the {kept} graph.'
        notes = [self._describe_selection()]
        if not self.has_given_edges:
            notes.append(
                'The data has no edges, so the control has a nearest-neighbour graph.'
            )
        before, after = (self.num_kept + n for n in (self.num_dropped, self.num_added))
        relations = [
            f'  {key}: {counts.kept:,} kept, {counts.dropped:,} dropped, '
            f'{counts.added:,} '
            'added; '
            f'mean weight {counts.mean_weight:.2f}'
            for key, counts in vars(self).get('relations', {}).items()
        ]
        return '\n'.join(
            [
                f'{"Validation":<14}{self.metric:>10}{"loss":>10}',
                *rows,
                f'{"difference":<14}{gain:>+10.4f} ± {self.standard_error:.4f} '
                '(standard error)',
                verdict,
                *notes,
                f'Edges: {before:,} before, {after:,} after; {self.num_kept:,} kept, '
                f'{self.num_dropped:,} dropped, '
                f'{self.num_added:,} added.',
                *relations,
                f'Labels: {inner:,} inner, {outer:,} outer, {val:,} validation. '
                f'Best step: {self.best_step} of {len(self.history)} run.',
            ]
        )
