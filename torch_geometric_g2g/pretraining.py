"""Trains the default scorer's prior across many graphs."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import Data
from tqdm import tqdm

from .bilevel.distributed import ProcessGroup
from .bilevel.outer_loop import run_outer_loop
from .bilevel.progress import Progress
from .bilevel.stages import Stage, penalize_added_weight, penalize_removed_weight
from .data.from_pyg import normalize_edge_format, remove_features
from .data.labels import find_labelled_store, get_label_matrix, read_labels
from .data.marker import check_untransformed, disable_transform
from .data.pairs import Pairs
from .datasets.pretraining_corruptions import generate_corruptions
from .learners.laplacian import LaplacianRegInner
from .learners.laplacian_learner import LaplacianLearner
from .learners.linear import LinearLearner
from .learners.query import Instance
from .parts.model import G2GModel
from .parts.pair_statistics import MIN_NODES
from .parts.prior import Evidence
from .tasks.pool import Pool, PoolMember
from .utils.rng import fork_rng
from .utils.validation import check_counts

# Penalties on added weight and on lost weight, so that a good graph stays as it is.
_ADDED_WEIGHT_PENALTY, _REMOVED_WEIGHT_PENALTY = 0.025, 0.12
_LEARNING_RATE, _MAX_GRADIENT = 0.01, 0.3


def build_pool_members(model: G2GModel, data: Data) -> Iterable[PoolMember]:
    """One graph and its corruptions."""
    y = get_label_matrix(find_labelled_store(data))
    objective, y, usable = read_labels(
        y, torch.ones_like(y[:, 0], dtype=torch.bool), None, None
    )
    whole = Data(data.x, data.edge_index, y=y, num_nodes=data.num_nodes)
    for variant, true in generate_corruptions(whole):
        variant = normalize_edge_format(variant)
        graph = model.read(variant)
        candidates = model.build_candidates(model.embed_nodes(graph), variant)
        ends = candidates.observed.pairs.edge_index
        is_injected = ~torch.isin(*(i * graph.size + j for i, j in (ends, true)))
        variant = remove_features(variant)
        instance = Instance(variant, graph.dtype, model.read(variant), candidates)
        if variant.num_edges == 0:
            # In a neighbour graph, the false edges are those between classes.
            is_injected = (
                torch.zeros_like(is_injected)
                if y.is_floating_point()
                else y[ends[0]] != y[ends[1]]
            )
        if len(is_injected):
            labelled, attacked_nodes = (
                usable.nonzero()[:, 0],
                getattr(variant, 'attacked_nodes', ends[0, :0]),
            )
            yield PoolMember(
                instance, objective, labelled, y, is_injected, attacked_nodes
            )


def train_auditor(model: G2GModel, features: Evidence, pool: Pool, steps: int) -> None:
    """Injected edges are known, so this needs no inner learner."""
    optimizer = torch.optim.AdamW(
        features.auditor.requires_grad_().parameters(), 0.01, weight_decay=0.02
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        for _ in range(3):
            member = pool.draw(model)[0]
            assert member.instance.candidates is not None
            labels = features.embed(member.instance.candidates)
            logits = features.audit(member.instance.candidates.observed, labels)
            F.binary_cross_entropy_with_logits(
                logits, member.is_injected.to(logits.dtype)
            ).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    features.auditor.requires_grad_(False)
    for member in pool.members:
        assert member.instance.candidates is not None
        features.add_anomaly_scores(member.instance.candidates)


def train_prior(
    model: G2GModel,
    features: Evidence,
    pool: Pool,
    steps: int,
    seed: int,
    progress: bool,
) -> None:
    """The outer loop, on two graphs a step."""
    model.requires_grad_(False)
    params = list(features.prior.requires_grad_().parameters())
    optimizer = torch.optim.AdamW(params, _LEARNING_RATE, weight_decay=0.02)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, _LEARNING_RATE, total_steps=max(steps + 1, 20), pct_start=0.1
    )

    def clip(*args: Any) -> None:
        torch.nn.utils.clip_grad_norm_(params, _MAX_GRADIENT)

    optimizer.register_step_pre_hook(clip)
    surrogates = [LaplacianLearner(LaplacianRegInner()), LinearLearner()]

    def penalize_changes(pairs: Pairs, weight: Tensor) -> Tensor:
        """A graph without edges has nothing to lose."""
        lost = penalize_removed_weight(_REMOVED_WEIGHT_PENALTY * pool.has_edges)
        return penalize_added_weight(_ADDED_WEIGHT_PENALTY)(pairs, weight) + lost(
            pairs, weight
        )

    stage = Stage(surrogates, steps, penalties=(penalize_changes,), parts=2)
    pool.window = steps  # The last step counts: no graph is held out to pick another.
    loop = run_outer_loop(
        model, pool, [stage], optimizer, Progress(), seed, ProcessGroup()
    )
    for _ in tqdm(
        loop, 'Pre-training', steps, leave=False, disable=None if progress else True
    ):
        schedule.step()
    model.requires_grad_(True)
    features.requires_grad_(False)
    features.predictors.clear()


def pretrain(
    model: G2GModel, graphs: Iterable[Any], steps: int, seed: int, progress: bool
) -> None:
    """Trains the auditor and the prior of a default model from scratch."""
    check_counts(1, steps=steps)
    features = model.get_submodule('scorer.features')
    assert isinstance(features, Evidence)
    with disable_transform():
        graphs = [graphs] if isinstance(graphs, Data) else list(graphs)
    for graph in graphs:
        check_untransformed(graph)
        if not isinstance(graph, Data) or graph.num_nodes < MIN_NODES:
            raise ValueError(
                f'Pre-training takes graphs of one node type and at least {MIN_NODES} '
                'nodes. Leave out the others, or join small ones into one Data'
            )
    if not graphs:
        raise ValueError("'graphs' is empty. Pass at least one graph with node labels")
    with torch.enable_grad(), fork_rng(torch.device('cpu'), seed):
        for layer in features.modules():
            if isinstance(layer, torch.nn.Linear):
                layer.reset_parameters()
        pool = Pool(
            [member for graph in graphs for member in build_pool_members(model, graph)]
        )
        train_auditor(model, features, pool, max(steps // 2, 1))
        train_prior(model, features, pool, steps, seed, progress)
