"""Every CPU kernel matches float64, repeats exactly, and stays inside its tensors."""

import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.cpu.cases import CASES, Case, check, results
from tests.helpers import ROOT, assert_near
from zoo.ops import chunk_gla, fft_conv, selective_scan, short_conv, spectral_filter
from zoo.ops.activation.api import activate, sine
from zoo.ops.fftconv.api import spectrum
from zoo.ops.fftconv.cpu_plans import RADIX_COSTS

every_kernel = pytest.mark.parametrize("name", CASES)


@pytest.fixture(autouse=True)
def new_memory_holds_nan():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@every_kernel
@given(data=st.data())
def test_float32_matches_float64(name, data):
    check(data.draw(CASES[name]))


@every_kernel
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2e-2), (torch.float16, 3e-3)])
@settings(max_examples=8)
@given(data=st.data())
def test_half_precision_matches_float64(name, dtype, tolerance, data):
    check(data.draw(CASES[name]), tolerance, lambda tensor: tensor if tensor.is_complex() else tensor.to(dtype))


@every_kernel
@settings(max_examples=8)
@given(data=st.data())
def test_up_to_four_threads_give_the_same_bits(name, data):
    case, before, outcomes = data.draw(CASES[name]), torch.get_num_threads(), []
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            outcomes.append(results(case, "numba")[0])
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*outcomes)


@pytest.mark.parametrize("length", [*(radix**2 for radix in RADIX_COSTS), 4098, 16_000, 131_074])
def test_every_radix_and_long_signals(length):
    u, taps = torch.randn(1, 2, length), torch.randn(2, length)
    check(
        Case(lambda u, taps, backend: (spectrum(u, "dct", backend), fft_conv(u, taps, backend=backend)), [u, taps]),
        2e-6,
    )


@pytest.mark.parametrize("decays", [4, 1])
def test_decays_from_none_to_total(decays):
    def pick(choices, *shape):
        return torch.tensor(choices)[torch.randint(len(choices), shape)]

    g = pick([0, 0, 0, -1e-3, -1, -80, -1e4, -1e30, -torch.inf], 2, 2, 100, decays)
    check(Case(chunk_gla, [*torch.randn(3, 2, 2, 100, 4), g]))
    delta, A = pick([0, 1e-3, 1, 50], 2, 70, 4), pick([0, -1e-3, -1, -1e4], 4, decays)
    check(Case(selective_scan, [torch.randn(2, 70, 4), delta, A, *torch.randn(2, 2, 70, decays)]))


def test_a_weak_decay_does_not_drift_over_a_long_sequence():
    q, k, v = torch.randn(3, 1, 1, 20_000, 4)
    g = torch.tensor([0, -1e-5, -1e-4, -1e-3]).view(1, 1, 1, 4)
    assert_near(chunk_gla(q, k, v, g)[0], chunk_gla(q.double(), k, v, g)[0], 2e-4)


def test_activations_over_their_whole_range():
    x = torch.cat([torch.linspace(-100, 100, 2**16), torch.tensor([1e4, -1e4])])[:, None]
    functional = torch.nn.functional
    for got, exact in [
        (sine(x, torch.ones(1)), x.double().sin()),
        (activate(x, "gelu"), functional.gelu(x.double())),
        (activate(x, "logsigmoid"), functional.logsigmoid(x.double())),
    ]:
        torch.testing.assert_close(got.double(), exact, rtol=1e-6, atol=1e-6)
    assert activate(x.index_fill(0, torch.tensor([5]), torch.nan), "gelu").isnan().flatten().nonzero().tolist() == [[5]]


@pytest.mark.parametrize("kind", ["dct", "dft"])
@pytest.mark.parametrize("factor", [0, 1e-8, 1e6, torch.inf, torch.nan])
def test_a_channel_does_not_reach_the_one_that_shares_its_fft(kind, factor):
    u, response = torch.randn(2, 32, 97), torch.randn(32, 97 if kind == "dct" else 49)
    u[0, 0] *= factor
    u[1, 20] *= factor
    got, exact = (
        spectral_filter(x, response, transform=kind, backend=backend)
        for x, backend in [(u, "numba"), (u.double(), "reference")]
    )
    is_finite = exact.isfinite().all(2)
    assert torch.equal(got.isfinite().all(2), is_finite)
    assert ((got - exact).norm(dim=2) <= 1e-5 * exact.norm(dim=2))[is_finite].all()


@settings(max_examples=20)
@given(CASES["linear_attentions"])
def test_the_torch_backend_takes_the_same_shared_axes(case):
    assert_near(results(case, "torch")[0], results(case, "numba")[0], 1e-4)


def test_nan_in_the_padding_reaches_nothing():
    x, weight, mask = torch.randn(2, 40, 20), torch.randn(20, 3), torch.arange(40) < torch.tensor([[40], [25]])
    dirty = x.masked_fill(~mask[..., None], torch.nan)
    case = Case(
        lambda x, weight, backend: short_conv(x, weight, mask=mask, silu=True, backend=backend), [dirty, weight]
    )
    check(case)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="it needs mprotect")
def test_no_kernel_reads_or_writes_outside_its_tensors():
    done = subprocess.run([sys.executable, "-m", "tests.cpu.guarded"], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (0, list(CASES)), done.stderr[-3000:]
    stray = "import torch, tests.cpu.guarded as g; g.guarded(4, torch.float32, True).as_strided([5], [1]).sum().item()"
    assert subprocess.run([sys.executable, "-c", stray], cwd=ROOT, capture_output=True).returncode < 0


@pytest.mark.slow
@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="the other tests ran on less")
def test_the_kernels_are_right_on_avx2(tmp_path):
    environment = os.environ | {"NUMBA_CPU_NAME": "haswell"}
    tests = ["-k", "matches_float64 or every_radix or whole_range", f"--basetemp={tmp_path}"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-qx", __file__, *tests], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-3000:]
