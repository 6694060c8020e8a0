"""Any PyG model as the inner learner."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch_geometric.nn import MessagePassing

from ..data.objective import Objective
from ..ops.sampling import shuffle_items
from ..utils.module_state import clone_state, preserve_frozen_parameters
from ..weighting.fast import receptive_field
from ..weighting.fast.dropout import FastDropout, replace_dropout_modules
from ..weighting.fast.lazy_tensor import transpose_weight_storage
from ..weighting.inputs import Inputs
from ..weighting.probe import (
    collect_tensors,
    find_stack,
    has_functional_dropout,
    probe_model,
)
from ..weighting.readout import Readout
from ..weighting.replica import ModuleReplicas, clone_model
from ..weighting.runner import Runner
from ..weighting.signature import Forward
from .base import Learner, Predict, Schedule, State, TrainedModel, TrainingData
from .early_stopping import EarlyStopping
from .query import Instance, Query
from .unroll import (
    check_second_derivative,
    check_unrollable,
    load_optimizer_state,
    run_optimizer_steps,
    take_optimizer_step,
    twice_differentiable,
    unroll,
)

Regularizer = Callable[[nn.Module], Tensor]
Run = Callable[..., Tensor]

_EVALUATE_EVERY = 5
_EARLY_EPOCHS = 10  # Each of these is evaluated: some models overfit that soon.
_BATCH_SIZE = 2048  # Labelled nodes in a mini-batch of a graph with more edges.


class ModelLearner(Learner):
    """Trains ``model``, which is a private copy, from the weights ``initial``.

    ``sample`` is a tiny graph on which it runs, before it moves to ``device``.
    ``max_nodes`` is the size of a sampled subgraph, or ``None`` if the model needs all
    nodes.
    """

    name = 'model'

    def __init__(
        self,
        model: nn.Module,
        forward: Forward,
        sample: Inputs,
        readout: Readout,
        schedule: Schedule,
        device: torch.device,
        max_nodes: int | None = None,
        batch_size: int | None = None,
        regularizer: Regularizer | None = None,
    ) -> None:
        self.regularizer = regularizer
        self.model, self.forward, self.readout = model.eval(), forward, readout
        self.schedule, self.max_nodes, self.batch_size = schedule, max_nodes, batch_size
        initial, self.params = clone_state(model), _get_trainable_parameters(model)
        if not self.params:
            raise ValueError(
                "'inner' has no trainable parameter. Unfreeze some, "
                'or use a LaplacianRegInner'
            )
        if schedule.unroll_steps:
            check_unrollable(self._build_optimizer())
        self.runner = Runner(model, probe_model(model, forward, sample))
        if schedule.unroll_steps:
            check_second_derivative(
                'inner', partial(self._run_on_sample, sample), self.params
            )
        # A regulariser may read what `forward` stored for all nodes.
        may_crop = readout.level == 'node' and regularizer is None
        self.stack = find_stack(self.runner, forward, sample) if may_crop else {}
        self._mode = (
            FastDropout()
            if has_functional_dropout(self.runner, forward, sample)
            else nullcontext()
        )
        model.load_state_dict(initial)  # The probes move running statistics.
        self.initial = clone_state(model.to(device))
        self.params = _get_trainable_parameters(model)
        self._optimize_weight_layout()

    def _run_on_sample(self, sample: Inputs, params: list[Tensor]) -> Tensor:
        others = dict(zip(map(id, self.params), params, strict=True))
        outputs = collect_tensors(
            self.runner(self.forward, sample, others, training=False)
        )
        return torch.cat([out.flatten() for out in outputs])

    def solve(
        self, objective: Objective, inner: Query, state: State
    ) -> tuple[Predict, State]:
        schedule = self.schedule
        steps = schedule.steps - schedule.unroll_steps
        if state is None:
            # Even a warm model starts afresh: the weights passed in may have
            # been trained on its outer labels.
            self._reset()
            optimizer = self._build_optimizer()
            steps += schedule.burn_in * schedule.warm_start
        else:
            self.model.load_state_dict(self.initial | state['model'])
            optimizer = self._build_optimizer()
            load_optimizer_state(optimizer, state['optimizer'])

        self.model.train()
        if steps:
            fixed = self._prepare(inner, inner.instance.inputs.detach())
            run_optimizer_steps(
                optimizer, lambda: self._compute_loss(objective, fixed, inner.y), steps
            )
        run = self._prepare(inner)
        with twice_differentiable(inner.y.device):
            params, optimizer_state = unroll(
                optimizer,
                self.params,
                partial(self._compute_loss, objective, run, inner.y),
                schedule.unroll_steps,
            )
        if schedule.warm_start:
            with torch.no_grad():
                for parameter, new in zip(self.params, params, strict=True):
                    parameter.data = torch.empty_like(parameter).copy_(new)
            state = {'model': clone_state(self.model), 'optimizer': optimizer_state}

        # Running statistics depend on the graph in a way that leaves no
        # gradient, so normalisation layers go on using the batch's.
        for module in self.model.modules():
            module.training = isinstance(module, _NormBase)

        def predict(query: Query) -> Tensor:
            with twice_differentiable(query.y.device):
                return self._prepare(query)(params)

        return predict, state

    def train(self, objective: Objective, training: TrainingData) -> TrainedModel:
        self.model.load_state_dict(self.initial)
        optimizer, best, steps = self._build_optimizer(), EarlyStopping(self.initial), 0
        self.model.train()
        for epoch in range(1, training.epochs + 1):
            for query in self._iterate_minibatches(training.epoch()):
                run = self._get_runner(query)
                take_optimizer_step(
                    optimizer, self._compute_loss(objective, run, query.y)
                )
                steps += 1
            is_due = (
                epoch <= _EARLY_EPOCHS or epoch % _EVALUATE_EVERY == 0 or steps > epoch
            )
            if is_due or epoch == training.epochs:
                out, y = collect_predictions(self._predict, training.validation())
                loss = objective.compute_selection_loss(out, y)
                criterion = (
                    objective.compute_criterion(out, y) if objective.metric else loss
                )
                best.add(epoch, loss, criterion, self.model)
                self.model.train()
                # An epoch of a large graph is many steps.
                steps_per_epoch = steps / epoch if self.readout.level == 'node' else 1
                # With a rare class, a ranking metric stalls for long before it rises.
                may_stop = steps > epoch or objective.metric not in ('ap', 'f1')
                if may_stop and best.should_stop(
                    epoch, max(training.patience / steps_per_epoch, 3)
                ):
                    break
        best.update()
        self.model.load_state_dict(best.state)
        return TrainedModel(best.state, self._predict, best.curve)

    def clone_initial_model(self) -> nn.Module:
        self.model.load_state_dict(self.initial)
        model = clone_model(self.model)
        for p in filterfalse(is_lazy, model.parameters()):
            p.data, p.grad = p.data.contiguous(), None
        return model

    def load_trained_state(self, state: dict[str, Any]) -> TrainedModel:
        self.model.load_state_dict(state)
        return TrainedModel(clone_state(self.model), self._predict)

    @torch.no_grad()
    def _predict(self, query: Query) -> Tensor:
        self.model.eval()
        return self._get_runner(query)()

    def _iterate_minibatches(self, queries: Iterable[Query]) -> Iterator[Query]:
        """Splits the labelled nodes of a large graph. A plain stack of layers sees
        their whole receptive field, and any other model a subgraph around them.
        """
        for query in queries:
            instance, size = query.instance, self.batch_size
            is_large = self.readout.level == 'node' and _is_large(
                instance, self.max_nodes
            )
            if (
                self.readout.level == 'graph'
                or not (size or is_large)
                or len(query) <= (size or 0)
            ):
                yield query
                continue
            size = size or (_BATCH_SIZE if self.stack else _BATCH_SIZE // 4)
            order = shuffle_items(torch.arange(len(query), device=query.y.device))
            for rows in order.tensor_split(-(-len(order) // size)):
                part = query[rows]
                if is_large and self.max_nodes and not self.stack:
                    around = instance.sample_subgraph(part.index, self.max_nodes)
                    assert around.nodes is not None
                    part = Query(
                        around, torch.searchsorted(around.nodes, part.index), part.y
                    )
                yield part

    def _build_optimizer(self) -> Optimizer:
        return self.schedule.optimizer(self.params)

    def _compute_loss(
        self,
        objective: Objective,
        run: Run,
        y: Tensor,
        params: list[Tensor] | None = None,
    ) -> Tensor:
        replicas: list[ModuleReplicas] = []
        loss = objective.compute_loss(run(params, replicas.append), y)
        if self.regularizer is None:
            return loss
        return loss + self.regularizer(replicas[0].root)

    def check_losses(
        self, objective: Objective, training: TrainingData, original: nn.Module
    ) -> None:
        """Evaluates the user's ``loss`` and ``regularizer`` once. They must not read
        the ``original`` model, because a copy trains.
        """
        advice = (
            'The model that trains is a copy: pass terms that depend on its '
            "parameters or state as 'regularizer', a function of that copy"
        )
        query, replicas = (
            next(self._iterate_minibatches(training.epoch())),
            list[ModuleReplicas](),
        )
        self.model.eval()
        out = self._prepare(query)(None, replicas.append).detach()
        try:
            terms = {'loss': objective.compute_loss(out, query.y)}
        except AttributeError as error:
            raise ValueError(f"'loss' raised {error!r}. {advice}") from error
        if self.regularizer is not None:
            terms['regularizer'] = term = self.regularizer(replicas[0].root)
            if not isinstance(term, Tensor) or term.numel() != 1:
                raise TypeError(
                    f"'regularizer' must return a scalar tensor (got {term!r})"
                )
        params = _get_trainable_parameters(original)
        for name, term in terms.items():
            if term.requires_grad and any(
                gradient is not None
                for gradient in torch.autograd.grad(
                    term, params, retain_graph=True, allow_unused=True
                )
            ):
                raise ValueError(f"'{name}' reads the parameters of 'inner'. {advice}")
        if self.schedule.unroll_steps:
            check_second_derivative(
                'loss', lambda outs: objective.compute_loss(outs[0], query.y), [out]
            )

    def _get_runner(self, query: Query) -> Run:
        if query.prepared is None:
            query.prepared = self._prepare(query)
        return query.prepared

    def _prepare(self, query: Query, inputs: Inputs | None = None) -> Run:
        """The predictions for a query, as a function of other parameters."""
        inputs, readout, index = (
            inputs or query.instance.inputs,
            self.readout,
            query.index,
        )
        if readout.level == 'node':
            index = index - query.instance.get_type_offset(readout.store)
        # On a GPU, cropping synchronises with the host, so small graphs stay whole.
        is_crop_faster = index.device.type == 'cpu' or _is_large(
            query.instance, self.max_nodes
        )
        stack = self.stack if inputs.graphs else {}
        is_cropped = False
        if stack and len(index) >= inputs.graphs[0].shape[0]:
            inputs = inputs.split_by_layer(stack)
        elif stack and is_crop_faster:
            inputs, is_cropped = inputs.crop_to_nodes(self.stack, index), True
        inputs = readout.add_label_index(inputs, index)

        def run(
            params: list[Tensor] | None = None,
            on_replicas: Callable[[ModuleReplicas], None] | None = None,
        ) -> Tensor:
            def prepare_replicas(replicas: ModuleReplicas) -> None:
                replace_dropout_modules(replicas)
                if on_replicas is not None:
                    on_replicas(replicas)

            others = params and dict(zip(map(id, self.params), params, strict=True))
            with self._mode if self.model.training else nullcontext():
                out = self.runner(
                    self.forward, inputs, others or None, on_replicas=prepare_replicas
                )
            return readout.select_predictions(out, None if is_cropped else index)

        return run

    def _reset(self) -> None:
        """Draws new trainable parameters. Outer modules are reset last."""
        self.model.load_state_dict(self.initial)
        for p in self.params:
            p.data = p.data.contiguous()  # Draws fill a tensor in its order in memory.
        module: Any
        with preserve_frozen_parameters(self.model):
            for module in reversed(list(self.model.modules())):
                if hasattr(module, 'reset_parameters'):
                    module.reset_parameters()
        self._optimize_weight_layout()

    def _optimize_weight_layout(self) -> None:
        if self.regularizer is not None:  # It may call `view` on a parameter.
            return
        for layer, _ in self.runner.layers.values():
            if isinstance(layer, MessagePassing) and receptive_field.is_one_hop(layer):
                transpose_weight_storage(layer)


def _get_trainable_parameters(model: nn.Module) -> list[Tensor]:
    return [p for p in model.parameters() if p.requires_grad and not is_lazy(p)]


def _is_large(instance: Instance, max_nodes: int | None) -> bool:
    graph = instance.graph
    if graph is None or max_nodes is None or graph.size <= max_nodes:
        return False
    return (
        sum(len(edges.weight) for edges in instance.edges or graph.edges)
        > receptive_field.MAX_EDGES
    )


def collect_predictions(
    predict: Predict, queries: Iterable[Query]
) -> tuple[Tensor, Tensor]:
    """The outputs and labels of all examples."""
    out, y = zip(*((predict(query), query.y) for query in queries), strict=True)
    return torch.cat(out), torch.cat(y)
