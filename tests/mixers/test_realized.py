"""A mixer that defines only `realize`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ess
import zoo
from tests.helpers import assert_near
from zoo.utils.errors import InputError

DIM = 8


class Described(zoo.Mixer):
    def __init__(self, operator, groups=DIM, causal=True):
        super().__init__(DIM, 32, causal)
        self.operator, self.groups, self.lengths = operator, groups, []
        self.project, self.out = nn.Linear(DIM, 3 * DIM), nn.Linear(DIM, DIM)
        self.kernel, self.conv = nn.Parameter(torch.randn(groups, 5)), nn.Conv1d(DIM, DIM, 3, padding=2)

    def realize(self, x):
        self.lengths.append(x.shape[1])
        a, b, v = self.project(self.before(x)).unflatten(2, (3, self.groups, -1)).permute(2, 0, 3, 1, 4)
        return ess.Realization(
            {"y": (self.operator(self, a, b), v)}, lambda y: self.out(y["y"].transpose(1, 2).flatten(2))
        )

    def before(self, x):
        return x


class WithConv(Described):
    def before(self, x):
        return self.conv(x.mT + 1)[..., : x.shape[1]].mT


class WithPositions(Described):
    def before(self, x):
        return x + torch.arange(x.shape[1])[:, None] * (self.kernel[0, 0] - self.start)


def recurrence(mixer, a, b):
    return ess.Recurrence(b, a.sigmoid(), F.logsigmoid(-a), causal=mixer.causal)


def rotating(mixer, a, b):
    return ess.StateSpace(b, a, torch.diag_embed(a.tanh()).roll(1, -1), causal=mixer.causal)


def convolution(mixer, a, b):
    mode = "causal" if mixer.causal else "bidirectional"
    return ess.Convolution(mixer.kernel, mode=mode, pre_gate=a[..., 0])


def decaying(mixer, a, b, time=torch.arange):
    """Its kernel is as long as the input."""
    return ess.Convolution((-mixer.kernel[:, :1].abs() / 4 * time(a.shape[2])).exp(), pre_gate=a[..., 0])


def stretched(mixer, a, b):
    return decaying(mixer, a, b, lambda length: torch.arange(length) / length)


def matrix(mixer, a, b):
    return ess.Dense((a @ b.mT).tril(0 if mixer.causal else a.shape[2]) / a.shape[2] ** (not mixer.causal))


def hidden_at_first(causal):
    """Its weights start so that the positions count for nothing."""
    mixer = WithPositions(recurrence, causal=causal)
    mixer.start = mixer.kernel[0, 0].item()
    mixer(torch.randn(1, 4, DIM), torch.ones(1, 4, dtype=torch.bool))
    mixer.kernel.data += 0.1
    return mixer


MIXERS = {
    "minGRU": lambda causal: Described(recurrence, causal=causal),
    "linear attention": lambda causal: Described(recurrence, 2, causal),
    "matrix transitions": lambda causal: Described(rotating, 4, causal),
    "convolution": lambda causal: Described(convolution, causal=causal),
    "shared convolution": lambda causal: Described(convolution, 2, causal),
    "decaying convolution": lambda causal: Described(decaying),
    "matrix": lambda causal: Described(matrix, 2, causal),
    "own convolution": lambda causal: WithConv(recurrence, causal=causal),
    "own positions": hidden_at_first,
}
each_mixer = pytest.mark.parametrize("make", MIXERS.values(), ids=MIXERS)
each_direction = pytest.mark.parametrize("causal", [True, False])


@each_mixer
@each_direction
def test_forward_and_its_gradient_are_those_of_the_matrix(make, causal):
    mixer, x = make(causal), torch.randn(2, 19, DIM, requires_grad=True)
    found = mixer.realize(x)
    expected, got = found.readout({"y": found.branches["y"][0].dense() @ found.branches["y"][1]}), mixer(x)
    assert_near(got, expected, 1e-5)
    assert_near(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (got, expected)), 1e-4)


@each_mixer
@each_direction
def test_padding_changes_nothing(make, causal):
    mixer, x, mask = make(causal), torch.randn(4, 12, DIM), torch.zeros(4, 12, dtype=torch.bool)
    spans = [slice(0, 12), slice(0, 7), slice(4, 12)]
    for row, span in enumerate(spans):
        mask[row, span] = True
    y = mixer(x.masked_fill(~mask[..., None], torch.nan), mask)
    assert not y[~mask].any()
    for row, span in enumerate(spans):
        assert_near(y[row, span], mixer(x[row, None, span])[0], 1e-5)


@each_mixer
@pytest.mark.parametrize("short_conv", [0, 3])
@torch.no_grad()
def test_decoding_gives_what_forward_does(make, short_conv):
    block, x = zoo.Block(make(True), short_conv=short_conv), torch.randn(2, 45, DIM)
    mask = torch.arange(45) >= torch.tensor([[0], [2]])
    outputs, state = [], None
    for chunk, own in zip(*(tensor.split([5, 2, *[1] * 38], dim=1) for tensor in (x, mask)), strict=True):
        y, state = block.step(chunk, state, own)
        outputs.append(y)
    assert_near(torch.cat(outputs, dim=1), block(x, mask), 1e-5)


@pytest.mark.parametrize(
    "name", ["minGRU", "linear attention", "matrix transitions", "convolution", "decaying convolution"]
)
def test_a_token_and_a_padded_batch_take_one_call(name):
    mixer, x = MIXERS[name](True), torch.randn(3, 9, DIM)
    mixer.step(x[:, :1], mixer.step(x)[1])
    mixer(x, torch.arange(9) < torch.tensor([[3], [5], [9]]))
    assert [length for length in mixer.lengths if length < 100] == [9, 1, 9]  # the others make taps


@torch.no_grad()
def test_a_kernel_that_depends_on_the_length_is_not_carried():
    mixer, x = Described(stretched), torch.randn(1, 9, DIM)
    assert_near(mixer.step(x[:, 4:], mixer.step(x[:, :4])[1])[0], mixer(x)[:, 4:], 1e-5)


def test_the_audit_takes_a_mask_and_sees_the_state():
    mask = torch.arange(16) < torch.tensor([[16], [9]])
    report = ess.audit(MIXERS["linear attention"](True), torch.randn(2, 16, DIM), mask=mask)
    assert (report.unmeasured, report.max("tss")) == ({}, 4)


@pytest.mark.slow
def test_it_compiles_as_one_graph():
    mixer, x, mask = MIXERS["minGRU"](False), torch.randn(2, 9, DIM), torch.arange(9) < torch.tensor([[9], [5]])
    assert_near(torch.compile(mixer, fullgraph=True, backend="aot_eager")(x, mask), mixer(x, mask), 1e-5)


@pytest.mark.parametrize(
    ("realize", "message"),
    [
        (lambda self, x: x, "must return an ess.Realization"),
        (lambda self, x: ess.Realization({"y": (x, x)}, None), r"must be \(operator, values\)"),
        (
            lambda self, x: ess.Realization({"y": (ess.Dense(torch.eye(5)), x)}, None),
            r"here \(2, groups, 5, channels\)",
        ),
        (lambda self, x: ess.Realization({"y": (ess.Dense(torch.eye(3)), x[:, None])}, None), "length 3, not 5"),
        (None, "must define realize or forward"),
    ],
)
def test_a_slip_is_named(realize, message):
    mine = type("Mine", (zoo.Mixer,), {"realize": realize} if realize else {})
    with pytest.raises(InputError, match=message):
        mine(DIM)(torch.randn(2, 5, DIM))
