"""Finds the relations that mirror each other, and stores the types of a fit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .input_graph import InputGraph, NodeType, Relation, RelationGroup


def _to_hashable(key: Any) -> Any:
    return tuple(key) if isinstance(key, list) else key


def _get_feature_count(kind: NodeType) -> int:
    return 0 if kind.x is None else kind.x.shape[1]


@dataclass
class Schema:
    """Names and feature widths of node types; and for each relation group the key of
    its relation, that of its mirror if it has one, and whether it is ordered.
    """

    node_types: list[Any]
    relation_groups: list[Any]

    def __post_init__(self) -> None:
        self.relation_groups = [
            [_to_hashable(part) for part in row] for row in self.relation_groups
        ]

    @classmethod
    def from_graph(cls, graph: InputGraph) -> 'Schema':
        keys = [relation.key for relation in graph.relations]
        return cls(
            [
                [graph.node_types[i].name, _get_feature_count(graph.node_types[i])]
                for i in graph.type_order
            ],
            [
                [
                    keys[f.relation],
                    None if f.mirror is None else keys[f.mirror],
                    f.ordered,
                ]
                for f in graph.relation_groups
            ],
        )

    @property
    def relations(self) -> list[Any]:
        mirrors = [
            mirror for _, mirror, _ in self.relation_groups if mirror is not None
        ]
        return [key for key, _, _ in self.relation_groups] + mirrors

    def get_node_type_index(self, name: str | None) -> int:
        return [known_name for known_name, _ in self.node_types].index(name)

    def get_group_index(self, key: Any) -> int:
        return next(
            number
            for number, (relation, mirror, _) in enumerate(self.relation_groups)
            if key == relation or (mirror is not None and key == mirror)
        )

    def check(
        self, node_types: Sequence[NodeType], relations: Sequence[Relation]
    ) -> None:
        widths = {name: width for name, width in self.node_types}
        for kind in node_types:
            if kind.name not in widths:
                what = (
                    'no node types'
                    if kind.name is None
                    else f'the node type {kind.name!r}'
                )
                raise ValueError(
                    f"'data' has {what}, but the transform was fitted on "
                    f'{_format_keys(widths)}. Pass such data, or fit a new transform'
                )
            if kind.stop > kind.start and _get_feature_count(kind) != widths[kind.name]:
                name = "'data.x'" if kind.name is None else f"'x' of {kind.name!r}"
                raise ValueError(
                    f'{name} has {_get_feature_count(kind)} features, but the '
                    'transform was fitted '
                    f'on {widths[kind.name]}. Pass the same columns, or fit a new '
                    'transform'
                )
        for relation in relations:
            if relation.key not in self.relations:
                what = (
                    "no 'edge_type'"
                    if relation.key is None
                    else f'the edge type {relation.key!r}'
                )
                raise ValueError(
                    f"'data' has {what}, but the transform was fitted on "
                    f'{_format_keys(self.relations)}. Pass such data, or fit a new '
                    'transform'
                )


def _format_keys(keys: Any) -> str:
    return 'data without types' if None in keys else ', '.join(map(repr, keys))


def _is_reverse(a: Relation, b: Relation) -> bool:
    if a.ends != b.ends[::-1] or len(a.origin) != len(b.origin):
        return False
    size, (i, j), (k, m) = a.edges.shape[0], a.edges.edge_index, b.edges.edge_index
    return (i * size + j).equal((m * size + k).sort()[0])


def _are_mirrors(a: Relation, b: Relation) -> bool:
    """By PyG's name for a reverse relation, or else by their edges."""
    if isinstance(a.key, tuple) and any(
        one.key == (other.key[2], f'rev_{other.key[1]}', other.key[0])
        for one, other in ((a, b), (b, a))
    ):
        return True
    return len(a.origin) > 0 and _is_reverse(a, b) and not _is_reverse(a, a)


def _is_bipartite(relation: Relation, alone: bool) -> bool:
    if isinstance(relation.key, int) and not alone and len(relation.origin):
        return not torch.isin(*relation.edges.edge_index).any()
    return relation.ends[0] != relation.ends[1]


def find_relation_groups(
    relations: Sequence[Relation],
    directed: bool,
    known: Schema | None,
    sort_types: bool,
) -> tuple[RelationGroup, ...]:
    if known is not None:
        numbers = {relation.key: n for n, relation in enumerate(relations)}
        found = [
            (
                [
                    numbers[k]
                    for k in (key, *([] if other is None else [other]))
                    if k in numbers
                ],
                ordered,
            )
            for key, other, ordered in known.relation_groups
        ]
        return tuple(
            RelationGroup(members[0], members[1] if len(members) > 1 else None, ordered)
            for members, ordered in found
            if members
        )
    relation_groups, waiting = [], list(range(len(relations)))
    if sort_types and isinstance(relations[0].key, tuple):
        keys = [relation.key for relation in relations]
        waiting.sort(key=lambda n: (keys[n][1].startswith('rev_'), keys[n]))
    while waiting:
        members = relations[number := waiting.pop(0)]
        mirror = next((n for n in waiting if _are_mirrors(members, relations[n])), None)
        if mirror is not None:
            waiting.remove(mirror)
        ordered = (
            directed
            or mirror is not None
            or _is_bipartite(members, len(relations) == 1)
        )
        relation_groups.append(RelationGroup(number, mirror, ordered))
    return tuple(relation_groups)
