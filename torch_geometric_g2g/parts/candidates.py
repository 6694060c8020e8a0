"""The pairs that may become edges, with the scorer's tables for them."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from ..data.pairs import Pairs
from ..ops.hashing import hash_integers
from ..ops.sparse import Features

EMBEDDING_NAMES = ('projected', 'smoothed', 'neighborhood')
_CPU_CHUNK, _GPU_CHUNK = 2**15, 2**22
_MAX_SAMPLE, _MAX_SAMPLE_NODES = 2**18, 2**13


@dataclass
class EmbeddingSample:
    """Several embeddings ``[N, C]`` of the same nodes."""

    views: list[Tensor]

    def gather_rows(self, nodes: Tensor | slice) -> Tensor:
        return torch.cat([view[nodes] for view in self.views], 1)

    @cached_property
    def sample(self) -> tuple[Tensor, Tensor]:
        """The embeddings of some nodes side by side, and their Gram matrix."""
        step = 1 + len(self.views[0]) // _MAX_SAMPLE_NODES
        sample = self.gather_rows(slice(None, None, step))
        return sample, sample.t() @ sample


@dataclass
class Candidates:
    r"""The tables are the scorer's own: those in :obj:`nodes` have a row for each
    node, and those in :obj:`columns` a last dimension for each pair.
    Those in :obj:`whole` describe the graph.
    """

    pairs: Pairs
    nodes: dict[str, Features]
    columns: dict[str, Tensor] = field(default_factory=dict)
    whole: dict[str, Tensor] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: Tensor | slice) -> 'Candidates':
        return self._replace_pairs(self.pairs[index], index)

    def list_chunks(self) -> list[slice]:
        """Ranges of pairs whose hidden layers fit in a CPU's cache, or on a GPU."""
        size = _CPU_CHUNK if self.pairs.observed.device.type == 'cpu' else _GPU_CHUNK
        return [slice(start, start + size) for start in range(0, len(self) or 1, size)]

    def _replace_pairs(self, pairs: Pairs, index: Tensor | slice) -> 'Candidates':
        columns = {name: value[..., index] for name, value in self.columns.items()}
        return replace(self, pairs=pairs, columns=columns)

    def get_node_table(self, name: str) -> Tensor:
        value = self.nodes[name]
        assert isinstance(value, Tensor)
        return value

    @property
    def embeddings(self) -> list[Tensor]:
        return [self.get_node_table(name) for name in EMBEDDING_NAMES]

    @cached_property
    def embedding_sample(self) -> EmbeddingSample:
        return EmbeddingSample(self.embeddings)

    def subgraph(self, ids: Tensor) -> 'Candidates':
        """The pairs among the ascending nodes ``ids``, renumbered."""
        pattern, entry = self.pairs.pattern.select_subgraph(ids)
        out = self._replace_pairs(self.pairs.replace_pattern(pattern, entry), entry)
        out.nodes = {name: value[ids] for name, value in self.nodes.items()}
        return out

    @property
    def group(self) -> Tensor:
        """Numbers the graph and the relation group of each pair."""
        graph = self.get_node_table('batch').index_select(0, self.pairs.pattern.row)
        return graph.mul_(len(self.pairs.relation_groups)).add_(
            self.pairs.relation_group
        )

    @property
    def priority(self) -> Tensor | None:
        """A hash of each pair that breaks ties, if the nodes have a ``rank``."""
        if 'rank' not in self.nodes:
            return None
        code, pattern = hash_integers(self.get_node_table('rank')), self.pairs.pattern
        return hash_integers(code[pattern.row] + code[pattern.col]) & 2**31 - 1

    @cached_property
    def observed(self) -> 'Candidates':
        """The observed pairs, or an even sample of very many."""
        entry_indices = self.pairs.observed.nonzero()[:, 0]
        return self[entry_indices[:: 1 + len(entry_indices) // _MAX_SAMPLE]]
