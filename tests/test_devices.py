import helpers
import pytest
import torch
from helpers import assert_same_graph, build_graph, build_quick_trainer
from stored_cases import CASES, build_trainer
from torch.testing import assert_close

from torch_geometric_g2g import G2GTransform, LaplacianRegInner, paper

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason='needs a GPU')
TRAINERS = {
    'laplacian': lambda data: build_quick_trainer(),
    'unrolled laplacian': lambda data: build_quick_trainer(
        LaplacianRegInner(loss='cross_entropy')
    ),
    'GCN': lambda data: build_quick_trainer('GCN: BatchNorm'),
    'GAT on subgraphs': lambda data: build_quick_trainer('GAT', max_nodes=60),
    'GIN': lambda data: build_quick_trainer('GIN', G2GTransform(complete=True)),
    'max': lambda data: build_quick_trainer('GraphSAGE: max'),
    'ChebConv': lambda data: build_quick_trainer('ChebConv'),
    'paper': lambda data: paper.trainer(
        data, outer_steps=2, inner_steps=12, epochs=5, seed=0, device='cpu'
    ),
}


@pytest.mark.parametrize('name', TRAINERS)
@pytest.mark.parametrize('sparse_and_edgeless', [False, True])
def test_every_tensor_is_made_on_its_inputs_device(
    data, name, sparse_and_edgeless, tmp_path
):
    if sparse_and_edgeless:
        data.x, data.edge_index = data.x * (data.x > 1.5), None
    plain, trainer, other = (
        TRAINERS[name](data),
        TRAINERS[name](data),
        build_graph(seed=1),
    )
    plain.fit(data)
    # A tensor made without a device lands on `meta`, where it has no values.
    with torch.device('meta'):
        trainer.fit(data)
        out = trainer.predict(data)
        trainer.transform.save(tmp_path / 'g2g.pt')
        graph = G2GTransform.load(tmp_path / 'g2g.pt')(other)
    assert_close(out, plain.predict(data))
    assert_same_graph(graph, plain.transform(other), 1e-6)


@needs_cuda
@pytest.mark.parametrize('name', TRAINERS)
@pytest.mark.parametrize('data_device', ['cpu', 'cuda'])
def test_cuda_fit_leaves_everything_where_it_was(data, name, data_device, tmp_path):
    trainer = TRAINERS[name](data)
    trainer.device, data = 'cuda', data.to(data_device)
    trainer.transform.to(data_device), trainer.inner.to(data_device)
    result = trainer.fit(data)
    out, graph = trainer.predict(data), trainer.transform(data)
    tensors = [
        out,
        graph.edge_weight,
        *trainer.inner.parameters(),
        *trainer.transform.buffers(),
    ]
    assert {tensor.device.type for tensor in tensors} == {data_device}
    if 'unrolled' not in name:
        assert_close(out, result.learned.out, atol=1e-3, rtol=1e-3)

    trainer.transform.save(tmp_path / 'g2g.pt')
    on_cpu = G2GTransform.load(tmp_path / 'g2g.pt')(data.cpu())
    assert_close(
        on_cpu.edge_weight.sum(), graph.edge_weight.sum().cpu(), atol=0, rtol=0.01
    )


@needs_cuda
def test_cuda_gives_the_cpus_laplacian_gradient(data):
    def gradient(device):
        weight = torch.full((data.num_edges,), 0.5, dtype=torch.double, device=device)
        inputs = (
            part.to(device) for part in (data.y, data.edge_index, data.train_mask)
        )
        out = LaplacianRegInner()(*inputs, weight.requires_grad_())
        return torch.autograd.grad(out.square().sum(), weight)[0].cpu()

    assert_close(gradient('cuda'), gradient('cpu'))


@pytest.mark.parametrize('case', CASES)
def test_each_task_fits_with_its_data_on_the_training_device(case):
    device, trainer = torch.device(helpers.TRAINING_DEVICE), build_trainer(case)
    data = CASES[case][0]()
    is_list = isinstance(data, list)
    graphs = [graph.to(device) for graph in (data if is_list else [data])]
    data, trainer.device = graphs if is_list else graphs[0], device
    trainer.transform.to(device), trainer.inner.to(device)
    result = trainer.fit(data)
    out = trainer.predict(data)
    assert out.device.type == device.type
    assert_close(out, result.learned.out, atol=1e-2, rtol=1e-2)
    for store in trainer.transform(graphs[0]).edge_stores:
        assert store.edge_weight.device.type == device.type
