"""What each process of ``test_ranks.py`` runs."""

import logging
import os
import sys
from pathlib import Path

import torch
from helpers import build_graph, build_quick_trainer


def run(checkpoint=None, **options):
    trainer = build_quick_trainer(
        'GCN: dropout', max_nodes=100, subgraphs=2, warmup_steps=3, **options
    )
    return trainer, trainer.fit(build_graph(300), checkpoint=checkpoint)


if __name__ == '__main__':
    directory, rank = Path(sys.argv[1]), int(os.environ['RANK'])
    torch.set_num_threads(1)
    logging.basicConfig(level=logging.INFO, stream=sys.stdout)
    if 'die' in sys.argv and rank == 1:
        calls = iter(range(99))
        run(penalty=lambda e, w: os._exit(1) if next(calls) == 4 else 0)
    trainer, result = run(directory / 'run.pt', penalty=lambda e, w: 0)
    trainer.transform.save(directory / f'saved{rank}.pt')
    state = [trainer.transform.state_dict(), trainer.inner.state_dict()]
    graph = trainer.transform(build_graph(300))
    losses = torch.tensor([step[2:] for step in result.history])
    torch.save(
        [state, losses, graph.edge_index, graph.edge_weight],
        directory / f'out{rank}.pt',
    )
