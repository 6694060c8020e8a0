"""The paper's G2G model: from an input graph to a weighted one."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ..data.from_pyg import read_graph, remove_features
from ..data.input_graph import InputGraph
from ..data.pairs import Pairs
from ..data.schema import Schema
from ..ops.graph import Graph
from ..utils.digest import compute_digest
from ..utils.module_state import compute_state_digest
from ..utils.rng import fork_rng
from . import registry
from .candidates import Candidates
from .correlations import SeriesSpace
from .feature_space import FeatureSpace
from .learned_metric import LearnedMetric
from .memory_limit import check_memory
from .metadata import Metadata, decode_json, encode_json
from .node_embeddings import NodeEmbeddings
from .pair_sampler import Sampler
from .path_prior import compute_path_offsets
from .prior import Evidence
from .proposals import (
    NearestNeighbors,
    Proposal,
    RandomPairs,
    encode_reverse_pairs,
    encode_user_candidates,
)
from .retention import (
    RETENTIONS,
    compute_pair_budget,
    retain_by_relative_weight,
    retain_sparse,
)
from .same_class_edges import DENSE_CHAINS, SPARSE_CHAINS, SameClassEdges
from .scorer import PairScorer, Scorer, as_weight
from .shared_graph import SharedGraph


@dataclass
class Options:
    """``G2GTransform`` documents each of these."""

    in_channels: int
    num_neighbors: int
    top_k: int | Literal['auto'] | None
    retain: str
    directed: bool
    shared: bool


class G2GModel(nn.Module):
    """Feature spaces, proposals, a scorer and retention, in this order."""

    keeps_given: Tensor
    strength: Tensor

    def __init__(
        self,
        scorer: nn.Module,
        proposals: Sequence[Proposal | Callable],
        options: Options,
    ) -> None:
        super().__init__()
        self.scorer, self.proposals, self.options = scorer, list(proposals), options
        self.metadata = Metadata()
        self.spaces = nn.ModuleList()
        self.sampler = Sampler(
            sum(p.num_samples for p in proposals if isinstance(p, RandomPairs))
        )
        self.shared, self.same_class = SharedGraph(), SameClassEdges()
        self.metric = LearnedMetric()
        self.register_buffer('keeps_given', torch.tensor(False))
        self.register_buffer('strength', torch.tensor(1.0))

    @property
    def scoring(self) -> Scorer:
        return self.scorer if isinstance(self.scorer, Scorer) else Scorer(self.scorer)

    @property
    def schema(self) -> Schema | None:
        return self.metadata.schema

    @property
    def is_sparse(self) -> bool:
        return self.options.top_k == 'auto'

    @property
    def max_added_per_node(self) -> float:
        top_k = self.options.top_k
        return 0 if top_k == 'auto' else top_k or torch.inf

    def compute_fingerprint(self) -> int:
        """A hash of all that determines the output. It marks transformed data."""
        parts = [registry.serialize_part(part) for part in self.proposals]
        parts.append(registry.serialize_pair_features(self.scorer))
        values = self.metadata.to_dict()
        alias = values.pop('fingerprint_alias')
        description = json.dumps([values, vars(self.options), parts])
        fingerprint = compute_digest(description, compute_state_digest(self))
        return alias[1] if alias and alias[0] == fingerprint else fingerprint

    def get_extra_state(self) -> Tensor:
        features = registry.serialize_pair_features(self.scorer)
        values = {
            'features': features,
            'retain': self.options.retain,
            'top_k': self.options.top_k,
        }
        return encode_json(values | self.metadata.to_dict())

    def set_extra_state(self, state: Tensor) -> None:
        """Builds the modules that the rest of the state fills."""
        values = decode_json(state)
        features, retain = values.pop('features'), values.pop('retain')
        if features not in (None, registry.serialize_pair_features(self.scorer)):
            if not isinstance(self.scorer, PairScorer):
                raise ValueError(
                    'The state is of a built-in scorer. Build the transform without '
                    "'scorer'"
                )
            scorer = registry.build_scorer(features, *self.scorer.sizes)
            self.scorer = scorer.to(self.strength)
        top_k = values.pop('top_k')
        if self.is_sparse:
            self.options.top_k = top_k
        self.metadata = Metadata.from_dict(values)
        if not self.metadata.is_relative:
            self.options.retain = retain
        count = len(self.schema.node_types) if self.schema else 0
        if count != len(self.spaces):
            self.spaces = self._build_spaces(count)

    def load_tensors(self, state: dict[str, Any]) -> None:
        """Loads parameters and buffers, and keeps the metadata."""
        self.load_state_dict(state | {'_extra_state': self.get_extra_state()})

    def _build_spaces(self, count: int) -> nn.ModuleList:
        kind = SeriesSpace if self.options.shared else FeatureSpace
        with torch.device('cpu'):
            spaces = nn.ModuleList(kind() for _ in range(count))
        return spaces.to(self.strength.device, self.strength.dtype)

    def read(self, data: Any, refit: bool = False) -> InputGraph:
        """Takes data with edge lists."""
        if self.options.shared and not refit:
            return read_graph(
                remove_features(data), self.strength, self.options.directed
            )
        known = None if refit else self.schema
        graph = read_graph(
            data,
            self.strength,
            self.options.directed,
            known,
            self.metadata.is_canonical,
        )
        x, expected = graph.node_types[0].x, self.options.in_channels
        if (
            graph.is_plain
            and not self.options.shared
            and x is not None
            and expected not in (-1, x.shape[1])
        ):
            raise ValueError(
                f"'data.x' has {x.shape[1]} features, but the transform has "
                f'in_channels = {expected}. Pass the same columns, or fit a new '
                'transform'
            )
        check_memory(graph, self.proposals, self.scorer)
        return graph

    def _fit_spaces(self, graph: InputGraph) -> Any:
        spaces: Any = self._build_spaces(len(graph.node_types))
        settings = self.scoring.settings
        count = sum(kind.x is not None for kind in graph.node_types)
        channels = (
            settings.channels
            if count < 2
            else max(settings.channels // count // 8 * 8, 32)
        )
        for space, index in zip(spaces, graph.type_order, strict=True):
            if (kind := graph.node_types[index]).x is not None:
                if self.metadata.is_canonical:
                    space.fit_origin(kind)
                space.fit(space.shift(kind), channels, settings.padded)
        return spaces

    def adapt(
        self, graph: InputGraph, seed: int, num_labels: float, redraw: bool = True
    ) -> NodeEmbeddings:
        """Resets the learned state, and fits what belongs to one data set."""
        self.metadata.stage, self.metadata.schema = 'fitted', Schema.from_graph(graph)
        self.spaces = self._fit_spaces(graph)
        self.metadata.has_given_edges = any(
            relation.edge_count for relation in graph.relations
        )
        self.sampler.reset(seed)
        self.keeps_given.fill_(False)
        self.strength.fill_(1)
        self.same_class.set(0)
        self.metric.clear()
        embeddings = self.embed_nodes(graph)
        with fork_rng(graph.device, seed, 'scorer'), torch.device(graph.device):
            self.scoring.adapt(embeddings, num_labels, redraw)
        return embeddings

    def embed_nodes(self, graph: InputGraph, is_fixed: bool = False) -> NodeEmbeddings:
        """Uses the learned metric, if there is one, unless the space ``is_fixed``."""
        schema = self.schema or Schema.from_graph(graph)
        fitted = self.spaces if self.schema else self._fit_spaces(graph)
        spaces: Any = [
            fitted[schema.get_node_type_index(t.name)] for t in graph.node_types
        ]
        settings, k = self.scoring.settings, self.options.num_neighbors
        return NodeEmbeddings(
            graph,
            spaces,
            settings,
            k,
            self.metadata.is_relative,
            self.metadata.is_canonical,
            self.metric if self.metric.is_fitted and not is_fixed else None,
        )

    def build_control_edges(
        self, graph: InputGraph, embeddings: NodeEmbeddings | None = None
    ) -> list[Graph] | None:
        """``None`` for the edges as given, or a nearest-neighbour graph."""
        if self.metadata.has_given_edges:
            return None
        return (
            embeddings or self.embed_nodes(graph, is_fixed=True)
        ).build_neighbor_graph()

    def set_top_k(self, top_k: int | Literal['auto'] | None) -> None:
        self.options.top_k = top_k
        if self.options.shared and len(self.shared.keys):
            candidates = self.shared.get_candidates(
                self.options.directed, self.metadata.has_given_edges
            )
            logits = (self.shared.weight / self.strength).logit(1e-7)
            self.shared.kept = self.retain_pairs(candidates, logits)

    @torch.no_grad()
    def propose(self, embeddings: NodeEmbeddings, data: Any) -> Tensor:
        """The keys of all candidates but the random ones, unsorted."""
        keys = [
            embeddings.observed.keys,
            *(encode_reverse_pairs(embeddings) if self.options.directed else []),
        ]
        for proposal in self.proposals:
            if isinstance(proposal, Proposal):
                keys += proposal.propose_keys(embeddings)
            else:
                keys += encode_user_candidates(proposal, data, embeddings.graph)
        return torch.cat(keys)

    @torch.no_grad()
    def describe(self, embeddings: NodeEmbeddings, pairs: Pairs) -> Candidates:
        graph = embeddings.graph
        out = self.scoring.describe(embeddings, pairs)
        out.nodes.update(batch=graph.batch, projected=embeddings.projected)
        if embeddings.rank is not None:
            out.nodes['rank'] = embeddings.rank
        out.whole.update(
            {
                'budget': compute_pair_budget(graph),
                'is edgeless': embeddings.is_edgeless,
            }
        )
        if self.metadata.uses_path_prior:
            revision = self.metadata.revision
            out.columns['offset'] = compute_path_offsets(embeddings, pairs, revision)
        out.whole['has features'] = torch.tensor(
            any(embeddings.has_features), device='cpu'
        )
        if self.schema is not None:
            relation_keys = (
                graph.relations[relation_group.relation].key
                for relation_group in graph.relation_groups
            )
            out.whole['relation'] = graph.batch.new_tensor(
                list(map(self.schema.get_group_index, relation_keys))
            )
        return out

    def build_candidates(self, embeddings: NodeEmbeddings, data: Any) -> Candidates:
        sampled = self.sampler.get_sampled_pairs(embeddings.graph)
        pairs = embeddings.decode_pairs([self.propose(embeddings, data), sampled])
        return self.describe(embeddings, pairs)

    def compute_logits(self, candidates: Candidates) -> Tensor:
        """Many pairs are scored a chunk at a time."""
        scoring = self.scoring
        embedded = scoring.embed(candidates)
        chunks = candidates.list_chunks()
        if not scoring.is_pairwise or len(chunks) == 1:
            return scoring.score(candidates, embedded)
        if torch.is_grad_enabled():
            return torch.cat([scoring.score(candidates[c], embedded) for c in chunks])
        # Filling one tensor keeps the heap from fragmenting.
        logits = torch.zeros_like(candidates.pairs.observed)
        for chunk in chunks:
            logits[chunk] = scoring.score(candidates[chunk], embedded)
        return logits

    @property
    def num_neighbors_beside_edges(self) -> int:
        """How many nearest neighbours are proposed, if retention is by weight. At 0,
        the user has not asked for edges of the package's own choosing.
        """
        counts = (p.k for p in self.proposals if isinstance(p, NearestNeighbors))
        return max(counts, default=0) * (self.options.retain == 'weight')

    def can_learn_metric(self, embeddings: NodeEmbeddings) -> bool:
        """It serves the default scorer, on one type of node with features."""
        return (
            self.metadata.is_canonical
            and embeddings.has_features == [True]
            and isinstance(getattr(self.scorer, 'features', None), Evidence)
        )

    def can_add_same_class_edges(self, candidates: Candidates) -> bool:
        """Same-class neighbours are the nearest neighbours by predicted labels, in a
        plain graph.
        """
        (relation_group, *others), scorer = (
            candidates.pairs.relation_groups,
            self.scorer,
        )
        return (
            not (others or relation_group.ordered)
            and self.num_neighbors_beside_edges > 0
            and isinstance(scorer, PairScorer)
            and isinstance(scorer.features, Evidence)
            and scorer.features.predictors.is_fitted
        )

    def score_candidates(self, candidates: Candidates) -> tuple[Candidates, Tensor]:
        """The candidates and any same-class neighbours, with their logits."""
        logits = self.compute_logits(candidates)
        if len(self.same_class.logit) == 0 or not self.can_add_same_class_edges(
            candidates
        ):
            return candidates, logits
        predictors: Any = self.get_submodule('scorer.features.predictors')
        return self.same_class.join(
            candidates,
            logits,
            predictors(candidates.embeddings)[-1],
            SPARSE_CHAINS[self.metadata.revision] if self.is_sparse else DENSE_CHAINS,
            predictors.categorical,
        )

    def retain_pairs(self, candidates: Candidates, logits: Tensor) -> Tensor:
        if self.options.top_k is None:
            return torch.ones_like(logits, dtype=torch.bool)
        if self.options.top_k == 'auto':
            if self.strength < 1:
                # The fit found the graph harmful, so its typical weight means nothing.
                return retain_sparse(
                    candidates, logits.detach(), 0.5, 0.5, is_absolute=True
                )
            return retain_sparse(
                candidates, logits.detach(), *self.metadata.retention_ratios
            )
        retain = RETENTIONS[self.options.retain]
        if self.metadata.is_scale_free and self.options.retain == 'weight':
            retain = retain_by_relative_weight
        return retain(candidates, logits.detach(), self.options.top_k)

    def compute_weights(
        self, candidates: Candidates, retain: bool = True
    ) -> tuple[Pairs, Tensor]:
        """The retained pairs, or all of them, with their weights."""
        candidates, logits = self.score_candidates(candidates)
        pairs = candidates.pairs
        if retain:
            keep = self.retain_pairs(candidates, logits).nonzero()[:, 0]
            pairs, logits = pairs[keep], logits.index_select(0, keep)
        return pairs, self.strength * as_weight(logits)

    def forward(self, candidates: Candidates) -> list[Graph]:
        """The learned graph of each relation."""
        pairs, weight = self.compute_weights(candidates)
        return pairs.to_graphs(weight)
