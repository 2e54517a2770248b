import copy

import pytest
import torch

from nbtrain.training import cpu_kernels
from nbtrain.training.clipping import CpuClipper


def test_dropout_keeps_the_mean():
    torch.manual_seed(0)
    dropped = cpu_kernels.dropout(torch.ones(301, 1001), 0.3)
    assert dropped.unique().tolist() == pytest.approx([0, 1 / 0.7])
    assert all(dropped.flatten()[lane::4].mean() == pytest.approx(1, abs=0.01) for lane in range(4))


@pytest.mark.parametrize(
    "masking",
    [{}, {"is_causal": True, "scale": 0.1}, {"attn_mask": torch.arange(5)[None] < 3}, {"attn_mask": torch.randn(5, 5)}],
)
def test_attention_equals_torchs(masking):
    parts = [torch.randn(2, 3, 5, 8) for _ in range(3)]
    theirs = torch.nn.functional.scaled_dot_product_attention(*parts, **masking)
    assert torch.allclose(cpu_kernels.attention(*parts, dropout_p=1e-9, **masking), theirs, atol=1e-5)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("most", [0.01, 1e6])
def test_clipping_equals_torchs_over_steps_that_use_other_rows(tied, most):
    torch.manual_seed(0)
    ours = torch.nn.Sequential(torch.nn.Embedding(2**14, 64, padding_idx=0), torch.nn.Linear(64, 2**14))
    if tied:
        ours[1].weight = ours[0].weight
    theirs = copy.deepcopy(ours)
    clipper = CpuClipper(ours)
    assert ours[0].sparse != tied
    for step in ([[0, 1, 1], [1, 2]], [[3]], [[0]], [[2, 4]]):
        for model in (ours, theirs):
            model.zero_grad()
            for ids in step:
                model(torch.tensor(ids)).square().mean().backward()
        norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), most)
        torch.testing.assert_close(clipper.clip(most), norm, rtol=1e-3, atol=0)
        for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            torch.testing.assert_close(mine.grad, other.grad, rtol=1e-3, atol=1e-7)
    clipper.close()
    assert not ours[0].sparse
