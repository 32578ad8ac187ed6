import sys
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
import torch.nn.attention.varlen
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from tests.helpers import Watch, assert_near, assert_near_with_grads, randn
from zoo.ops.attention import api
from zoo.ops.attention.api import attend
from zoo.ops.dispatch import auto, hardware, trial
from zoo.utils.errors import InputError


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


class CudnnFlags(TorchDispatchMode):
    """Notes whether cuDNN was allowed at each attention."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "scaled_dot_product" in op.__name__ or "softmax" in op.__name__:
            self.seen.append((torch.backends.cuda.cudnn_sdp_enabled(), torch.backends.cuda.flash_sdp_enabled()))
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("queries", "window", "masked", "allowed"),
    [
        (600, None, False, True),
        (600, None, True, False),
        (600, 9, False, False),
        (1, None, False, False),
        (550, None, False, False),
    ],
)
def test_cudnn_gets_no_masks_and_no_decoding(queries, window, masked, allowed, pretend_gpu):
    k, mask = torch.randn(1, 1, 600, 8), torch.arange(600)[None] > 2 if masked else None
    options = {"causal": True, "window": window, "mask": mask, "backend": "torch"}
    with CudnnFlags() as flags:
        attend(k[:, :, -queries:], k, k, **options)
        assert torch.backends.cuda.cudnn_sdp_enabled()
        with sdpa_kernel(SDPBackend.MATH):
            attend(k[:, :, -queries:], k, k, **options)
    assert flags.seen == [(allowed, True), (False, False)]


def test_a_padded_batch_compiles_into_one_graph_without_cudnn(pretend_gpu):
    (q, k, v), mask = randn(3, 2, 2, 9, 8), torch.arange(9) < torch.tensor([[9], [4]])
    y = torch.compile(attend, backend="aot_eager", fullgraph=True)(q, k, v, causal=False, mask=mask)
    assert_near(y, by_definition(q, k, v, False, mask=mask) * mask[:, None, :, None])


def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
):
    """As flash-attn documents it: tokens are (total, heads, channels), and both bounds of the window are included."""
    assert (q.ndim, q.stride(-1), cu_seqlens_q.dtype, dropout_p) == (3, 1, torch.int32, 0)
    with _disable_current_modes():  # the real kernel reads these on the GPU
        starts = cu_seqlens_q.tolist()
        assert (starts[0], starts[-1], starts) == (0, len(q), cu_seqlens_k.tolist())
    outputs = []
    for start, stop in pairwise(starts):
        assert 0 <= stop - start <= min(max_seqlen_q, max_seqlen_k)
        own_q, own_k, own_v = (tensor[start:stop].transpose(0, 1).double() for tensor in (q, k, v))
        left, right = (len(q) if reach < 0 else reach for reach in window_size)
        sees = torch.ones(stop - start, stop - start, dtype=torch.bool).triu(-left).tril(0 if causal else right)
        scores = own_q @ own_k.mT * (softmax_scale or q.shape[-1] ** -0.5)
        outputs.append((scores.masked_fill(~sees, -torch.inf).softmax(-1) @ own_v).transpose(0, 1))
    return torch.cat(outputs).to(q.dtype)


@pytest.fixture
def flash_kernels(pretend_gpu, monkeypatch):
    """Stand-ins for both flash kernels. The list has the name of each that was called."""
    called = []

    def of_flash_attn(*arguments, **options):
        called.append("flash-attn")
        return flash_attn_varlen_func(*arguments, **options)

    def of_torch(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, scale, window_size):
        called.append("torch-varlen")
        return flash_attn_varlen_func(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, 0, scale, False, window_size)

    monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace(flash_attn_varlen_func=of_flash_attn))
    monkeypatch.setattr(torch.nn.attention.varlen, "varlen_attn", of_torch)
    monkeypatch.setattr(hardware, "package_version", lambda name: "3.8.0")
    monkeypatch.setattr(hardware, "why_no_gpu", lambda device: None)
    return called


def padded_batch(dtype=torch.float16):
    """The samples are whole, padded at the end, padded at the start, full of holes, and empty."""
    positions = torch.arange(20)
    mask = torch.stack([positions >= 0, positions < 13, positions > 6, positions % 3 > 0, positions < 0])
    return [torch.randn(5, 2, 20, 8).to(dtype).requires_grad_() for _ in range(3)], mask


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(("window", "masked"), [(None, True), (4, True), (4, False)])
def test_flash_attn_matches_the_definition_with_no_host_sync(window, masked, causal, flash_kernels):
    tensors, mask = padded_batch()
    exact = [tensor.detach().double().requires_grad_() for tensor in tensors]
    expected = by_definition(*exact, causal, window, mask if masked else None)
    with Watch() as watch:
        y = attend(*tensors, causal=causal, window=window, mask=mask if masked else None, backend="flash-attn")
        torch.autograd.grad(y.sum(), tensors, retain_graph=True)
    assert (flash_kernels, watch.syncs) == (["flash-attn"], [])
    assert_near_with_grads(y, expected * mask[:, None, :, None] if masked else expected, tensors, exact, 2e-3)


@pytest.mark.filterwarnings("error:The GPU kernel")
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    ("window", "flash_attn_ms", "winner"),
    [(None, 1, "flash-attn"), (None, 3, None), (4, 1, "flash-attn"), (4, 3, "torch-varlen")],
)
def test_auto_takes_the_first_flash_kernel_that_wins(window, flash_attn_ms, winner, causal, flash_kernels, monkeypatch):
    ms = {"torch": 2, "flash-attn": flash_attn_ms, "torch-varlen": 1}
    monkeypatch.setattr(trial, "median_ms", lambda forms, **options: {name: ms[name] for name in forms})
    monkeypatch.setattr(api, "MAX_CHECKED_SCORES", 400)
    tensors, mask = padded_batch()
    for _ in range(2):
        flash_kernels.clear()
        y = attend(*tensors, causal=causal, window=window, mask=mask)
    assert flash_kernels == ([winner] if winner else [])
    assert all(
        0 < entry["error"] < 2e-3 and entry["shape"] == [5, 2, 20, 8] for entry in auto.DECISIONS.entries.values()
    )
    assert_near(y, by_definition(*(t.double() for t in tensors), causal, window, mask) * mask[:, None, :, None], 2e-3)


def test_flash_attn_by_name_says_what_it_lacks(flash_kernels, monkeypatch):
    tensors, mask = padded_batch(torch.float32)
    with pytest.raises(InputError, match="only float16 and bfloat16"):
        attend(*tensors, causal=True, mask=mask, backend="flash-attn")
    with pytest.raises(InputError, match="up to 255 channels"):
        attend(*torch.ones(3, 5, 1, 20, 256).half(), causal=True, window=4, mask=mask, backend="flash-attn")
    monkeypatch.setattr(hardware, "package_version", lambda name: None)
    with pytest.raises(InputError, match=r"pip install .*mixer-zoo\[flash-attn\]"):
        attend(*tensors, causal=True, mask=mask, backend="flash-attn")
