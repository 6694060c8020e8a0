"""Trains on sampled subgraphs. To share the work between processes:

torchrun --nproc-per-node 2 examples/large_graph.py
"""

import argparse
import logging

import torch
from torch_geometric.nn import GCN

from torch_geometric_g2g import BilevelTrainer, G2GTransform
from torch_geometric_g2g.datasets import noisy_communities

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument('--nodes', type=int, default=100_000)
parser.add_argument(
    '--max-nodes', type=int, default=50_000, help='the size of a subgraph'
)
parser.add_argument('--save', help='a file for the transform')
args = parser.parse_args()

# The result is logged, and the transform saved, by rank 0 alone.
logging.basicConfig(format='%(message)s')
logging.getLogger('torch_geometric_g2g').setLevel(logging.INFO)

torch.manual_seed(0)
g2g = G2GTransform()
trainer = BilevelTrainer(g2g, GCN(-1, 32, 2, 4), max_nodes=args.max_nodes, seed=0)
trainer.fit(noisy_communities(args.nodes))
if args.save:
    g2g.save(args.save)
