"""Reads and checks everything that a fit needs, before any work is done."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from ..bilevel.distributed import ProcessGroup, resolve_device
from ..bilevel.stages import Stage
from ..learners.base import Learner
from ..learners.laplacian import LaplacianRegInner
from ..learners.laplacian_learner import LaplacianLearner
from ..learners.model import ModelLearner
from ..parts.metadata import Metadata
from ..parts.model import G2GModel
from ..serialization import migrations
from ..serialization.files import PathLike
from ..tasks.base import Task
from ..tasks.context import Context
from ..tasks.factory import build_task
from ..tasks.node import NodeTask
from ..utils.module_state import InitialState, can_load, rename_state_keys
from ..utils.rng import fork_rng, resolve_seed
from ..weighting.replica import clone_model
from .checkpoint import Checkpoint, describe_model
from .settings import Settings, build_inner_schedule, build_stages

# These do not change the outer steps, or cannot be compared.
_UNCHECKED_SETTINGS = ('progress', 'device', 'callback', 'regularizer', 'train_fn')
_METRIC_STEPS_PER_OUTER_STEP = 32


@dataclass
class Problem:
    """The bilevel problem of one fit. ``model`` is a copy of the transform's, and
    ``learner`` trains a copy of the user's model.
    """

    settings: Settings
    model: G2GModel
    task: Task
    learner: Learner
    checkpoint: Checkpoint
    device: torch.device
    seed: int
    #: What ``fit`` was given as ``data``.
    data: Any

    @property
    def process_group(self) -> ProcessGroup:
        return self.checkpoint.process_group

    @property
    def stages(self) -> list[Stage]:
        return build_stages(
            self.settings, self.task, self.learner, self.process_group.size
        )


@contextmanager
def read_problem(
    settings: Settings, initial: InitialState, path: PathLike | None, *inputs: Any
) -> Iterator[Problem]:
    """Inside, gradients are on, autocast is off, and the generators follow the seed.
    ``inputs`` are the data, ``val``, the masks and ``split``.
    """
    device = resolve_device(settings.device)
    checkpoint = Checkpoint(path, ProcessGroup.join(device))
    seed = checkpoint.restore_or_broadcast('seed', resolve_seed(settings.seed))
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        fork_rng(device, seed),
        torch.autocast(device.type, enabled=False),
    ):
        inner, restore = settings.inner, checkpoint.restore_or_broadcast
        model = copy.deepcopy(settings.transform).model.to(device).train()
        model.metadata = Metadata(
            is_canonical=restore('is_canonical', True),
            revision=restore('revision', Metadata.revision),
        )
        config = settings.transform.config
        if not model.metadata.is_canonical:
            config = migrations.migrate_config(config)
            model.options.top_k = config['top_k']
        context = Context(
            None if isinstance(inner, LaplacianRegInner) else inner,
            settings.forward,
            device,
            seed,
            *(settings.task, settings.loss, settings.metric),
            *(settings.reshuffle, settings.max_nodes, settings.batch_size),
            restore('splits_validation', settings._splits_validation),
        )
        task = build_task(context, model, settings.level, *inputs)
        level = task.readout.level
        task.outer_steps = restore('default_outer_steps', {level: task.outer_steps})[
            level
        ]
        task.burn_in = restore('burn_in', {level: task.burn_in})[level]
        if not model.metadata.revision:
            task.extra_warmup_steps = 0
        task.metric_steps = _METRIC_STEPS_PER_OUTER_STEP * (
            task.outer_steps if settings.outer_steps is None else settings.outer_steps
        )
        model.metadata.readout = task.readout
        model.metadata.retention_ratios = task.retention_ratios
        model.metadata.weight_attributes = context.weight_attributes
        model.metadata.is_scale_free = context.model is None
        if checkpoint.path is not None:
            _check_identity(settings, config, task, checkpoint)
        learner = _build_learner(settings, context, task, initial, checkpoint)
        if isinstance(learner, ModelLearner) and (
            settings.loss or settings.regularizer
        ):
            training = task.build_final_data(model, 'given', 1).training
            learner.check_losses(task.objective, training, inner)
        yield Problem(
            settings, model, task, learner, checkpoint, device, seed, inputs[0]
        )


def _check_identity(
    settings: Settings, config: dict[str, Any], task: Task, checkpoint: Checkpoint
) -> None:
    values = {
        key: value
        if isinstance(value, (int, str))
        else getattr(value, 'keywords', None)
        for key, value in vars(settings).items()
        if key not in _UNCHECKED_SETTINGS and key[0] != '_'
    }
    config = {
        key: value
        for key, value in config.items()
        if key not in ('scorer', 'candidates')
    }
    parts = settings.subgraphs or checkpoint.process_group.size
    checkpoint.check(
        values, config, parts, describe_model(settings.inner), task.describe_inputs()
    )
    checkpoint.check(task.compute_input_digests(), name='inputs')


def _build_learner(
    settings: Settings,
    context: Context,
    task: Task,
    initial: InitialState,
    checkpoint: Checkpoint,
) -> Learner:
    inner, schedule = settings.inner, build_inner_schedule(settings, task)
    if isinstance(inner, LaplacianRegInner):
        return LaplacianLearner(inner, schedule)
    assert schedule is not None and context.forward is not None
    # A parameter that `forward` never uses may still be lazy, and has no value.
    values = {k: v for k, v in initial.get_state(inner).items() if not is_lazy(v)}
    model = clone_model(inner)
    state = {k: v for k, v in model.state_dict().items() if is_lazy(v)}
    state |= rename_state_keys(model, checkpoint.restore_or_broadcast('model', values))
    if not can_load(model, state):
        raise checkpoint.build_mismatch_error()
    model.load_state_dict(state)
    can_sample = isinstance(task, NodeTask) and task.can_sample
    return ModelLearner(
        model,
        context.forward,
        context.sample,
        task.readout,
        schedule,
        context.device,
        settings.max_nodes if can_sample else None,
        settings.batch_size,
        settings.regularizer,
    )
