"""Many samples on the same nodes, which all get one graph."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data

from ..data.from_pyg import normalize_edge_format
from ..data.labels import mask_labels
from ..learners.query import Instance
from ..parts.inference import score_candidates
from ..parts.model import G2GModel
from ..parts.scorer import PairScorer
from ..utils.digest import compute_digest
from .base import GraphChoice
from .sample import SampleTask

_MAX_SAMPLES, _MAX_CHANNELS = 1024, 2


class SharedTask(SampleTask):
    """Windows of a series overlap, so the roles are blocks of samples in their
    order. The scorer sees each node's values in the training samples.
    """

    is_series, retries = True, False
    retention_ratios = (0.1, 0.3)
    _edge_digest: int | None = None

    def _split_samples(self, ids: Tensor, y: Tensor, count: int) -> list[Tensor]:
        parts = list(ids.tensor_split(count))
        labels = y[ids].argmax(1) if y.size(1) > 1 else y[ids, 0]
        classes, counts = labels.unique(return_counts=True)
        is_class = self.level == 'graph' and self.context.kind != 'regression'
        if not is_class or (y[ids] != y[ids].float().round()).any():
            return parts
        last, rest = labels[-len(parts[-1]) :], labels[: -len(parts[-1])]
        common = classes[counts >= count]
        if torch.isin(common, last).all() and torch.isin(common, rest).all():
            return parts
        # The samples are ordered by class, so each class is split by itself.
        by_class = [ids[labels == label].tensor_split(count) for label in classes]
        return [torch.cat(class_parts) for class_parts in zip(*by_class, strict=True)]

    def _read_sample(self, number: int) -> tuple[Tensor, Tensor, int]:
        x = getattr(self._get_sample(number), 'x', None)
        if x is not None and not torch.as_tensor(x).to_dense().isfinite().all():
            raise ValueError(
                f"'data.x' is NaN or infinite in sample {number}. Impute such values"
            )
        return super()._read_sample(number)

    def _collate_samples(self, numbers: list[int]) -> Any:
        batch = super()._collate_samples(numbers)
        if not isinstance(batch, Data) or 'edge_type' in batch or 'x' not in batch:
            raise ValueError(
                "'shared=True' takes samples with 'x', and one type of node and edge"
            )
        # Side by side, equal graphs differ by their offsets alone.
        size, count = int(batch.ptr[1]), len(numbers)
        same = bool((batch.ptr.diff() == size).all()) and batch.num_edges % count == 0
        if same:
            edges = (batch.edge_index % size).view(2, count, batch.num_edges // count)
            edge_digest = compute_digest(size, edges[:, 0])
            self._edge_digest = self._edge_digest or edge_digest
            same = edge_digest == self._edge_digest and bool(
                (edges == edges[:, :1]).all()
            )
        if not same:
            raise ValueError(
                "The samples differ in their nodes or edges, but 'shared=True' gives "
                "all one graph. Give them the same, or none, or use 'shared=False'"
            )
        return batch

    def _build_series(self) -> Tensor:
        """For each node, the latest value of a few features in each sample."""
        columns = []
        for number in (
            torch.cat([self.inner, self.outer]).sort()[0][-_MAX_SAMPLES:].tolist()
        ):
            x = torch.as_tensor(self._get_sample(number).x).to_dense()
            x = x[..., -1] if x.dim() > 2 else x
            columns.append(x.reshape(len(x), -1).float())
        series = torch.stack(columns, 2)
        # A feature that is the same at all nodes, such as the hour, distinguishes none.
        series = (series - series.mean(2, keepdim=True)) / series.std(
            (0, 2), keepdim=True
        ).clamp_min(1e-12)
        variance = (series - series.mean(0)).square().mean((0, 2))
        useful = (
            (variance > 1e-4 * variance.max()).nonzero()[:, 0]
            if variance.any()
            else slice(None)
        )
        return series[:, useful][:, -_MAX_CHANNELS:].flatten(1)

    def start(self, model: G2GModel) -> None:
        data = mask_labels(
            normalize_edge_format(self._get_sample(int(self.inner[0]))), {}
        )
        data = data.update({'x': self._build_series()}).to(self.context.device)
        embeddings = model.adapt(model.read(data, refit=True), self.context.seed, 0)
        self.candidates = model.build_candidates(embeddings, data)
        if isinstance(model.scorer, PairScorer):
            model.scorer.add_free_logits(self.candidates)
        model.scoring.calibrate(self.candidates)
        spread = self.val[:: max(len(self.val) // self.batch_size, 1)].tolist()
        self._validation_query = self._build_query(
            self._add_candidates(self._build_instance(spread)), spread
        )

    def _add_candidates(self, instance: Instance) -> Instance:
        return replace(instance, graph=self._read(instance), candidates=self.candidates)

    @torch.no_grad()
    def finish(self, model: G2GModel) -> None:
        model.shared.store(
            *score_candidates(model, self.candidates)[:3],
            self.candidates.whole['budget'],
        )

    def _build_edges(self, instance: Instance, graph: Any, choice: GraphChoice) -> Any:
        if choice == 'given':
            return None
        return self.model.shared.build_edges(graph, choice == 'learned')

    def _compute_cache_key(self, batch: Any) -> Any:
        return batch.num_graphs

    def _select_counted_batches(self, batches: list[list[int]]) -> list[list[int]]:
        return [batches[0][:1]]
