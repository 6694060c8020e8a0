"""Runs the examples, the README's code, and a little of each benchmark."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from helpers import Graphs, build_graph

ROOT = Path(__file__).parent.parent


def run(name, monkeypatch, *args):
    monkeypatch.setattr(sys, 'argv', [name, *map(str, args)])
    return runpy.run_path(str(ROOT / 'examples' / f'{name}.py'), run_name='__main__')


def read_percentages(capsys):
    return [float(value) for value in re.findall(r'([\d.]+)%', capsys.readouterr().out)]


@pytest.fixture
def planetoid(monkeypatch):
    """Replaces the download."""

    def load(root, name, transform=None):
        return Graphs([build_graph(300, noise=0.9)], transform)

    monkeypatch.setattr('torch_geometric.datasets.Planetoid', load)


def test_demo(monkeypatch, capsys):
    run('demo', monkeypatch)
    learned, control = read_percentages(capsys)
    assert learned > max(90, control + 10)


@pytest.mark.parametrize('model', ['gcn', 'laplacian'])
def test_planetoid(monkeypatch, capsys, planetoid, model):
    run('planetoid', monkeypatch, '--model', model)
    learned, control = read_percentages(capsys)
    assert learned > control + 10


@pytest.mark.parametrize('name', ['new_nodes', 'many_graphs', 'sparse_adjacency'])
def test_small_examples(monkeypatch, capsys, name):
    run(name, monkeypatch)
    assert min(read_percentages(capsys)) > 70


def test_deployment(monkeypatch, capfd):
    run('deployment', monkeypatch)
    assert read_percentages(capfd)[-1] > 90


def test_large_graph(monkeypatch, tmp_path):
    path = tmp_path / 'g2g.pt'
    run(
        'large_graph', monkeypatch, '--nodes', 3000, '--max-nodes', 1000, '--save', path
    )
    assert not torch.load(path)['content']['state']['model.keeps_given']


def test_readme(planetoid):
    names = {}
    exec(
        re.search(
            r'```python\n(.*?)```', (ROOT / 'README.md').read_text('utf-8'), re.S
        )[1],
        names,
    )
    assert names['out'].shape == (300, 3) and 'edge_weight' in names['dataset'][0]


@pytest.mark.parametrize(
    'name', ['audit', 'heterogeneous', 'links', 'graph_labels', 'sensors']
)
def test_examples_of_other_tasks(monkeypatch, capsys, name):
    run(name, monkeypatch)
    learned, control = read_percentages(capsys)[-2:]
    assert learned > control


TINY = {
    'ablation': ['frozen graph'],
    'accuracy': ['Cora', 'wine, Laplacian'],
    'generalization': [],
    'heterogeneous': ['ACM-noise, R-GCN', 'ACM, an empty relation', 'direction'],
    'inner_models': ['Cora, APPNP', 'Cora, residual GCN'],
    'links': ['Cora-noise', 'Last.FM'],
    'no_harm': ['Minesweeper', 'bipartite'],
    'paper_capacity': ['f2'],
    'paper_table': ['Cora, GCN'],
    'paper_unrolling': [],
    'plain_loop': ['Cora-noise'],
    'pretrain': ['shipped'],
    'pretrained': ['Cora', 'Cora, look-alike edges'],
    'public': ['Cora'],
    'rare_classes': ['GCN, 5%'],
    'samples': ['generated-noise', 'hidden graph'],
    'scale': ['10,000'],
    'serving': ['Cora'],
    'speed': [],
    'tables': ['grid, Laplacian'],
}


@pytest.mark.parametrize('name', TINY)
def test_a_tiny_run_of_each_benchmark(monkeypatch, capsys, name):
    directory = ROOT / 'benchmarks'
    assert {*TINY, 'release'} == {  # The speed benchmark runs the cases of release.py.
        p.stem for p in directory.glob('*.py') if '__main__' in p.read_text('utf-8')
    }
    monkeypatch.syspath_prepend(directory)
    monkeypatch.setattr(
        sys, 'argv', [name, '--tiny', *(['--rows', *TINY[name]] if TINY[name] else [])]
    )
    runpy.run_path(str(directory / f'{name}.py'), run_name='__main__')
    printed = capsys.readouterr().out
    assert re.search(r'\d\.\d', printed) and 'nan' not in printed
