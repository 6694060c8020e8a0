"""New nodes, held-out graphs, sampled training, and a graph with wide features."""

from functools import partial

import torch
from cases import load
from common import (
    Record,
    Run,
    build_held_out_transform,
    build_parser,
    measure,
    write_results,
)
from nodes import make_model, score
from torch_geometric.data import Batch, Data
from torch_geometric.datasets import TUDataset

from torch_geometric_g2g.datasets import add_random_edges


def evaluate(seen: Data, tested: Data, run: Run, **options: object) -> Record:
    trainer = run.trainer(make_model('GCN', seen, run.seed), **options)
    result = trainer.fit(seen)
    ours = score(trainer.predict(tested), tested)
    trainer.inner.load_state_dict(result.given.state)
    with torch.no_grad():
        return {
            'G2G': ours,
            'Control': score(trainer.inner(tested.x, tested.edge_index), tested),
        }


def whole(case: str, run: Run, **options: object) -> Record:
    data = load(case, run)
    return evaluate(
        data,
        data,
        run,
        transform=build_held_out_transform() if case == 'Physics' else None,
        **options,
    )


def measure_new_nodes(run: Run) -> Record:
    data = load('Cora-noise', run)
    return evaluate(data.subgraph(~data.test_mask), data, run)


def enzymes(run: Run) -> Record:
    """The node label is taken out of ``x``. A fifth of the graphs is held out."""
    if run.tiny:
        return measure_new_nodes(run)
    dataset = TUDataset(
        run.root / 'TUDataset', 'ENZYMES', cleaned=True, use_node_attr=True
    )
    seen, held_out = torch.randperm(len(dataset)).split(4 * len(dataset) // 5)
    std, mean = torch.std_mean(
        torch.cat([graph.x[:, :-3] for graph in dataset[seen]]), 0
    )
    graphs = [
        add_random_edges(
            Data((g.x[:, :-3] - mean) / std, g.edge_index, y=g.x[:, -3:].argmax(1)),
            seed=1000 * run.seed + i,
        )
        for i, g in enumerate(dataset)
    ]
    seen, held_out = (
        Batch.from_data_list([graphs[i] for i in part]) for part in (seen, held_out)
    )
    held_out.test_mask = torch.ones(held_out.num_nodes, dtype=torch.bool)
    return evaluate(seen, held_out, run)


ROWS = {
    'Cora-noise, test nodes added later': measure_new_nodes,
    'ENZYMES-noise, held-out graphs': enzymes,
    'PubMed-noise, subgraphs of 5000': partial(whole, 'PubMed-noise', max_nodes=5000),
    'Coauthor Physics': partial(whole, 'Physics'),
}

if __name__ == '__main__':
    args = build_parser(__doc__, ROWS, seeds=3).parse_args()
    write_results(
        args, 'generalization', measure(args, ROWS), ['G2G', 'Control', 'Gain']
    )
