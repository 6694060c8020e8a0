"""Two real processes on loopback."""

import os
import socket
import subprocess
import sys

import distributed_script
import torch
from helpers import build_graph
from torch.testing import assert_close


def launch(*args):
    """Starts two ranks as ``torchrun`` does, but with nobody to stop them."""
    with socket.create_server(('127.0.0.1', 0)) as free:
        port = free.getsockname()[1]
    env = dict(
        os.environ, MASTER_ADDR='127.0.0.1', MASTER_PORT=str(port), WORLD_SIZE='2'
    )
    env['GLOO_SOCKET_IFNAME'] = socket.if_indextoname(1)  # The loopback interface.
    ranks = [
        subprocess.Popen(
            [sys.executable, distributed_script.__file__, *args],
            env={**env, 'RANK': str(rank)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        return [(*rank.communicate(timeout=120), rank.returncode) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


def test_two_ranks_die_resume_and_match_one_process(tmp_path):
    (_, error, code), _ = launch(tmp_path, 'die')
    assert code != 0 and 'all_reduce' in error
    assert [path.name for path in tmp_path.iterdir()] == ['run.pt']

    (first, error, code), (second, _, other_code) = launch(tmp_path)
    assert code == other_code == 0, error
    assert 'learned graph' in first and 'learned graph' not in second
    assert [path.name for path in tmp_path.glob('saved*')] == ['saved0.pt']
    outs = [torch.load(tmp_path / f'out{rank}.pt') for rank in range(2)]
    assert_close(*outs, rtol=0, atol=0)

    # The same updates need the same averaged hypergradient at every step.
    trainer, result = distributed_script.run()
    graph = trainer.transform(build_graph(300))
    state = [trainer.transform.state_dict(), trainer.inner.state_dict()]
    losses = torch.tensor([step[2:] for step in result.history])
    assert_close(outs[0], [state, losses, graph.edge_index, graph.edge_weight])
