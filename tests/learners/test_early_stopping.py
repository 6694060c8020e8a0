import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from torch_geometric_g2g.learners.early_stopping import EarlyStopping


@given(
    st.lists(st.sampled_from([1.0, 2, 3, 4, torch.nan]), max_size=20), st.integers(1, 5)
)
def test_deferred_reads_select_the_same_epoch(scores, patience):
    model = nn.Linear(1, 1).requires_grad_(False)
    best, lowest, expected = EarlyStopping({'bias': torch.zeros(1)}), torch.inf, 0
    for epoch, score in enumerate(scores, 1):
        model.bias.fill_(epoch)
        best.add(epoch, torch.tensor(0.0), torch.tensor(score), model)
        lowest, expected = (score, epoch) if score < lowest else (lowest, expected)
        stops = best.should_stop(epoch, patience)
        assert stops == (epoch - expected >= patience)
        if stops:
            break
    best.update()
    assert best.state['bias'] == expected
