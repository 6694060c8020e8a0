import pytest
import torch
import torch_geometric.transforms as T
from helpers import (
    Graphs,
    assert_same_graph,
    assert_same_state,
    build_graph,
    build_quick_trainer,
    fit_quick_trainer,
    replace_attributes,
)
from torch.utils.data import SubsetRandomSampler
from torch_geometric.data import InMemoryDataset
from torch_geometric.loader import DataLoader

from torch_geometric_g2g import G2GTransform


class OnDisk(InMemoryDataset):
    processed_file_names = 'data.pt'

    def __init__(self, root, **options):
        super().__init__(root, log=False, **options)
        self.load(self.processed_paths[0])

    def process(self):
        self.save([self.pre_transform(build_graph())], self.processed_paths[0])


def build_graphs(count=12):
    whole = build_graph(30 * count, degree=8 * count)
    whole = replace_attributes(whole, train_mask=None, val_mask=None, test_mask=None)
    return [whole.subgraph(ids) for ids in torch.arange(30 * count).split(30)]


def test_fit_gets_a_datasets_raw_graph(data):
    trainer = build_quick_trainer()
    dataset = Graphs([data], T.Compose([T.Constant(), trainer.transform]))
    assert dataset[0].edge_index.equal(data.edge_index)
    for _ in range(2):
        trainer.fit(dataset)
        assert_same_state(
            trainer.transform, fit_quick_trainer(T.Constant()(data)).transform
        )
    assert dataset.num_features == 7 and dataset.num_classes == 3
    assert trainer.predict(dataset[0]).equal(trainer.predict(T.Constant()(data)))


def test_pre_transform_serves_no_stale_graph(data, tmp_path):
    trainer = fit_quick_trainer(data)
    g2g = trainer.transform
    assert_same_graph(g2g(OnDisk(tmp_path, pre_transform=g2g)[0]), g2g(data))
    build_quick_trainer(transform=g2g, seed=1).fit(data)
    with pytest.warns(UserWarning, match='pre_transform'):
        stale = OnDisk(tmp_path, pre_transform=g2g)
    with pytest.raises(ValueError, match='force_reload'):
        trainer.predict(stale[0])
    assert_same_graph(
        OnDisk(tmp_path, pre_transform=g2g, force_reload=True)[0], g2g(data)
    )


@pytest.mark.parametrize('method', ['fork', 'spawn'])
def test_loader_workers(g2g, method):
    graphs = build_graphs(3)
    loader = DataLoader(
        Graphs(graphs, g2g), 2, num_workers=1, multiprocessing_context=method
    )
    served = [graph for batch in loader for graph in batch.to_data_list()]
    for out, graph in zip(served, graphs, strict=True):
        assert_same_graph(out, g2g(graph), 1e-6)


def test_many_graphs_serve_unseen_ones():
    *graphs, held_out = build_graphs()
    trainer = build_quick_trainer('GCN', outer_steps=24, epochs=60)
    result = trainer.fit(graphs)
    assert result.learned.loss < result.given.loss
    assert (trainer.predict(held_out).argmax(1) == held_out.y).float().mean() > 0.75


def test_a_loader_gives_what_its_graphs_give():
    graphs = build_graphs(6)
    expected = fit_quick_trainer(graphs[:4]).transform
    for source in (
        Graphs(graphs)[:4],
        DataLoader(graphs[:4], batch_size=3, shuffle=True),
        DataLoader(graphs, sampler=SubsetRandomSampler(range(4))),
    ):
        assert_same_state(fit_quick_trainer(source).transform, expected)


def test_new_nodes_need_no_retraining():
    whole = build_graph(400, noise=0.9)
    trainer = fit_quick_trainer(
        whole.subgraph(torch.arange(300)), 'GCN', outer_steps=24, epochs=60
    )
    assert (trainer.predict(whole).argmax(1) == whole.y)[300:].float().mean() > 0.75


@pytest.mark.parametrize('inner', ['laplacian', 'GCN', 'GAT'])
def test_a_large_graph_is_trained_on_subgraphs(inner):
    data, sizes = build_graph(1500, noise=0.9), []

    def penalty(edge_index, weight):
        sizes.append(int(edge_index.max()) + 1)
        return 0 * weight.sum()

    result = build_quick_trainer(
        inner, max_nodes=400, penalty=penalty, outer_steps=16, epochs=40
    ).fit(data)
    assert max(sizes) <= 400 and result.learned.metric > result.given.metric + 0.1


def test_double_precision(data):
    trainer = build_quick_trainer('GCN', G2GTransform().double())
    trainer.inner.double()
    trainer.fit(data)
    assert (
        trainer.transform(data).edge_weight.dtype
        == trainer.predict(data).dtype
        == torch.double
    )
