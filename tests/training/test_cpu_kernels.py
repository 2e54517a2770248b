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


def products_in(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = work()
    return result, {event.key for event in profile.key_averages()}


@pytest.fixture
def has_avx512(monkeypatch):
    if not torch.backends.mkldnn.is_available():
        pytest.skip("This torch has no oneDNN.")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    "arranged",
    [lambda x: x, lambda x: x[:, 0], lambda x: x.transpose(0, 1), lambda x: x[:, :1].expand(-1, 5, -1)],
    ids=["whole", "first token", "transposed", "repeated"],
)
def test_large_products_for_inference_equal_torchs(arranged, bias, has_avx512):
    layer, states = torch.nn.Linear(128, 160, bias), arranged(torch.randn(130, 3, 128))
    with torch.no_grad():
        with kernels.quicker_inference():
            ours, used = products_in(lambda: layer(states))
        theirs, afterwards = products_in(lambda: layer(states))
    assert "mkldnn::_linear_pointwise" in used - afterwards
    torch.testing.assert_close(ours, theirs)


def test_products_with_gradients_or_under_autocast_are_left_to_torch(has_avx512):
    layer, states = torch.nn.Linear(128, 160), torch.randn(130, 128)
    with kernels.quicker_inference():
        layer(states).sum().backward()
        with torch.no_grad(), torch.autocast("cpu"):
            assert layer(states).dtype == torch.bfloat16
    torch.testing.assert_close(layer.weight.grad[0], states.sum(0))
