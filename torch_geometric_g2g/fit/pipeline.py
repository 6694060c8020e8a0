"""A fit from start to end: optimise the graph, select, and store the result."""

from dataclasses import replace

import torch

from ..bilevel.progress import Progress
from ..bilevel.result import FitResult, Score, Step
from ..bilevel.variants import Variant, list_laplacian_variants, propose_variants
from ..data.from_pyg import normalize_edge_format
from ..data.objective import Objective
from ..learners.laplacian import LaplacianRegInner
from ..learners.model import ModelLearner
from ..tasks.node import NodeTask
from ..transform import FittedState
from ..utils.module_state import InitialState, clone_state, rename_state_keys
from ..utils.rng import fork_rng
from .final_model import Outcome, build_divergence_error, compute_standard_error
from .inputs import Problem
from .optimization import optimize_graph, restore_best_step
from .selection import Comparison, FinalJob, compare_graphs, compute_margin


def run_fit(problem: Problem, initial_inner: InitialState) -> FitResult:
    """After an exception, the transform has the best outer step's state."""
    transform, model, task = problem.settings.transform, problem.model, problem.task
    initial_scorer, progress = transform.get_initial_scorer_state(), Progress()
    state = None
    try:
        for progress in optimize_graph(problem, initial_scorer):  # noqa: B007
            pass
        if not progress.best:
            raise build_divergence_error('outer step')
        variants = _propose_variants(problem)
        restore_best_step(problem, progress)
        state = FittedState(clone_state(model), initial_scorer)
        comparison = compare_graphs(problem, progress, variants)
        result, selected = _build_result(problem, comparison)
    except BaseException:
        if progress.best:
            if state is None:
                restore_best_step(problem, progress)
            transform.load_fitted_state(
                state or FittedState(model.state_dict(), initial_scorer)
            )
        raise

    model.keeps_given.fill_(not result.uses_learned)
    outputs = (
        task.iterate_outputs(comparison.learned_data) if result.uses_learned else ()
    )
    outputs = (
        (normalize_edge_format(data).to(task.data_device), edges)
        for data, edges in outputs
    )
    transform.load_fitted_state(
        FittedState(model.state_dict(), initial_scorer, outputs)
    )
    _update_inner(problem, comparison, selected, initial_inner)
    return result


def run_baseline(problem: Problem) -> Score:
    score = FinalJob(problem, 'given')().score
    return replace(score, out=score.out.to(problem.task.data_device))


def _propose_variants(problem: Problem) -> list[Variant]:
    if problem.model.metadata.is_scale_free:
        return list_laplacian_variants(problem.model, problem.task)
    if not (problem.stages[0].uses_surrogates and problem.stages[0].steps):
        return [Variant()]
    with fork_rng(problem.device, problem.seed, 'scale'):
        return problem.process_group.broadcast(
            propose_variants(problem.model, problem.task)
        )


def _build_result(
    problem: Problem, comparison: Comparison
) -> tuple[FitResult, Outcome]:
    """Also returns the outcome on the selected graph."""
    learned, given, task = comparison.learned, comparison.given, problem.task
    margin = compute_margin(problem, comparison)
    is_within_noise = given.criterion - learned.criterion < margin
    wins = learned.is_better_than(given) and not is_within_noise
    uses_learned = wins or not problem.settings.fallback
    selected = learned if uses_learned else given
    selected.check()
    changes, device = selected.changes.values(), task.data_device
    kept, dropped, added = (sum(counts[k] for counts in changes) for k in range(3))
    weight = sum(c.mean_weight * (c.kept + c.dropped) for c in changes)
    inner, outer, val = torch.stack(task.masks).to(device)
    return FitResult(
        learned=replace(learned.score, out=learned.score.out.to(device)),
        given=replace(given.score, out=given.score.out.to(device)),
        uses_learned=uses_learned,
        strength=weight / (kept + dropped) if kept + dropped else 1.0,
        metric=task.objective.metric_name,
        history=[Step(*step) for step in comparison.progress.history],
        best_step=comparison.progress.best_step,
        inner_mask=inner,
        outer_mask=outer,
        val_mask=val,
        num_kept=int(kept),
        num_dropped=int(dropped),
        num_added=int(added),
        seed=problem.seed,
        standard_error=compute_standard_error(
            task, Objective.compute_metric, learned, given, problem.device
        ),
        relations={k: v for k, v in selected.changes.items() if k is not None},
        num_labels=task.num_labels,
        criterion=task.objective.metric_name if task.objective.metric else 'loss',
        margin=margin if problem.settings.fallback else None,
        has_given_edges=problem.model.metadata.has_given_edges,
        uses_learned_metric=problem.model.metric.is_fitted,
    ), selected


def _update_inner(
    problem: Problem, comparison: Comparison, selected: Outcome, initial: InitialState
) -> None:
    """Gives the user's model its trained state, or the Laplacian its labels."""
    inner, task, learner = problem.settings.inner.eval(), problem.task, problem.learner
    if isinstance(inner, LaplacianRegInner):
        assert isinstance(task, NodeTask)
        (labels,) = comparison.learned_data.training.epoch()
        is_centered = bool(selected.score.state.get('is_centered', True))
        inner.cache_labels(
            task.objective, task.graph, task.readout.store, labels, is_centered
        )
        return
    assert isinstance(learner, ModelLearner)
    with torch.inference_mode(next(inner.parameters()).is_inference()):
        inner.load_state_dict(rename_state_keys(inner, selected.score.state))
    initial.record(rename_state_keys(inner, learner.initial), inner)
    for module in inner.modules():
        # A layer's cache holds the old graph.
        vars(module).update({k: None for k in vars(module) if k.startswith('_cached')})
