"""Figure 1 of the paper: can the scorer find the true graph from features?"""

from functools import partial
from typing import Any

import matplotlib.pyplot as plt
import torch
from common import Record, Run, build_parser, mean, measure, save_figure, write_table
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils import dense_to_sparse, to_dense_adj

from torch_geometric_g2g import BilevelTrainer, G2GTransform, LaplacianRegInner
from torch_geometric_g2g.datasets import LatentGraph
from torch_geometric_g2g.plot import draw_graph

MAPS = ('f0', 'f1', 'f2')
STEPS = 500


def laplacian() -> LaplacianRegInner:
    return LaplacianRegInner(1.0, ridge=0, normalize=False, tolerance=1e-10)


def trainer(seed: int, hidden: int = 256, **changes: Any) -> BilevelTrainer:
    """The paper's scorer on the complete graph, with equation 5 inside."""
    g2g = G2GTransform(
        hidden_channels=hidden,
        embedding_channels=32,
        pair_features=False,
        num_neighbors=0,
        complete=True,
        top_k=None,
    )
    settings = dict(
        outer_steps=STEPS,
        patience=None,
        reshuffle=False,
        fallback=False,
        seed=seed,
        outer_optimizer=partial(torch.optim.Adam, lr=0.002),
    )
    return BilevelTrainer(g2g, laplacian(), **{**settings, **changes})


def masks(data: Data) -> dict[str, Tensor]:
    return dict(
        inner_mask=data.train_mask, outer_mask=data.outer_mask, val_mask=data.val_mask
    )


def compute_observed_error(data: Data) -> float:
    """The validation error on the observed graph, at whichever of two strengths
    is better: the stated lambda, or the same strength per edge as the true graph.
    """
    complete = data.num_nodes * (data.num_nodes - 1)
    outs = (
        LaplacianRegInner(lam, ridge=0, normalize=False)(
            data.y, data.edge_index, data.train_mask
        )
        for lam in (1.0, data.num_edges / complete)
    )
    return min(
        float((out[:, 0] - data.y)[data.val_mask].square().mean()) for out in outs
    )


def measure_row(features: str, run: Run) -> Record:
    data, errors = LatentGraph(features=features, seed=run.seed)[0], []

    def watch(edge_index: Tensor, weight: Tensor) -> Tensor:
        true = data.true_adj[edge_index[0], edge_index[1]]
        # The labels hardly determine the weights' scale, so the best one is used.
        cosine = torch.cosine_similarity(
            weight.detach() / weight.detach().max(), true, 0
        )
        errors.append(float((1 - cosine**2).sqrt()))
        return weight.new_zeros(())

    withheld, bilevel = (
        Data(data.x, y=data.y),
        trainer(
            run.seed,
            penalty=watch,
            outer_steps=2 if run.tiny else STEPS,
            outer_optimizer=partial(torch.optim.AdamW, lr=0.002, weight_decay=1.0),
        ),
    )
    result = bilevel.fit(withheld, **masks(data))
    learned = bilevel.transform(withheld)
    true = data.true_adj[learned.edge_index[0], learned.edge_index[1]]
    return dict(
        learned=result.learned.loss,
        observed=compute_observed_error(data),
        correlation=float(
            torch.corrcoef(torch.stack([learned.edge_weight, true]))[0, 1]
        ),
        outer=[step.outer_loss for step in result.history],
        val=[step.val_loss for step in result.history],
        errors=errors,
        adj=to_dense_adj(learned.edge_index, None, learned.edge_weight)[0].tolist(),
    )


def draw(records: dict[str, Record]) -> plt.Figure:
    figure, (top, bottom) = plt.subplots(2, 3, figsize=(11, 7), layout='constrained')
    for features, record in records.items():
        top[0].semilogy(torch.tensor(record['outer']).exp(), label=features, lw=1)
        top[1].semilogy(record['val'], lw=1)
        top[2].semilogy(record['errors'], lw=1)
    top[1].axhline(record['observed'], color='gray', ls='--', label='observed graph')
    for ax, title in zip(
        top,
        (
            'outer loss (MSE)',
            'validation loss (MSE)',
            'error against the true graph',
        ),
        strict=True,
    ):
        ax.set(title=title, xlabel='outer step')
    top[0].legend()
    top[1].legend()
    data = LatentGraph(features=features)[0]
    graphs = {
        'true': data.true_adj,
        'observed': to_dense_adj(data.edge_index)[0],
        f'learned from {features}': torch.tensor(record['adj']),
    }
    for ax, (title, adj) in zip(bottom, graphs.items(), strict=True):
        draw_graph(
            ax,
            data.pos.numpy(),
            *dense_to_sparse(adj.triu() * (adj > 0.02 * adj.max())),
            data.y,
        )
        ax.set_title(title)
    return figure


ROWS = {features: partial(measure_row, features) for features in MAPS}

if __name__ == '__main__':
    args = build_parser(__doc__, ROWS, seeds=5).parse_args()
    results = measure(args, {'f2': ROWS['f2']})
    args.seeds = 1  # The linear maps hardly vary.
    results = {**measure(args, {name: ROWS[name] for name in MAPS[:2]}), **results}
    write_table(
        args,
        'capacity',
        [
            'Features',
            'Draws',
            'Validation MSE',
            'On the observed graph',
            'Correlation',
            'Lowest',
        ],
        [
            [
                name,
                len(records),
                *(f'{mean(records, key):.1e}' for key in ('learned', 'observed')),
                f'{mean(records, "correlation"):.3f}',
                f'{min(record["correlation"] for record in records):.3f}',
            ]
            for name, records in results.items()
        ],
    )
    save_figure(
        args, 'capacity', draw({name: found[0] for name, found in results.items()})
    )
