"""Labels on the nodes of one graph, or of several side by side."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch_geometric.utils import index_to_mask

from ..data.from_pyg import get_device, normalize_edge_format
from ..data.labels import find_labelled_store, get_label_matrix
from ..data.masks import assign_roles, read_masks, split_stratified
from ..data.objective import Objective
from ..data.to_pyg import OutputEdges, build_output_edges, split_output_edges
from ..learners.base import TrainingData
from ..learners.metric_learning import Labels, fit_metric
from ..learners.query import Instance, Query
from ..ops.sampling import sample_neighborhood, shuffle_items
from ..parts.candidates import Candidates
from ..parts.label_predictors import Validation
from ..parts.model import G2GModel
from ..utils.rng import fork_rng
from ..weighting.readout import Readout
from .base import FinalData, GraphChoice, Split, StepPosition, Task
from .context import Context, filter_by_row_count, match_node_type

_FOLDS = 4
_OUTER_STEPS_WITH_RELATIONS = 16  # Each relation has its own weight to learn.
_RARE_SHARE = 0.1
_MAX_SEEDS = 512  # The labelled nodes around which a subgraph is grown.
_MAX_PREDICTOR_LABELS = 10_000
_MAX_VALIDATION_NODES = 10_000
_EARLY_STOPPING_EPOCHS = 50


class NodeTask(Task):
    """With ``reshuffle``, the inner and outer nodes are pooled, and each fold of
    them is the outer set in turn. The first ``data_node_count`` labelled nodes are
    those of the user's ``data``, and any others those of ``val``.
    """

    outer_steps, has_surrogates = 10, True
    retention_ratios = (0.3, 0.5)
    #: Whether the data is a batch that the fit made of the user's graphs.
    is_union = False
    candidates: Candidates
    #: The candidates with the label features of this step's fold.
    current: Candidates | None = None

    def __init__(
        self,
        context: Context,
        model: G2GModel,
        data: Any,
        masks: dict[str, Any],
        split: int | None,
        data_node_count: int | None = None,
    ) -> None:
        self.context, self.data_device = context, get_device(data)
        #: The user's own data, if the task is on exactly that.
        self.source = data if data_node_count is None else None
        # The model is first run without any label, to find its output.
        given = context.build_instance(data, {})
        self.graph = graph = model.read(given.data, refit=True)
        store = find_labelled_store(listed := normalize_edge_format(data))
        number = [other._key for other in listed.node_stores].index(store._key)
        # Labels are checked on the host, where reading a value waits for no device.
        y = get_label_matrix(store).cpu()
        found = read_masks(store, masks, split, y.device)
        blank = torch.zeros(2, len(y), dtype=torch.bool, device=graph.device)
        _set_masks(given, number, *blank)

        outputs, self.can_sample = None, True
        if context.model is not None:
            outputs = context.probe_outputs(given.data)
            count = context.sample.data.node_stores[number].num_nodes
            hint = 'Remove any pooling, or pass a dataset with graph labels'
            if count < len(y) and any(len(out) == len(y) for _, out in outputs):
                count = len(y)  # Its nodes are the rows of an embedding table.
            outputs = filter_by_row_count(
                outputs, count, 'node', hint, match_node_type(data, store._key)
            )
            self.can_sample = count < len(y) and all(
                'x' in other or 'n_id' in other for other in given.data.node_stores
            )
        allowed = torch.stack(list(found.values())).any(0)
        self.objective, y, usable, path = context.read_labels(y, allowed, outputs)
        self.readout = Readout('node', path, number, key=store._key)
        with fork_rng(graph.device, context.seed, 'roles'):
            roles = list(assign_roles(found, y, usable, context.split_validation))
        self.masks = [index_to_mask(ids, len(y))[:data_node_count] for ids in roles]
        decay_factor = _compute_rarity_factor(
            self.objective, y[torch.cat(roles[: 1 + context.reshuffle])]
        )
        self.weight_decay *= decay_factor
        y, roles = y.to(graph.device), [ids.to(graph.device) for ids in roles]
        self.objective = replace(
            self.objective, columns=self.objective.columns.to(graph.device)
        )
        self.num_labels = (len(roles[0]), len(roles[1]), len(roles[2]))
        training = torch.cat(roles[:2]) if context.reshuffle else roles[0]
        train_mask, val_mask = (
            index_to_mask(ids, len(y)) for ids in (training, roles[2])
        )
        given = context.build_instance(data, {store._key: train_mask})
        _set_masks(given, number, train_mask, val_mask)
        self.given = replace(given, graph=graph)
        self._raw = data, number, train_mask, val_mask

        # From here on, nodes have the input graph's numbers.
        kind = graph.node_types[number]
        self.own = torch.arange(kind.start, kind.stop, device=graph.device)[
            :data_node_count
        ]
        self.inner, self.outer, self.val = (ids + kind.start for ids in roles)
        self.y = y.new_zeros(graph.size, *y.shape[1:])
        self.y[kind.start : kind.stop] = y
        self.pool = torch.cat([self.inner, self.outer]).sort()[0]
        self.training = self.pool if context.reshuffle else self.inner
        self.num_folds = self.window = (
            min(_FOLDS, len(self.pool)) if context.reshuffle else 1
        )
        if len(graph.relation_groups) > 1:
            self.outer_steps = _OUTER_STEPS_WITH_RELATIONS
        self.is_large = graph.size > context.max_nodes and self.can_sample

    def describe_inputs(self) -> Any:
        stores = [
            {
                k: v
                for k, v in store.items()
                if k != 'y' and not k.endswith('_mask') and isinstance(v, Tensor)
            }
            for store in self.given.data.stores
        ]
        return (
            [sorted(store.items()) for store in stores],
            self.y,
            self.inner,
            self.outer,
            self.val,
        )

    def start(self, model: G2GModel) -> None:
        embeddings = model.adapt(self.graph, self.context.seed, len(self.pool))
        self.control, self.is_pairwise = (
            model.build_control_edges(self.graph, embeddings),
            model.scoring.is_pairwise,
        )
        if self.metric_state is not None:
            model.metric.load_state_dict(self.metric_state)
        elif model.can_learn_metric(embeddings):
            train, val = (Labels(ids, self.y[ids]) for ids in (self.training, self.val))
            with fork_rng(self.graph.device, self.context.seed, 'metric'):
                objective = self.objective.for_surrogates
                fit_metric(
                    model.metric, embeddings, objective, train, val, self.metric_steps
                )
        if model.metric.is_fitted:
            embeddings = model.embed_nodes(self.graph)
        self._by_fold: dict[int, Candidates | None] = {}
        # Pairs of a large graph are too many to merge anew at each step.
        self.redraws = model.sampler.num_samples > 0 and not self.is_large
        if self.redraws:
            self.embeddings, self.proposed = (
                embeddings,
                model.propose(embeddings, self.given.data).unique(),
            )
            model.sampler.store_pairs(self.graph, self.proposed[:0])
            self._resample_pairs(model, self.context.seed + 1)
        else:
            self.candidates = model.build_candidates(embeddings, self.given.data)
        if model.scoring.needs_calibration:
            self._fit_predictors(model, self.training)
            model.scoring.calibrate(self.candidates)

    def _resample_pairs(self, model: G2GModel, seed: int | None) -> None:
        keys = [self.proposed, model.sampler.get_sampled_pairs(self.graph)]
        keys += [] if seed is None else [model.sampler.draw(self.graph, seed)]
        self.candidates = model.describe(
            self.embeddings, self.embeddings.decode_pairs(keys)
        )

    def _fit_predictors(
        self, model: G2GModel, nodes: Tensor, validation: Validation | None = None
    ) -> None:
        targets, classes = (
            self.objective.to_targets(self.y[nodes]),
            self.objective.kind == 'classification',
        )
        model.scoring.fit_predictors(
            self.candidates, (nodes, targets, classes), validation
        )

    def _split_fold(self, position: StepPosition) -> tuple[Tensor, Tensor]:
        if not self.context.reshuffle:
            return self.inner, self.outer
        with fork_rng(self.graph.device, self.context.seed, 'folds', position.shuffle):
            folds = split_stratified(self.pool, self.y, self.num_folds)
        outer = folds.pop(position.fold)
        return torch.cat(folds), outer

    def prepare(self, model: G2GModel, position: StepPosition) -> None:
        if self.redraws:
            self._resample_pairs(model, self.context.seed + position.step + 1)
        is_fixed = position.shuffle < 0 and not (self.redraws or self.is_large)
        self.current = self._by_fold.get(position.fold) if is_fixed else None
        if self.current is not None:
            return
        inner = self._split_fold(position)[0]
        with (
            fork_rng(self.graph.device, self.context.seed, *position[1:])
            if is_fixed
            else nullcontext()
        ):
            self._fit_predictors(model, shuffle_items(inner)[:_MAX_PREDICTOR_LABELS])
        if is_fixed:
            self.current = model.scoring.precompute_features(self.candidates)
            self._by_fold[position.fold] = self.current
        if self.redraws:
            with torch.no_grad():
                keys = model.compute_weights(self.candidates)[0].keys
            model.sampler.store_pairs(
                self.graph, keys[~torch.isin(keys, self.proposed)]
            )

    def split(self, model: G2GModel, position: StepPosition) -> Split:
        roles, instance = (
            [*self._split_fold(position), self.val],
            replace(self.given, candidates=self.current or self.candidates),
        )
        if not self.is_large:
            return Split(
                self.objective, *(self._build_query(instance, ids) for ids in roles)
            )

        max_nodes, pattern = self.context.max_nodes, self.candidates.pairs.pattern
        count = min(_MAX_SEEDS, max(max_nodes // 10, 3)) // 3
        seeds = [shuffle_items(role)[:count] for role in roles]
        is_inner = index_to_mask(roles[0], self.graph.size)
        ids = sample_neighborhood(
            [pattern, pattern.transposed[0]], torch.cat(seeds), max_nodes, is_inner
        )
        instance = replace(
            instance, candidates=self.candidates.subgraph(ids), nodes=ids
        )
        seeds[0] = ids[is_inner[ids]]
        queries = (
            Query(instance, torch.searchsorted(ids, role), self.y[role])
            for role in seeds
        )
        return Split(self.objective, *queries)

    def _build_query(self, instance: Instance, nodes: Tensor) -> Query:
        return Query(instance, nodes, self.y[nodes])

    def finish(self, model: G2GModel) -> None:
        if self.redraws:
            self._resample_pairs(model, None)
        objective = self.objective.for_surrogates
        val = self.val[:: 1 + len(self.val) // _MAX_VALIDATION_NODES]

        def compute_loss(scores: Tensor) -> Tensor:
            out = objective.to_output(scores, scores.new_zeros(()))
            return objective.compute_selection_loss(out, self.y[val])

        self._fit_predictors(model, self.pool, Validation(val, compute_loss))
        self.current, self._by_fold = None, {}
        vars(self.candidates.pairs.pattern).pop('transposed', None)

    def iterate_outputs(
        self, final: FinalData
    ) -> Iterator[tuple[Any, list[OutputEdges]]]:
        ((graph, edges),) = final.changes()
        assert edges is not None
        outputs_by_store = build_output_edges(data := self.given.data, graph, edges)
        if self.is_union and self.is_pairwise:
            yield from split_output_edges(data, outputs_by_store)
        if self.source is not None:
            yield self.source, outputs_by_store

    def build_training_data(self) -> Any:
        data, number, train_mask, val_mask = self._raw
        instance = self.context.build_instance(
            data, {self.readout.key: train_mask | val_mask}
        )
        _set_masks(instance, number, train_mask, val_mask)
        out = instance.bare or instance.data
        for store in out.edge_stores:
            if store.get('adj_t') is True:
                del store.adj_t
        return out

    def release(self) -> None:
        del self.candidates  # On a large graph, most of the memory.

    def build_final_data(
        self, model: G2GModel, choice: GraphChoice, epochs: int
    ) -> FinalData:
        edges = self.control if choice == 'control' else None
        if choice == 'learned':
            with torch.no_grad():
                edges = model(self.candidates)
        instance = self.given.replace_edges(edges)
        val = self.val
        if len(val) > _MAX_VALIDATION_NODES:
            with fork_rng(self.graph.device, self.context.seed, 'validation'):
                val = shuffle_items(self.val)[:_MAX_VALIDATION_NODES]
        inner, val_part = (
            [self._build_query(instance, ids)] for ids in (self.training, val)
        )
        return FinalData(
            TrainingData(
                lambda: inner, lambda: val_part, epochs, _EARLY_STOPPING_EPOCHS
            ),
            lambda: [self._build_query(instance, self.own)],
            lambda: [(self.graph, edges)],
        )


def _compute_rarity_factor(objective: Objective, y: Tensor) -> float:
    """The gradient of a binary loss is proportional to the share of the rare class, so
    weight decay must shrink with it, or it suppresses that class.
    """
    if objective.kind == 'regression' or (
        objective.kind == 'classification' and len(objective.columns) > 2
    ):
        return 1.0
    targets = objective.to_targets(y).float()
    share = float(
        (targets[:, -1] if objective.kind == 'classification' else targets).mean()
    )
    share = min(share, 1 - share)
    return 2 * share if share < _RARE_SHARE else 1.0


def _set_masks(
    instance: Instance, node_type: int, train_mask: Tensor, val_mask: Tensor
) -> None:
    """Gives the model the masks of the fit, which match the labels that it sees."""
    for data in filter(None, (instance.data, instance.bare)):
        data.node_stores[node_type].update(
            {'train_mask': train_mask, 'val_mask': val_mask}
        )
