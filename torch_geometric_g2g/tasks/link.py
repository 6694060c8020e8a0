"""Labels on pairs of nodes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..data.from_pyg import get_device, get_relation_shape, normalize_edge_format
from ..learners.base import TrainingData
from ..learners.query import Instance, Query
from ..parts.inference import predict_edges
from ..parts.model import G2GModel
from ..utils.digest import compute_digest
from ..utils.rng import fork_rng
from ..weighting.readout import Readout
from ..weighting.signature import SignatureCaller
from .base import FinalData, GraphChoice, Split, StepPosition, Task
from .context import Context, Outputs, filter_by_row_count, match_node_type
from .link_labels import (
    PairEncoder,
    merge_link_labels,
    read_links,
    remove_link_labels,
    select_links,
)

_OUTER_SHARE, _VAL_SHARE = 0.15, 0.05
_EARLY_STOPPING_EPOCHS = 50


class LinkTask(Task):
    """The outer steps run on the graph without their outer and validation pairs.
    The final model trains on all pairs of ``data``, and is checked on ``val``.
    """

    outer_steps, window, burn_in, weight_decay = 8, 4, 30, 0.0
    retention_ratios = (0.1, 0.03)

    def __init__(
        self,
        context: Context,
        model: G2GModel,
        data: Any,
        val: Any,
        negative_ratios: Sequence[float | None] = (None, None),
    ) -> None:
        """``negative_ratios`` are the negative pairs that a loader draws for each link
        of ``data`` and of ``val``.
        """
        self.context, self.model, self.data_device = context, model, get_device(data)
        self._sources = [part for part in (data, val) if part is not None]
        data = context.build_instance(data, None).data
        store, self.pairs, y = read_links(data)
        self.code = PairEncoder(data, store, model.options.directed)
        self.data = remove_link_labels(data)
        self.graph = model.read(self.data, refit=True)
        count, pairs, val_y = len(y), self.pairs, None
        if val is not None:
            val = context.build_instance(val, None).data
            self.val_store, val_pairs, val_y = read_links(val)
            keys = data.edge_stores[store]._key, val.edge_stores[self.val_store]._key
            if keys[0] != keys[1]:
                raise ValueError(
                    f"'edge_label_index' is stored under {keys[0]!r} in 'data', but "
                    f"under {keys[1]!r} in 'val'. Use one edge type"
                )
            pairs = torch.cat([pairs, val_pairs], 1)
        y = merge_link_labels(y, val_y, context.kind)
        self.val_data = None if val is None else remove_link_labels(val)

        # Where all known pairs of a set are links, negative pairs are drawn.
        is_unknown = y.isnan() if context.kind == 'regression' else ~(y >= 0)
        self.negative_ratios = [
            ratio or float(part.all())
            for ratio, part in zip(
                negative_ratios,
                ((y == 1) | is_unknown).tensor_split([count]),
                strict=True,
            )
        ][: len(self._sources)]
        examples = (
            torch.cat([y, y.new_zeros(1, y.size(1))])
            if any(self.negative_ratios)
            else y
        )
        outputs, self.readout = self._find_readout(store)
        everything = torch.ones_like(examples[:, 0], dtype=torch.bool)
        objective, labels, usable, path = context.read_labels(
            examples, everything, outputs, 'edge_label'
        )
        self.objective = replace(
            objective,
            default_metric='auroc' if objective.kind == 'multilabel' else None,
        )
        if self.readout.target_path is None:
            self.readout.path = path
        self.all_pairs, self.y = pairs, labels[: len(y)]
        self._assign_roles(usable[: len(y)], count)

    def _find_readout(self, store: int) -> tuple[Outputs, Readout]:
        """Returns the model's outputs as scores for some pairs."""
        context, readout = (
            self.context,
            Readout('link', store=store, key=self.data.edge_stores[store]._key),
        )
        queried = self.data.__copy__()
        queried.edge_stores[store].edge_label_index = self.pairs[:, :1]
        outputs, sample = context.probe_outputs(queried), context.sample.data
        sample_store, forward = sample.edge_stores[store], context.forward
        count = sample_store.edge_label_index.size(1)
        names = forward.names if isinstance(forward, SignatureCaller) else None
        takes_pairs = (
            any(len(out) == count for _, out in outputs)
            if names is None
            else 'edge_label_index' in names.values()
        )
        if takes_pairs:
            outputs = filter_by_row_count(
                outputs, count, 'pair', "Score the columns of 'edge_label_index'"
            )
            readout.is_flat = outputs[0][1].dim() == 1
            return outputs, readout

        def find_embedding_path(name: str | None, sizes: tuple[int, int]) -> list[Any]:
            rows = sizes[any(len(out) == sizes[1] for _, out in outputs)]
            hint = "Return node embeddings, or take 'edge_label_index' and score it"
            return filter_by_row_count(
                outputs, rows, 'node', hint, match_node_type(sample, name)
            )[0][0]

        sizes = zip(
            get_relation_shape(sample, sample_store)[::-1],
            get_relation_shape(queried, queried.edge_stores[store])[::-1],
            strict=True,
        )
        kinds = sample_store._key[::2] if sample_store._key else (None, None)
        readout.path, readout.target_path = map(find_embedding_path, kinds, sizes)
        readout.is_flat = True
        return [([], torch.zeros(count, device='cpu'))], readout

    def _assign_roles(self, usable: Tensor, count: int) -> None:
        """Copies of a pair, and its reverse, share their role."""
        keys, device = self.code(self.all_pairs), usable.device
        is_own = torch.arange(len(keys), device=device) < count
        _, pair = keys.unique(return_inverse=True)
        with fork_rng(device, self.context.seed, 'roles'):
            entry_index = (
                torch.randperm(len(keys), device='cpu').to(device) / len(keys)
            )[pair]
        self.same_nodes = self.val_data is None or [
            s.num_nodes for s in self.val_data.node_stores
        ] == [s.num_nodes for s in self.data.node_stores]
        selects = usable & (entry_index > 0.9 if self.val_data is None else ~is_own)
        trains = usable & is_own & ~(torch.isin(keys, keys[selects]) & self.same_nodes)
        outer, monitored = (
            entry_index < _OUTER_SHARE,
            entry_index < _OUTER_SHARE + _VAL_SHARE,
        )
        roles = (
            trains & ~monitored,
            trains & outer,
            trains & monitored & ~outer,
            trains,
            selects,
        )
        self.inner, self.outer, self.monitored, self.training, self.val = (
            role.nonzero()[:, 0] for role in roles
        )
        self.held_out = self.val if self.same_nodes else self.val[:0]
        if not all(role.any() for role in roles):
            raise ValueError(
                f"'data' has {int(trains.sum())} labelled pair(s), too few to split"
            )
        self.masks = [
            mask[:count] for mask in (trains & ~outer, trains & outer, selects)
        ]
        self.num_labels = (
            len(self.training) - len(self.outer),
            len(self.outer),
            len(self.val),
        )

    def describe_inputs(self) -> Any:
        inputs = (
            self.context.convert(normalize_edge_format(part)) for part in self._sources
        )
        tensors = [
            sorted((k, v) for k, v in s.items() if isinstance(v, Tensor))
            for part in inputs
            for s in remove_link_labels(part).stores
        ]
        return tensors, self.all_pairs, self.y

    def _build_instance(
        self, data: Any, hidden: list[Tensor], code: PairEncoder | None = None
    ) -> Instance:
        code = code or self.code
        graph = self.graph if data is self.data else self.model.read(data)
        data = code.remove_pairs(data, graph, self.all_pairs[:, torch.cat(hidden)])
        return replace(
            self.context.build_instance(data, None), graph=self.model.read(data)
        )

    def build_training_data(self) -> Any:
        data = self.context.build_instance(self._sources[0], None).data
        data = select_links(data, self.masks[0] | self.masks[1])
        return self.code.remove_pairs(
            data, self.graph, self.all_pairs[:, self.held_out]
        )

    def start(self, model: G2GModel) -> None:
        embeddings = model.adapt(self.graph, self.context.seed, len(self.outer))
        # Without features, only the paths between its nodes tell a link from noise.
        model.metadata.uses_path_prior = model.is_sparse and not any(
            embeddings.has_features
        )
        instance = self._build_instance(
            self.data, [self.outer, self.monitored, self.held_out]
        )
        assert instance.graph is not None
        candidates = model.build_candidates(
            model.embed_nodes(instance.graph), instance.data
        )
        self.reduced = replace(instance, candidates=candidates)
        model.scoring.calibrate(candidates)

    def _build_query(
        self, instance: Instance, rows: Tensor, of_val: bool = False
    ) -> Query:
        """Negative pairs follow the positive ones, with the same sources."""
        pairs = self.all_pairs.gather(1, rows.expand(2, -1))
        y = self.y.index_select(0, rows)
        if not (ratio := self.negative_ratios[-1 if of_val else 0]):
            return Query(instance, pairs, y)
        source = pairs[0].repeat(math.ceil(ratio))[: math.ceil(ratio * len(y))]
        negatives = torch.stack([source, self._draw_targets(instance.data, source)])
        return Query(
            instance,
            torch.cat([pairs, negatives], 1),
            torch.cat([y, y.new_zeros(len(source), *y.shape[1:])]),
        )

    def _draw_targets(self, data: Any, source: Tensor) -> Tensor:
        """A random target for each source node, within that node's graph."""
        key = self.readout.key
        ends = [data, data] if key is None else [data[name] for name in key[::2]]
        options = self._targets
        if (
            options is None
            or options[-1] >= ends[1].num_nodes
            or ('batch' in data and self.val_data is not None and not self.same_nodes)
        ):
            options = torch.arange(ends[1].num_nodes, device=source.device)
        if 'batch' not in ends[1]:
            return options[
                torch.randint(len(options), source.shape, device=source.device)
            ]
        graph, order = ends[1].batch[options].sort(stable=True)
        start, stop = (
            torch.searchsorted(graph, ends[0].batch[source], right=right)
            for right in (False, True)
        )
        offset = torch.randint_like(start, 2**62) % (stop - start).clamp_min(1)
        return options[order[(start + offset).clamp_max(len(order) - 1)]]

    @cached_property
    def _targets(self) -> Tensor | None:
        """Where users and items share one numbering, the items."""
        if not self.graph.is_plain or torch.isin(*self.pairs).any():
            return None
        return self.pairs[1].unique()

    def split(self, model: G2GModel, position: StepPosition) -> Split:
        inner, outer = (
            self._build_query(self.reduced, rows) for rows in (self.inner, self.outer)
        )
        with fork_rng(self.graph.device, self.context.seed, 'negatives'):
            return Split(
                self.objective,
                inner,
                outer,
                self._build_query(self.reduced, self.monitored),
            )

    @torch.no_grad()
    def build_final_data(
        self, model: G2GModel, choice: GraphChoice, epochs: int
    ) -> FinalData:
        def apply_edges(instance: Instance) -> Instance:
            assert instance.graph is not None
            if choice == 'given':
                return instance
            if choice == 'learned':
                return instance.replace_edges(
                    predict_edges(model, instance.data, instance.graph)
                )
            return instance.replace_edges(model.build_control_edges(instance.graph))

        training = val_part = apply_edges(
            self._build_instance(self.data, [self.held_out])
        )
        if self.val_data is not None:
            code = PairEncoder(self.val_data, self.val_store, model.options.directed)
            other = self._build_instance(self.val_data, [self.val], code)
            val_part = (
                training
                if _have_same_inputs(other.data, training.data)
                else apply_edges(other)
            )
        with fork_rng(self.graph.device, self.context.seed, 'negatives'):
            validation = [self._build_query(val_part, self.val, of_val=True)]
        is_whole = all(
            a.num_edges == b.num_edges
            for a, b in zip(
                training.data.edge_stores, self.data.edge_stores, strict=True
            )
        )
        whole = (
            training
            if is_whole
            else apply_edges(
                replace(self.context.build_instance(self.data, None), graph=self.graph)
            )
        )
        return FinalData(
            TrainingData(
                lambda: [self._build_query(training, self.training)],
                lambda: validation,
                epochs,
                _EARLY_STOPPING_EPOCHS,
            ),
            lambda: [Query(whole, self.pairs, self.y[: self.pairs.size(1)])],
            lambda: [(self.graph, whole.edges)],
        )


def _have_same_inputs(a: Any, b: Any) -> bool:
    return compute_digest(*(sorted(s.items()) for s in a.stores)) == compute_digest(
        *(sorted(s.items()) for s in b.stores)
    )
