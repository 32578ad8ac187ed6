import pytest
import torch
import torch.nn.attention.varlen
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import Watch, assert_near, assert_near_with_grads, randn
from zoo.ops import attention
from zoo.ops.attention import attend
from zoo.ops.dispatch.trial import trial


def by_definition(q, k, v, causal, window=None, mask=None):
    lags = torch.arange(k.shape[2] - q.shape[2], k.shape[2])[:, None] - torch.arange(k.shape[2])
    sees = (lags.abs() < (window or 10**9)) & ((lags >= 0) | (not causal))
    if mask is not None:
        sees = sees & (mask[:, None, None] | (lags == 0))
    return (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(~sees, -torch.inf).softmax(-1) @ v


@given(
    st.integers(1, 100), st.sampled_from([None, 1, 2, 9, 34, 70]), st.booleans(), st.booleans(), st.sampled_from([3, 8])
)
def test_masks_and_windows_match_the_definition(length, window, causal, masked, width):
    tensors, real = [randn(2, 2, length, width, requires_grad=True) for _ in range(3)], torch.rand(2, length) < 0.6
    real[0, -1], mask = True, real if masked else None
    expected = by_definition(*tensors, causal, window, mask) * real[:, None, :, None]
    for backend in ("torch", "reference"):
        y = attend(*tensors, causal=causal, window=window, mask=mask, backend=backend)
        assert_near_with_grads(y * real[:, None, :, None], expected, tensors)


@pytest.mark.parametrize(("count", "window"), [(1, None), (7, 5), (600, None), (600, 40)])
def test_queries_that_continue_a_sequence(count, window):
    q, (k, v) = randn(1, 1, count, 4), randn(2, 1, 1, 610, 4)
    assert_near(attend(q, k, v, causal=True, window=window), by_definition(q, k, v, True, window))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_masked_key_with_a_huge_score_stays_hidden(dtype):
    (q, k, v), mask = torch.randn(3, 1, 1, 6, 8).abs().to(dtype), torch.arange(6)[None] > 1
    k[:, :, :2] = 5000
    expected = by_definition(q.double(), k.double(), v.double(), True, mask=mask)
    assert_near(attend(q, k, v, causal=True, mask=mask)[:, :, 2:], expected[:, :, 2:], 1e-2)


@pytest.mark.parametrize(("window", "masked"), [(None, True), (100, False), (100, True)])
@pytest.mark.parametrize("causal", [True, False])
def test_the_flash_kernel_runs_and_nothing_is_as_large_as_l_by_l(window, masked, causal):
    length = 4096
    q, mask = torch.randn(1, 1, length, 8, requires_grad=True), torch.arange(length)[None] < 3000 if masked else None
    with Watch() as watch:
        attend(q, q, q, causal=causal, window=window, mask=mask).sum().backward()
    assert length < watch.largest < length**2 / 50
    assert sum("flash_attention" in name for name in watch.names) == 2


@pytest.mark.parametrize("causal", [True, False])
def test_the_adapter_for_the_variable_length_kernel(causal, monkeypatch):
    def kernel(q, k, v, q_starts, k_starts, max_q, max_k, *, scale, window_size):
        """As torch documents it: both bounds of the window are included."""
        outputs = []
        for start, stop in zip(q_starts[:-1], k_starts[1:], strict=True):
            own_q, own_k, own_v = (tensor[start:stop].transpose(0, 1) for tensor in (q, k, v))
            sees = torch.ones(max_q, max_k, dtype=torch.bool).triu(-window_size[0]).tril(window_size[1])
            outputs.append(
                ((own_q @ own_k.mT * scale).masked_fill(~sees, -torch.inf).softmax(-1) @ own_v).transpose(0, 1)
            )
        return torch.cat(outputs)

    monkeypatch.setattr(torch.nn.attention.varlen, "varlen_attn", kernel)
    tensors, mask = randn(3, 2, 2, 20, 8), torch.arange(20) < torch.tensor([[20], [13]])
    y, expected = attention._by_flash(*tensors, mask, causal=causal, window=4), by_definition(*tensors, causal, 4, mask)
    monkeypatch.setattr(attention, "MAX_TRIAL_SCORES", 400)
    q, k, v = tensors.float()
    entry = trial(
        attention.WINDOW.backends[0], attention.WINDOW.call(q=q, k=k, v=v, mask=mask, causal=causal, window=4)
    )
    assert (0 < entry["error"] < 1e-5, entry["shape"]) == (True, [1, 2, 16, 8])
    assert_near(y.transpose(1, 2)[mask], expected.transpose(1, 2)[mask])
