"""Algorithm 1: the outer loop."""

import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..learners.base import State
from ..parts.model import G2GModel
from ..tasks.base import Split, SplitSource
from ..utils.rng import fork_rng
from .distributed import ProcessGroup
from .progress import Progress
from .result import Step
from .stages import Stage

log = logging.getLogger('torch_geometric_g2g')


def compute_outer_loss(
    model: G2GModel, stage: Stage, split: Split, state: State
) -> tuple[Tensor, Tensor, State]:
    """The outer loss as a function of the model's parameters, the validation
    loss, and the inner learner's new state.
    """
    objective, graphs = split.objective, {}
    # The graph A = G2G(X, A_obs). Node labels are all on one, and samples on several.
    for instance in dict.fromkeys(query.instance for query in split[1:]):
        assert instance.candidates is not None
        is_trained_on = instance in (split.inner.instance, split.outer.instance)
        with torch.set_grad_enabled(is_trained_on):
            pairs, weight = model.compute_weights(instance.candidates, stage.retain)
            graphs[instance] = instance.replace_edges(pairs.to_graphs(weight))
        if instance is split.inner.instance:
            penalties = [penalize(pairs, weight) for penalize in stage.penalties]
    inner, outer, val = (
        query.with_instance(graphs[query.instance]) for query in split[1:]
    )

    losses, val_losses = [], []
    for learner in stage.learners:
        stage_objective = (
            objective.for_surrogates if stage.uses_surrogates else objective
        )
        predict, state = learner.solve(stage_objective, inner, state)
        losses.append(stage_objective.compute_outer_loss(predict(outer), outer.y))
        with torch.no_grad():
            val_losses.append(
                stage_objective.compute_selection_loss(predict(val), val.y)
            )
    return (
        torch.stack(losses).mean() + sum(penalties),
        torch.stack(val_losses).mean(),
        state,
    )


def run_outer_loop(
    model: G2GModel,
    split_source: SplitSource,
    stages: list[Stage],
    optimizer: Optimizer,
    progress: Progress,
    seed: int,
    process_group: ProcessGroup,
) -> Iterator[Progress]:
    """Takes the remaining steps. The state is consistent at each yield."""
    params, device = (
        [p for p in model.parameters() if p.requires_grad],
        model.strength.device,
    )
    while progress.stage < len(stages):
        stage, states = stages[progress.stage], dict(progress.states)
        if stage.steps == 0:
            progress = progress.advance_stage()
            continue
        position = stage.get_position(progress, split_source)
        with fork_rng(device, seed, 'predictors', position.step):
            split_source.prepare(model, position)

        losses = model.strength.new_zeros(2)
        for p in params:
            p.grad = torch.zeros_like(p)
        for part in process_group.get_local_indices(stage.parts):
            slot = f'{position.fold}/{part}'
            with fork_rng(device, seed, 'step', position.step, part):
                split = split_source.split(model, position)
                loss, val_loss, states[slot] = compute_outer_loss(
                    model, stage, split, states.get(slot)
                )
            if loss.requires_grad and params:
                (loss / stage.parts).backward(inputs=params)
            losses += torch.stack([loss.detach(), val_loss]) / stage.parts
        gradients: list[Any] = [p.grad for p in params]
        process_group.all_reduce([losses, *gradients])

        *values, size = torch.cat(
            [losses, sum(g.abs().sum() for g in gradients) + losses[:1]]
        ).tolist()
        if abs(size) < torch.inf:
            optimizer.step()
        else:
            log.warning(
                'Skipping outer step %d: its loss or gradient is not finite',
                position.step,
            )
            states = {}
        optimizer.zero_grad()

        step = Step(position.step, stage.learners[0].name, *values)
        progress = progress.record_step(step, states, model, split_source.window)
        if stage.is_over(progress):
            progress = progress.advance_stage()
            if progress.best:
                model.load_tensors(progress.best)
        yield progress
