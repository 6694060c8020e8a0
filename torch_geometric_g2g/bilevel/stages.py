"""A recipe is a list of stages."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from ..data.pairs import Pairs
from ..learners.base import Learner
from ..tasks.base import SplitSource, StepPosition
from .progress import Progress

Penalty = Callable[[Pairs, Tensor], Tensor]

_ROUND_STEPS, _MAX_ROUND_LOSS_RATIO = 4, 0.95


@dataclass
class Stage:
    """A run of outer steps on the mean outer loss of some inner learners.

    With ``retain`` they see the retained pairs, and otherwise all candidates.
    With ``fixed_folds`` it keeps so many folds, and never reshuffles: a warm learner
    retains the labels that it has seen, and work on a fold can be reused. Each
    step averages over ``parts`` splits.
    """

    learners: list[Learner]
    steps: int
    retain: bool = False
    fixed_folds: int | None = None
    penalties: tuple[Penalty, ...] = ()
    patience: int | None = None
    parts: int = 1
    #: Whether the learners are surrogates for the user's model, whose loss is not
    #: theirs.
    uses_surrogates: bool = False
    #: Further steps, taken a round at a time while the validation loss falls fast.
    extra_steps: int = 0

    def get_position(
        self, progress: Progress, split_source: SplitSource
    ) -> StepPosition:
        fold = progress.steps_in_stage % min(
            split_source.num_folds, self.fixed_folds or split_source.num_folds
        )
        return StepPosition(
            progress.step, fold, -1 if self.fixed_folds else progress.step - fold
        )

    def is_over(self, progress: Progress) -> bool:
        is_stuck = (
            self.patience is not None and progress.steps_since_best >= self.patience
        )
        extra = progress.steps_in_stage - self.steps
        if is_stuck or not 0 <= extra < self.extra_steps:
            return is_stuck or extra >= 0
        losses = [step[-1] for step in progress.history[-2 * _ROUND_STEPS :]]
        before, after = sum(losses[:_ROUND_STEPS]), sum(losses[_ROUND_STEPS:])
        return extra % _ROUND_STEPS == 0 and not after < _MAX_ROUND_LOSS_RATIO * before


def penalize_added_weight(strength: float) -> Penalty:
    """Of two graphs that do equally well, prefers the one that adds less."""
    return lambda pairs, weight: (
        strength * (weight * (pairs.observed == 0)).sum() / pairs.size
    )


def penalize_removed_weight(strength: float) -> Penalty:
    """Leaves a graph as it is, unless a change does better."""

    def penalty(pairs: Pairs, weight: Tensor) -> Tensor:
        is_observed = pairs.observed > 0
        lost = ((1 - weight) * is_observed).sum() / is_observed.sum().clamp_min(1)
        return strength * lost

    return penalty
