"""Trains the final models, and selects the graph on the validation labels."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from ..bilevel.progress import Progress
from ..bilevel.variants import Variant
from ..data.objective import Objective
from ..learners.model import ModelLearner
from ..tasks.base import FinalData, GraphChoice
from ..utils.module_state import clone_state
from .final_model import Outcome, compute_standard_error, train_final_model
from .inputs import Problem
from .optimization import build_outer_optimizer, restore_best_step, run_stages
from .user_training import build_user_data, run_train_fn

_MARGIN_SCALE = 0.5


@dataclass
class Comparison:
    """The final models on the best learned graph and on the given one."""

    learned: Outcome
    given: Outcome
    learned_data: FinalData
    progress: Progress
    #: How many learned graphs were compared.
    candidate_count: int


@dataclass
class FinalJob:
    """One final training. The control builds its data only when it runs."""

    problem: Problem
    choice: GraphChoice
    variant: Variant = field(default_factory=Variant)

    @cached_property
    def data(self) -> FinalData:
        problem = self.problem
        self.variant.apply(problem.model)
        return problem.task.build_final_data(
            problem.model, self.choice, problem.settings.epochs
        )

    def __call__(self) -> Outcome:
        problem, data = self.problem, self.data
        train = partial(problem.learner.train, problem.task.objective, data.training)
        if problem.settings.train_fn is not None:
            self.variant.apply(problem.model)
            train = partial(
                run_train_fn, problem, build_user_data(problem, self.choice)
            )
        if self.choice != 'learned':
            del self.data
        return train_final_model(
            train, problem.task, data, problem.device, problem.seed
        )


def compare_graphs(
    problem: Problem, progress: Progress, variants: list[Variant]
) -> Comparison:
    """Leaves the best learned graph in ``problem.model``.

    If the learned graph loses, the surrogate learners or the prior do not suit the
    user's model. The scorer may then restart from the given graph, with that model.
    """
    model = problem.model
    # Sums on a GPU have no fixed order, so the ranks differ in their last bits.
    model.load_tensors(problem.process_group.broadcast(model.state_dict()))
    may_retry = (
        isinstance(problem.learner, ModelLearner)
        and (problem.task.retries or not problem.settings.fallback)
        and bool(progress.history)
        and (problem.settings.train_fn is None or len(variants) == 1)
    )
    jobs = [FinalJob(problem, 'learned', variant) for variant in variants]
    graphs = [job.data for job in jobs]
    if not may_retry:
        problem.task.release()
    given, *learned = problem.process_group.run_jobs(
        [FinalJob(problem, 'control'), *jobs]
    )
    index = int(learned[-1].is_better_than(learned[0]))
    variants[index].apply(model)
    best = Comparison(learned[index], given, graphs[index], progress, len(variants))
    if not may_retry or best.learned.is_better_than(best.given):
        return best
    state = clone_state(model)
    if not model.scoring.reset_to_given_graph():
        return best

    Variant().apply(model.train())
    start = Progress(
        progress.history, stage_start=progress.step, best_step=progress.best_step
    )
    steps = run_stages(
        problem, problem.stages[-1:], build_outer_optimizer(problem), start
    )
    *_, retried = start, *steps
    restore_best_step(problem, retried)
    job = FinalJob(problem, 'learned')
    (outcome,) = problem.process_group.run_jobs([job])
    best.candidate_count += 1
    if outcome.is_better_than(best.learned):
        return replace(best, learned=outcome, learned_data=job.data, progress=retried)
    model.load_tensors(state)
    return replace(best, progress=replace(retried, best_step=progress.best_step))


def compute_margin(problem: Problem, comparison: Comparison) -> float:
    """By how much the learned graph's criterion must be lower than the control's. It
    grows with the noise of the validation set and the number of graphs compared.
    """
    task = problem.task
    if not (problem.settings.fallback and problem.model.metadata.has_given_edges):
        return 0.0
    error = compute_standard_error(
        task,
        Objective.compute_criterion,
        comparison.learned,
        comparison.given,
        problem.device,
    )
    z = _MARGIN_SCALE * math.sqrt(2 * math.log(1 + comparison.candidate_count))
    return z * error if math.isfinite(error) else 0.0
