"""A prior for links without features: how well paths of odd length connect a pair."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..data.pairs import Pairs
from ..ops.groups import build_quantile_table, look_up_quantiles
from ..ops.hashing import build_sign_vectors
from ..ops.sparse import Pattern, SparseMatrix
from .node_embeddings import NodeEmbeddings
from .pair_statistics import FOLD_COUNT, assign_folds, draw_null_pairs

_SKETCH_BLOCKS = 16  # Of 64 dimensions each.
_SUBSPACE_ITERATIONS = 4
_EXPONENT = 8


def compute_path_offsets(
    embeddings: NodeEmbeddings, pairs: Pairs, revision: int
) -> Tensor:
    """What is added to each pair's logit, for a ``Metadata.revision``."""
    if revision == 0:
        quantile = _compute_quantiles(embeddings, pairs, _compute_sketched_cosines)
        return (3 * quantile.logit(0.01) - 10).clamp_max(0)
    quantile = _compute_quantiles(embeddings, pairs, _compute_low_rank_scores)
    return quantile.pow(_EXPONENT).logit(1e-6).clamp_max(3) - 3


def _compute_quantiles(
    embeddings: NodeEmbeddings,
    pairs: Pairs,
    score: Callable[[SparseMatrix, Tensor, Pattern], Tensor],
) -> Tensor:
    """Of each pair's score in [-1, 1] among random pairs, without its own fold."""
    null, null_groups = draw_null_pairs(embeddings)
    observed, fold = embeddings.observed, assign_folds(embeddings, pairs)
    hidden, dtype = assign_folds(embeddings, observed), embeddings.graph.dtype
    out, null_scores = pairs.observed.new_zeros(len(pairs)), []
    for number in range(FOLD_COUNT):
        matrix = observed.to_symmetric_matrix((hidden != number).to(dtype))
        scale = matrix.sum_rows().clamp_min(1).rsqrt()
        matrix, is_in_fold = matrix.scale(scale, scale), fold == number
        ends = torch.cat([pairs.edge_index[:, is_in_fold], null[number]], 1)
        pattern, order = Pattern.sort(
            ends.flatten(), ends.flip(0).flatten(), pairs.pattern.shape
        )
        scores = score(matrix, embeddings.color, pattern)
        scores = (
            torch.empty_like(scores).index_copy_(0, order, scores).view(2, -1).mean(0)
        )
        count = len(scores) - null[number].size(1)
        out[is_in_fold] = scores[:count]
        null_scores.append(scores[count:])
    null_group = torch.cat(null_groups).repeat(FOLD_COUNT)
    table = build_quantile_table(
        null_group, torch.cat(null_scores), embeddings.num_groups
    )
    return look_up_quantiles(table, embeddings.get_group_index(pairs), out)


def _compute_low_rank_scores(
    matrix: SparseMatrix, color: Tensor, pattern: Pattern
) -> Tensor:
    """Entries of the cube of ``matrix`` in its dominant subspace, on a log scale."""
    dtype = matrix.value.dtype
    basis = torch.cat([build_sign_vectors(color + salt, dtype) for salt in (0, 1)], 1)
    for _ in range(_SUBSPACE_ITERATIONS):
        basis = matrix @ (matrix @ basis)
        # Unlike a QR decomposition, this adds no direction where the rank is low.
        variance, rotation = torch.linalg.eigh(basis.t() @ basis)
        is_live = variance > 1e-5 * variance[-1]
        basis = basis @ (rotation * variance.rsqrt().where(is_live, 0))
    left = matrix @ basis
    return (pattern.dot(left, matrix @ left) * len(color)).asinh() / 8


def _compute_sketched_cosines(
    matrix: SparseMatrix, color: Tensor, pattern: Pattern
) -> Tensor:
    """Between rows of the second and of the third power of ``matrix``."""
    dots, norms = (
        matrix.value.new_zeros(len(pattern.row)),
        matrix.value.new_zeros(2, len(color)),
    )
    for salt in range(_SKETCH_BLOCKS):
        even = matrix @ (matrix @ build_sign_vectors(color + salt, dots.dtype))
        odd = matrix @ even
        dots += pattern.dot(even, odd)
        norms += torch.stack([even.square().sum(1), odd.square().sum(1)])
    return dots / (norms[0, pattern.row] * norms[1, pattern.col]).sqrt().clamp_min(
        1e-12
    )
