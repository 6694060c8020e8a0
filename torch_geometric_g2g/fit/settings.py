"""The trainer's options, their checks, and the defaults that depend on others."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ..bilevel.result import Step
from ..bilevel.stages import Penalty, Stage, penalize_added_weight
from ..data.metrics import METRICS, Metric
from ..data.objective import KINDS, Kind, Loss
from ..data.pairs import Pairs
from ..learners.base import Learner, Schedule
from ..learners.laplacian import LaplacianRegInner
from ..learners.laplacian_learner import LaplacianLearner
from ..learners.linear import LinearLearner
from ..learners.model import Regularizer
from ..learners.unroll import OptimizerFactory
from ..ops.graph import Graph
from ..tasks.base import Task
from ..tasks.factory import LEVELS
from ..transform import G2GTransform
from ..utils.module_state import InitialState
from ..utils.validation import check_choice, check_counts
from ..weighting.signature import Forward

OUTER_OPTIMIZER = partial(torch.optim.AdamW, lr=0.03, weight_decay=0.5, fused=True)
_MODEL_OPTIMIZER = partial(torch.optim.Adam, lr=0.01, fused=True)
_LAPLACIAN_OPTIMIZER = partial(torch.optim.Adam, lr=0.1, fused=True)
_MODEL_FOLDS = 1
_SPARSITY = 0.001


@dataclass(eq=False, repr=False)
class Settings:
    """``BilevelTrainer`` documents each of these."""

    transform: G2GTransform
    inner: nn.Module
    _: KW_ONLY
    outer_steps: int | None = None
    warmup_steps: int | None = None
    inner_steps: int | None = None
    unroll_steps: int = 2
    hypergradient: Literal['unroll', 'implicit', 'direct'] | None = None
    warm_start: bool = True
    reshuffle: bool = True
    patience: int | None = 20
    epochs: int = 200
    fallback: bool = True
    task: Kind | None = None
    loss: Loss | None = None
    penalty: Callable[[Tensor, Tensor], Tensor] | None = None
    inner_optimizer: OptimizerFactory | None = None
    outer_optimizer: OptimizerFactory | None = None
    max_nodes: int = 50_000
    subgraphs: int | None = None
    callback: Callable[[Step], Any] | None = None
    device: torch.device | str | None = None
    seed: int | None = None
    progress: bool = True
    forward: Forward | None = None
    metric: str | Metric | None = None
    batch_size: int | None = None
    level: Literal['node', 'link', 'graph'] | None = None
    regularizer: Regularizer | None = None
    train_fn: Callable[[nn.Module, Any], Any] | None = None
    #: Whether half of ``data.val_mask`` is the outer set, as in the paper.
    _splits_validation: bool = field(default=False, init=False)

    _start: InitialState = field(default_factory=InitialState, init=False)

    def __post_init__(self) -> None:
        self.validate()

    def validate(self) -> None:
        if not (
            isinstance(self.transform, G2GTransform)
            and isinstance(self.inner, nn.Module)
        ):
            raise TypeError(
                "'transform' must be a G2GTransform, and 'inner' a "
                'torch.nn.Module or a LaplacianRegInner, in this order'
            )
        check_counts(
            1,
            inner_steps=self.inner_steps,
            patience=self.patience,
            epochs=self.epochs,
            max_nodes=self.max_nodes,
            subgraphs=self.subgraphs,
            batch_size=self.batch_size,
        )
        check_counts(
            0,
            outer_steps=self.outer_steps,
            warmup_steps=self.warmup_steps,
            unroll_steps=self.unroll_steps,
            seed=self.seed,
        )
        check_choice('task', self.task, None, *KINDS)
        check_choice('level', self.level, None, *LEVELS)
        if not callable(self.metric):
            check_choice('metric', self.metric, None, *METRICS)
        if self.outer_steps is not None and (self.warmup_steps or 0) > self.outer_steps:
            raise ValueError(
                "'warmup_steps' exceeds 'outer_steps', which counts "
                "them too. Raise 'outer_steps'"
            )
        for name in (
            'loss',
            'penalty',
            'inner_optimizer',
            'outer_optimizer',
            'callback',
            'forward',
            'regularizer',
            'train_fn',
        ):
            if not (getattr(self, name) is None or callable(getattr(self, name))):
                raise TypeError(
                    f"'{name}' is not callable. Pass a function; for an "
                    'optimiser, one like partial(torch.optim.Adam, lr=0.01)'
                )
        for name in ('regularizer', 'train_fn'):
            if getattr(self, name) and isinstance(self.inner, LaplacianRegInner):
                raise ValueError(
                    f"'{name}' requires a model as 'inner' (got a LaplacianRegInner)"
                )
        build_inner_schedule(self)


def build_inner_schedule(
    settings: Settings, task: type[Task] | Task = Task
) -> Schedule | None:
    """How the inner learner iterates, or ``None`` for an exact solve."""
    is_model = not isinstance(settings.inner, LaplacianRegInner)
    if is_model:
        methods, default = (
            ['unroll', 'direct'],
            partial(_MODEL_OPTIMIZER, weight_decay=task.weight_decay),
        )
    else:
        exact = ['implicit'] if settings.inner.loss == 'squared' else []
        methods, default = [*exact, 'unroll'], _LAPLACIAN_OPTIMIZER
    check_choice('hypergradient', settings.hypergradient, None, *methods)
    method = settings.hypergradient or methods[0]
    if method == 'implicit':
        return None
    optimizer = settings.inner_optimizer or default
    warm = settings.warm_start and is_model
    steps = settings.inner_steps or max(4 if warm else 100, settings.unroll_steps)
    unrolled = min(settings.unroll_steps, steps) if method == 'unroll' else 0
    if not (unrolled or is_model):
        raise ValueError(
            "'unroll_steps' is 0, which leaves the Laplacian no "
            'gradient. Make it at least 1'
        )
    return Schedule(optimizer, steps, unrolled, warm, task.burn_in)


def build_stages(
    settings: Settings, task: Task, learner: Learner, processes: int
) -> list[Stage]:
    """A warm-up with two cheap surrogate learners, where the task has them, and then
    the user's own learner. A stage may have no steps.
    """
    penalties: tuple[Penalty, ...] = ()
    if settings.transform.model.options.retain == 'weight':
        penalties += (penalize_added_weight(_SPARSITY),)
    if (penalty := settings.penalty) is not None:

        def penalize_edges(pairs: Pairs, weight: Tensor) -> Tensor:
            graph = Graph.union(pairs.to_graphs(weight))
            return penalty(graph.edge_index, graph.weight)

        penalties += (penalize_edges,)
    stage = partial(
        Stage,
        penalties=penalties,
        patience=settings.patience and settings.patience * max(task.window // 4, 1),
        parts=settings.subgraphs or processes,
    )
    warmup, steps = settings.warmup_steps, settings.outer_steps
    is_default = warmup is None and steps is None
    steps = max(task.outer_steps, warmup or 0) if steps is None else steps
    if isinstance(learner, LaplacianLearner):
        return [stage([learner], steps)]
    warmup = (4 * steps // 5 if warmup is None else warmup) * task.has_surrogates
    surrogates = [LaplacianLearner(LaplacianRegInner()), LinearLearner()]
    folds = _MODEL_FOLDS if settings.warm_start else None
    return [
        stage(
            surrogates,
            warmup,
            uses_surrogates=True,
            fixed_folds=task.num_folds,
            extra_steps=task.extra_warmup_steps * is_default,
        ),
        stage([learner], steps - warmup, retain=True, fixed_folds=folds),
    ]
