"""Whole graphs as examples, read a mini-batch at a time."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch_geometric.utils import index_to_mask

from ..data.from_pyg import get_device, normalize_edge_format
from ..data.input_graph import InputGraph
from ..data.labels import mask_labels
from ..data.masks import check_disjoint, read_mask, split_stratified
from ..data.to_pyg import (
    OutputEdges,
    build_output_edges,
    split_output_edges,
    to_relation_graphs,
)
from ..learners.base import TrainingData
from ..learners.query import Instance, Query
from ..ops.graph import Graph
from ..ops.sampling import shuffle_items
from ..parts.inference import predict_edges
from ..parts.model import G2GModel
from ..utils.cache import MAX_EDGES, SizeLimitedCache
from ..utils.digest import compute_digest, summarize_tensor
from ..utils.rng import fork_rng
from ..weighting.readout import Readout
from .base import FinalData, GraphChoice, Split, StepPosition, Task
from .collate import Graphs, collate_graphs
from .context import Context, filter_by_row_count, match_node_type
from .sample_labels import find_label_store, read_sample

_BATCH_SIZE = 64
_MAX_ADAPTATION_GRAPHS = 512
_EARLY_STOPPING_EPOCHS = 20
_MAX_CACHED_VALUES = 2**23  # In the collated mini-batches of one final training.


def _estimate_size(instance: Instance) -> int:
    """Its size in candidate pairs, of about 120 bytes each."""
    assert instance.candidates is not None
    tables = [instance.candidates.nodes, *instance.data.stores]
    return len(instance.candidates) + _count_values(tables) // 30


def _count_values(tables: Iterable[Any]) -> int:
    values = (v for table in tables for v in table.values() if isinstance(v, Tensor))
    return sum(v.numel() for v in values)


class SampleTask(Task):
    """Samples are numbered through ``graphs`` and then ``val``. Each has one row
    of labels, or one for each node. Only the labels of all are held at once.
    """

    outer_steps, window, burn_in, weight_decay = 48, 12, 8, 0.0
    retries = True

    def __init__(
        self,
        context: Context,
        model: G2GModel,
        level: str,
        graphs: Graphs,
        val: Graphs | None,
        masks: dict[str, Any],
    ) -> None:
        self.context, self.model, self.level = context, model, level
        self.graphs, self.val_graphs, self.data_device = (
            graphs,
            val,
            get_device(graphs[0]),
        )
        self.batch_size, self._query_cache = (
            context.batch_size or _BATCH_SIZE,
            SizeLimitedCache(),
        )
        samples = range(len(graphs) + len(val or ()))
        rows, row_masks, edge_counts = zip(
            *map(self._read_sample, samples), strict=True
        )
        self.has_edges = any(edge_counts)
        may_train, may_select = torch.cat(row_masks, 1)
        if len({row.size(1) for row in rows}) > 1:
            raise ValueError(
                "'y' differs in its shape from graph to graph. Give each the same "
                'columns'
            )
        counts = torch.tensor([len(row) for row in rows], device='cpu')
        self.bounds = [0, *counts.cumsum(0).tolist()]
        y = torch.cat(rows).to(context.device)
        given = {
            name: read_mask(name, mask, len(graphs), None, counts.device)
            for name, mask in masks.items()
            if mask is not None
        }
        check_disjoint(given)
        if (
            level == 'graph'
            and not (may_train & may_select).all()
            and 'inner_mask' not in given
        ):
            # Each graph carries its own mask.
            is_free = ~torch.stack(
                [may_train[: len(graphs)] & False, *given.values()]
            ).any(0)
            given['inner_mask'] = may_train[: len(graphs)] & is_free
            selects = (may_select & ~may_train)[: len(graphs)] & is_free
            if val is None and selects.any():
                given.setdefault('val_mask', selects)
        with fork_rng(context.device, context.seed, 'roles'):
            roles = self._assign_roles(given, y[self.bounds[:-1]].cpu())
        if not all(map(len, roles)):
            raise ValueError(
                f"'data' has {len(graphs)} graph(s), too few to split. "
                'Graph-level labels need a dataset'
            )
        self.inner, self.outer, self.val = roles
        self.masks = [index_to_mask(ids, len(rows))[: len(graphs)] for ids in roles]
        self.num_labels = (len(self.inner), len(self.outer), len(self.val))

        some = self.inner[:3].tolist()
        data = self._build_instance(some).data
        store = find_label_store(data)
        count = sum(self.bounds[n + 1] - self.bounds[n] for n in some)
        outputs = [
            # A model may keep the samples and their nodes in two dimensions.
            (
                path,
                out.flatten(0, 1)
                if out.dim() > 1 and out.shape[:2].numel() == count != len(out)
                else out,
            )
            for path, out in context.probe_outputs(data, whole=True)
        ]
        hint = (
            'Pool the nodes of each graph by their batch'
            if level == 'graph'
            else 'Remove any pooling'
        )
        outputs = filter_by_row_count(
            outputs, count, level, hint, match_node_type(data, store._key)
        )
        trains, selects = (
            index_to_mask(ids, len(rows)).repeat_interleave(counts)
            for ids in (torch.cat(roles[:2]), self.val)
        )
        allowed = (trains & may_train) | (selects & may_select)
        if level == 'graph':  # Masks that are passed to `fit` take precedence.
            allowed |= trains | (selects & (val is None))
        self.objective, self.y, self.usable, path = context.read_labels(
            y, allowed.to(y.device), outputs
        )
        out = next(out for output_path, out in outputs if output_path == path)
        self.readout = Readout(
            'graph', path, width=out.shape[1:].numel(), is_flat=out.dim() == 1
        )

    @cached_property
    def _is_static(self) -> bool:
        """Whether collated mini-batches can be reused."""
        with fork_rng(self.context.device, self.context.seed, 'inputs'):
            return all(g.is_static() for g in (self.graphs, self.val_graphs) if g)

    def _get_sample(self, number: int) -> Any:
        if number < len(self.graphs):
            return self.graphs[number]
        assert self.val_graphs is not None
        return self.val_graphs[number - len(self.graphs)]

    def _read_sample(self, number: int) -> tuple[Tensor, Tensor, int]:
        return read_sample(self._get_sample(number), self.level)

    def _split_samples(self, ids: Tensor, y: Tensor, count: int) -> list[Tensor]:
        return split_stratified(ids, y, count)

    def _assign_roles(self, masks: dict[str, Tensor], y: Tensor) -> list[Tensor]:
        """A missing role is carved out of the inner graphs."""
        rest = torch.ones(len(self.graphs), dtype=torch.bool, device='cpu')
        for mask in masks.values():
            rest &= ~mask
        roles = {name: mask.nonzero()[:, 0] for name, mask in masks.items()}
        inner = roles.get('inner_mask', rest.nonzero()[:, 0])
        if self.val_graphs is not None:
            roles['val_mask'] = torch.arange(len(rest), len(y), device='cpu')
        for name, count in (('val_mask', 6), ('outer_mask', 4)):
            if name not in roles and len(inner):
                *others, roles[name] = self._split_samples(
                    inner, y, min(count, max(len(inner), 2))
                )
                inner = torch.cat(others)
        return [
            ids.sort()[0]
            for ids in (
                inner,
                roles.get('outer_mask', inner),
                roles.get('val_mask', inner),
            )
        ]

    def describe_inputs(self) -> Any:
        every = 1 + len(self.graphs) // 100
        some = [
            sorted(s.items())
            for n in range(0, len(self.graphs), every)
            for s in self.graphs[n].stores
        ]
        tensors = [
            [item for item in store if isinstance(item[1], Tensor)] for store in some
        ]
        return tensors, self.y, self.inner, self.outer, self.val

    def compute_input_digests(self) -> list[int]:
        count = len(self.graphs) + len(self.val_graphs or ())
        # The seed fixes a dataset's random transform.
        with fork_rng(self.context.device, self.context.seed, 'inputs'):
            stores = (
                s
                for n in range(count)
                for s in normalize_edge_format(self._get_sample(n)).stores
            )
            return [
                compute_digest(
                    sorted(
                        (k, v)
                        for k, v in s.items()
                        if isinstance(v, Tensor) and k != 'y'
                    )
                )
                for s in stores
            ]

    def _collate_samples(self, numbers: list[int]) -> Any:
        return collate_graphs([self._get_sample(number) for number in numbers])

    def _build_instance(self, numbers: list[int]) -> Instance:
        return self.context.build_instance(self._collate_samples(numbers), {})

    def _read(self, instance: Instance) -> InputGraph:
        return self.model.read(instance.data)

    def _get_label_rows(self, numbers: Iterable[int]) -> Tensor:
        spans = (self.bounds[n : n + 2] for n in numbers)
        return torch.cat([torch.arange(*span, device='cpu') for span in spans])

    def _build_query(
        self, instance: Instance, numbers: list[int], all_rows: bool = False
    ) -> Query:
        rows = self._get_label_rows(numbers).to(self.y.device)
        index = (self.usable[rows] | all_rows).nonzero()[:, 0]
        return Query(instance, index, self.y[rows[index]])

    def start(self, model: G2GModel) -> None:
        training = torch.cat([self.inner, self.outer])
        with fork_rng(self.context.device, self.context.seed, 'adaptation'):
            some = self._build_instance(
                shuffle_items(training)[:_MAX_ADAPTATION_GRAPHS].tolist()
            )
            model.adapt(model.read(some.data, refit=True), self.context.seed, torch.inf)
            model.metadata.has_given_edges = self.has_edges
            self._validation_query = self._draw_batch(self.val)
        assert self._validation_query.instance.candidates is not None
        model.scoring.calibrate(self._validation_query.instance.candidates)

    def _add_candidates(self, instance: Instance) -> Instance:
        graph = self._read(instance)
        candidates = self.model.build_candidates(
            self.model.embed_nodes(graph), instance.data
        )
        return replace(instance, graph=graph, candidates=candidates)

    def _draw_batch(self, role: Tensor) -> Query:
        """Mini-batches keep their members, so that their candidates can be reused."""
        number = int(torch.randint(-(-len(role) // self.batch_size), (), device='cpu'))
        with fork_rng(self.context.device, self.context.seed, 'members'):
            order = shuffle_items(role).roll(-number * self.batch_size)
        numbers = order[: self.batch_size].tolist()
        if len(numbers) == 1 < self.batch_size:
            numbers *= 2  # Batch normalisation needs two graphs.
        if (query := self._query_cache.get(tuple(numbers))) is None:
            instance = self._add_candidates(self._build_instance(numbers))
            query = self._build_query(instance, numbers)
            self._query_cache.put(tuple(numbers), query, _estimate_size(instance))
        return query

    def split(self, model: G2GModel, position: StepPosition) -> Split:
        return Split(
            self.objective,
            self._draw_batch(self.inner),
            self._draw_batch(self.outer),
            self._validation_query,
        )

    def build_training_data(self) -> Any:
        ids = (
            torch.cat([self.inner, self.outer])
            if self.context.reshuffle
            else self.inner
        )
        graphs = []
        for number in ids.sort()[0].tolist():
            graph = copy.copy(self._get_sample(number))
            if self.level == 'node':
                visible = self._read_sample(number)[1].any(0)
                graph = mask_labels(graph, {find_label_store(graph)._key: visible})
            graphs.append(graph)
        return graphs

    def release(self) -> None:
        self._query_cache = SizeLimitedCache()

    def _build_edges(
        self, instance: Instance, graph: InputGraph, choice: GraphChoice
    ) -> list[Graph] | None:
        if choice == 'given':
            return None
        if choice == 'learned':
            return predict_edges(self.model, instance.data, graph)
        return self.model.build_control_edges(graph)

    def _compute_cache_key(self, batch: Any) -> Any:
        """By content: a dataset's own transform may be random."""
        values = (value for store in batch.stores for value in store.values())
        return compute_digest(
            summarize_tensor([v for v in values if isinstance(v, Tensor)])
        )

    def _split_batches(self, ids: Tensor) -> list[list[int]]:
        """Shuffles the training samples into mini-batches, as the loader would."""
        selection, size = self.graphs.selection, self.batch_size
        if selection.repeats:
            ids = ids.repeat_interleave(ids.new_tensor(selection.repeats)[ids])
        ids, count = shuffle_items(ids), -(-len(ids) // size)
        if selection.drop_last and count > 1:
            # The batches are fixed, so the last one is filled instead of dropped.
            ids = ids.repeat(2)[: count * size]
        elif size > 1:
            count = max(min(count, len(ids) // 2), 1)  # No batch has a single graph.
        return [part.tolist() for part in ids.tensor_split(count)]

    def build_final_data(
        self, model: G2GModel, choice: GraphChoice, epochs: int
    ) -> FinalData:
        """Mini-batches keep their members, so that their edges can be cached."""
        result_cache, queries = SizeLimitedCache(), dict[Any, Query]()
        capacity = _MAX_CACHED_VALUES * self._is_static

        def split_batches(ids: Tensor) -> list[list[int]]:
            count = -(-len(ids) // self.batch_size)
            return [part.tolist() for part in ids.tensor_split(count)] if count else []

        @torch.no_grad()
        def apply_edges(numbers: list[int]) -> Instance:
            instance = self.context.build_instance(
                batch := self._collate_samples(numbers), {}
            )
            key = self._compute_cache_key(batch)
            if (stored := result_cache.get(key)) is None:
                edges = self._build_edges(
                    instance, graph := self._read(instance), choice
                )
                stored = [edges and build_output_edges(instance.data, graph, edges)]
                result_cache.put(
                    key, stored, sum(len(w.factor) for w in stored[0] or ())
                )
            return replace(instance, outputs_by_store=stored[0])

        def iterate_queries(
            parts: list[list[int]], all_rows: bool = False
        ) -> Iterator[Query]:
            nonlocal capacity
            for numbers in parts:
                if (query := queries.get(key := (*numbers, all_rows))) is None:
                    query = self._build_query(apply_edges(numbers), numbers, all_rows)
                    if capacity > 0 and not all_rows:
                        queries[key] = query
                        capacity -= _count_values(query.instance.data.stores)
                if len(query):
                    yield query

        @torch.no_grad()
        def iterate_changes() -> Iterator[tuple[InputGraph, list[Graph] | None]]:
            for instance in map(apply_edges, self._select_counted_batches(all_batches)):
                graph, outputs_by_store = (
                    self._read(instance),
                    instance.outputs_by_store,
                )
                yield (
                    graph,
                    None
                    if outputs_by_store is None
                    else to_relation_graphs(graph, outputs_by_store),
                )

        ids = (
            torch.cat([self.inner, self.outer])
            if self.context.reshuffle
            else self.inner
        )
        with fork_rng(self.context.device, self.context.seed, 'batches'):
            training = self._split_batches(ids)
        # The training batches have cached edges, so they also serve the predictions.
        members = list(chain(*training))
        reused = training if len(set(members)) == len(members) else []
        others = sorted(set(range(len(self.graphs))).difference(*reused))
        all_batches = reused + split_batches(torch.tensor(others, device='cpu'))

        def epoch() -> Iterator[Query]:
            return iterate_queries(
                [training[n] for n in torch.randperm(len(training), device='cpu')]
            )

        return FinalData(
            TrainingData(
                epoch,
                lambda: iterate_queries(split_batches(self.val)),
                epochs,
                _EARLY_STOPPING_EPOCHS,
            ),
            lambda: iterate_queries(all_batches, all_rows=True),
            iterate_changes,
            self._get_label_rows(chain(*all_batches)).argsort(),
        )

    def iterate_outputs(
        self, final: FinalData
    ) -> Iterator[tuple[Any, list[OutputEdges]]]:
        """As many graphs as the transform can cache: a batch takes it a tenth of
        the time of its graphs one by one.
        """
        if self.model.options.shared or not self.model.scoring.is_pairwise:
            return
        capacity = MAX_EDGES // 2
        val_part = () if self.val_graphs is None else final.training.validation()
        for query in chain(val_part, final.everything()):
            outputs_by_store = query.instance.outputs_by_store or []
            if (
                capacity := capacity
                - sum(len(edges.factor) for edges in outputs_by_store)
            ) < 0:
                return
            yield from split_output_edges(query.instance.data, outputs_by_store)

    def _select_counted_batches(self, batches: list[list[int]]) -> list[list[int]]:
        """The samples whose edges the result counts."""
        return batches
