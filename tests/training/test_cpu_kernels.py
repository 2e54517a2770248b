import pytest
import torch

from nbtrain.training.fast_paths import kernels


@pytest.mark.parametrize("dropout", [kernels.dropout, kernels.MaskPool(0)])
def test_dropout_keeps_the_mean(dropout):
    torch.manual_seed(0)
    dropped = dropout(torch.ones(301, 1001), 0.3)
    assert dropped.unique().tolist() == pytest.approx([0, 1 / 0.7])
    assert all(dropped.flatten()[lane::4].mean() == pytest.approx(1, abs=0.01) for lane in range(4))


def test_pooled_masks_are_unrelated_and_do_not_depend_on_earlier_sizes():
    fresh, used = kernels.MaskPool(0), kernels.MaskPool(0)
    used(torch.ones(3_000_000), 0.1)
    masks = []
    for pool in (fresh, used):
        torch.manual_seed(0)
        masks.append(torch.stack([pool(torch.ones(20_000), 0.1) for _ in range(50)]))
    assert torch.equal(*masks)
    assert (torch.corrcoef(masks[0]) - torch.eye(50)).abs().max() < 0.04


@pytest.mark.parametrize(
    "masking",
    [{}, {"is_causal": True, "scale": 0.1}, {"attn_mask": torch.arange(5)[None] < 3}, {"attn_mask": torch.randn(5, 5)}],
)
def test_attention_equals_torchs(masking):
    parts = [torch.randn(2, 3, 5, 8) for _ in range(3)]
    theirs = torch.nn.functional.scaled_dot_product_attention(*parts, **masking)
    assert torch.allclose(kernels.cpu_attention(*parts, dropout_p=1e-9, **masking), theirs, atol=1e-5)
