"""Runs the outer steps of a fit, with its checkpoint, progress bar and callback."""

import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer
from tqdm import tqdm

from ..bilevel.outer_loop import run_outer_loop
from ..bilevel.progress import Progress
from ..bilevel.result import Step
from ..bilevel.stages import Stage
from ..parts.scorer import PairScorer
from ..serialization import migrations
from ..utils.module_state import clone_state
from .inputs import Problem
from .settings import OUTER_OPTIMIZER

log = logging.getLogger('torch_geometric_g2g')


def optimize_graph(
    problem: Problem, initial_scorer: dict[str, Any]
) -> Iterator[Progress]:
    """Yields the progress at the start, which may be a checkpoint's, and after each
    outer step.
    """
    model, stages, checkpoint = problem.model, problem.stages, problem.checkpoint
    config, lengths = problem.settings.transform.config, [s.steps for s in stages]
    saved = migrations.migrate_checkpoint(checkpoint.saved, model, config, lengths)
    if not isinstance(model.scorer, PairScorer):
        scorer_state = problem.process_group.broadcast(initial_scorer)
        model.scorer.load_state_dict(scorer_state)
    if saved:
        problem.task.metric_state = {
            name: saved['g2g_model'][f'metric.{name}']
            for name in model.metric.state_dict()
        }
    problem.task.start(model)
    optimizer, progress = build_outer_optimizer(problem), Progress()
    if saved:
        if not migrations.matches_features(saved, model):
            raise checkpoint.build_mismatch_error()
        optimizer.load_state_dict(saved.get('optimizer', optimizer.state_dict()))
        model.load_tensors(saved['g2g_model'])
        parts = problem.process_group.get_local_indices(stages[0].parts)
        progress = Progress(**saved['progress']).select_parts(parts)
    if not any(lengths):
        progress = Progress(best=clone_state(model))
    yield progress
    yield from run_stages(problem, stages, optimizer, progress, is_saved=True)


def build_outer_optimizer(problem: Problem) -> Optimizer:
    params: list[Any] = [p for p in problem.model.parameters() if p.requires_grad]
    # A scorer without parameters is evaluated as it is.
    params = params or [torch.zeros(1, device=problem.device, requires_grad=True)]
    return (problem.settings.outer_optimizer or OUTER_OPTIMIZER)(params)


def run_stages(
    problem: Problem,
    stages: list[Stage],
    optimizer: Optimizer,
    start: Progress,
    is_saved: bool = False,
) -> Iterator[Progress]:
    settings, model, group = problem.settings, problem.model, problem.process_group
    loop = run_outer_loop(
        model, problem.task, stages, optimizer, start, problem.seed, group
    )
    with tqdm(
        total=sum(stage.steps for stage in stages),
        initial=start.step,
        leave=False,
        desc='Learning the graph',
        disable=None if settings.progress and group.rank == 0 else True,
    ) as progress_bar:
        for progress in loop:
            yield progress
            if is_saved:
                problem.checkpoint.write(progress, model, optimizer)
            if group.rank == 0:
                step = Step(*progress.history[-1])
                log.debug('%s', step)
                progress_bar.set_postfix(val_loss=step.val_loss, refresh=False)
                progress_bar.update()
                if settings.callback is not None:
                    settings.callback(step)


def restore_best_step(problem: Problem, progress: Progress) -> None:
    if progress.best:
        problem.model.load_tensors(progress.best)
    problem.task.finish(problem.model.eval())
