import matplotlib.pyplot as plt
import pytest
from helpers import build_quick_trainer

from torch_geometric_g2g import plot


@pytest.fixture(autouse=True)
def _headless():
    plt.switch_backend('agg')
    yield
    plt.close('all')


def test_plots_show_the_fit(data):
    trainer = build_quick_trainer('GCN')
    result, g2g = trainer.fit(data), trainer.transform

    curve, *_, control = plot.training_curves(result).lines
    assert list(curve.get_ydata()) == [step.val_loss for step in result.history]
    assert control.get_ydata()[0] == result.given.loss

    bars = plot.weights(g2g, data).containers
    counts = [2 * sum(bar.get_height() for bar in part) for part in bars]
    assert counts == [data.num_edges, result.num_added]

    axes = plot.before_and_after(g2g, data, color=data.y)
    drawn = [len(ax.collections[0].get_segments()) for ax in axes]
    assert drawn == [data.num_edges, g2g(data).num_edges]
