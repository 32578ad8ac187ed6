"""What every registered mixer must keep, in both directions and with its main options."""

import copy

import pytest
import torch

import ess
import zoo
from tests.helpers import BASELINES, SIX, VARIANTS, Watch, assert_near, assert_near_with_grads, build, randn

every_variant = pytest.mark.parametrize("variant", VARIANTS)


def padded_batch():
    """Rows padded on the right, on the left, on both sides, with a hole, not at all, and wholly."""
    mask = torch.zeros(6, 37, dtype=torch.bool)
    spans = [slice(0, 20), slice(17, 37), slice(4, 5), slice(2, 36), slice(0, 37)]
    for row, span in enumerate(spans):
        mask[row, span] = True
    mask[3, 9:12] = False
    return randn(6, 37, 8).masked_fill(~mask[..., None], torch.nan).requires_grad_(), mask, spans


@every_variant
@pytest.mark.parametrize("length", [1, 2, 31, 33, 67])
def test_forward_equals_the_realized_matrix(variant, length):
    mixer, x = build(variant), randn(2, length, 8, requires_grad=True)
    realization = mixer.realize(x)
    mixed = {}
    for name, (op, values) in realization.branches.items():
        assert op.dense().shape == (2, values.shape[1], length, length)
        mixed[name] = op.dense() @ values
    assert_near_with_grads(mixer(x), realization.readout(mixed), [x, *mixer.parameters()])


@every_variant
def test_realize_takes_a_mask_and_gives_any_block(variant):
    mixer, (x, mask, _) = build(variant), padded_batch()
    realization = mixer.realize(x, mask=mask)
    mixed = {name: op.dense() @ values for name, (op, values) in realization.branches.items()}
    assert_near_with_grads(mixer(x, mask=mask), realization.readout(mixed), [x, *mixer.parameters()])
    for op, _ in realization.branches.values():
        whole = op.dense()
        assert not whole.permute(0, 2, 1, 3)[~mask].any()
        for rows, columns in [(slice(11, None), slice(11)), (slice(11), slice(11, None)), (slice(3, 25), slice(7, 9))]:
            torch.testing.assert_close(op.block(rows, columns), whole[..., rows, columns], rtol=1e-9, atol=1e-12)


@every_variant
def test_a_padded_sample_equals_the_sample_alone(variant):
    mixer, (x, mask, spans) = build(variant), padded_batch()
    y = mixer(x, mask=mask)
    for row, span in enumerate(spans):
        own_mask = mask[row : row + 1, span]
        alone = mixer(x[row : row + 1, span], mask=None if own_mask.all() else own_mask)
        assert_near(y[row, span], alone[0])
    assert not y[~mask].any()
    y.square().sum().backward()
    assert all(tensor.grad.isfinite().all() for tensor in (x, *mixer.parameters()))
    assert not x.grad[~mask].any()


@every_variant
def test_a_batch_that_is_all_padding_harms_nothing(variant):
    mixer, x = build(variant), torch.full((2, 5, 8), torch.nan, dtype=torch.float64, requires_grad=True)
    y = mixer(x, mask=torch.zeros(2, 5, dtype=torch.bool))
    y.sum().backward()
    assert all(tensor.eq(0).all() for tensor in (y, x.grad, *(p.grad for p in mixer.parameters())))


@every_variant
def test_the_future_reaches_the_past_only_when_not_causal(variant):
    mixer, x = build(variant), randn(1, 40, 8)
    changed = torch.where(torch.ones(40, 40).triu().bool()[1:, :, None], randn(39, 40, 8), x)  # a row per cut
    before = torch.ones(40, 40).tril(-1)[1:, :, None]
    leak = ((mixer(changed) - mixer(x)) * before).abs().max() / mixer(x).abs().max()
    assert leak < 1e-12 if mixer.causal or variant.startswith("identity") else leak > 1e-4


@every_variant
def test_samples_do_not_meet(variant):
    mixer, x = build(variant), randn(3, 35, 8)
    changed = x.clone()
    changed[1] = 100 * randn(35, 8)
    assert_near(mixer(changed)[::2], mixer(x)[::2])


@every_variant
def test_earlier_calls_change_nothing(variant):
    mixer, x = build(variant), randn(2, 19, 8, requires_grad=True)
    fresh = copy.deepcopy(mixer)
    with torch.inference_mode():
        mixer(randn(1, 19, 8))
        mixer(randn(1, 50, 8))
        copy.deepcopy(mixer).float()(torch.randn(1, 19, 8))
    assert_near_with_grads(mixer(x), fresh(x), [x], tolerance=1e-14)
    torch.testing.assert_close(mixer.state_dict(), fresh.state_dict(), rtol=0, atol=0)


@every_variant
def test_any_layout(variant):
    mixer = build(variant)
    for x in (randn(8, 13, 2).permute(2, 1, 0), randn(2, 26, 16)[:, ::2, ::2], randn(1, 13, 8).expand(2, -1, -1)):
        assert_near(mixer(x), mixer(x.contiguous()))


@every_variant
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_with_a_large_mean(variant, dtype, autocast):
    exact = build(variant, dim=16, seq_len=75).to(dtype).double()
    x = (randn(2, 75, 16) + 4).to(dtype)
    low = copy.deepcopy(exact).to(torch.float32 if autocast else dtype)
    with torch.autocast("cpu", dtype, enabled=autocast):
        y = low((x.float() if autocast else x).requires_grad_())
    assert autocast or y.dtype == dtype
    assert_near(y, exact(x.double()), 1e-2 if dtype == torch.float16 else 6e-2)
    y.float().mean().backward()
    assert all(parameter.grad.isfinite().all() for parameter in low.parameters())


@every_variant
def test_no_tensor_is_made_on_another_device(variant):
    mixer, x = build(variant).to("meta"), torch.empty(2, 40, 8, dtype=torch.float64, device="meta")
    mixer(x.requires_grad_()).sum().backward()
    assert x.grad.is_meta
    assert all(op.dense().is_meta for op, _ in mixer.realize(x).branches.values())


@pytest.mark.parametrize("name", zoo.list_mixers())
def test_an_odd_width_works_or_the_constraint_is_named(name):
    if hasattr(zoo.create_mixer(name, dim=8), "heads"):
        with pytest.raises(ValueError, match=r"heads \(4\) must divide (dim \(7|expand × dim \(14)"):
            zoo.create_mixer(name, dim=7)
    else:
        assert zoo.create_mixer(name, dim=7)(torch.randn(2, 5, 7)).std() > 0


@pytest.mark.parametrize("name", zoo.list_mixers())
def test_nothing_is_cut_off_beyond_seq_len(name):
    slow_window = {"filter_decay": (0, 0.01)} if name in ("orchid", "causal_orchid", "hyena", "m2") else {}
    x = randn(1, 90, 8, requires_grad=True)
    zoo.create_mixer(name, dim=8, seq_len=4, **slow_window).double()(x)[0, -1].sum().backward()
    assert (x.grad[0, 0].norm() > (0 if name == "gated_deltanet" else 1e-9)) == (name != "identity")


@pytest.mark.parametrize("variant", [variant for variant in VARIANTS if not variant.startswith("identity")])
def test_one_state_dict_gives_one_result_on_every_backend(variant):
    (name, options), mixer, (x, mask, _) = VARIANTS[variant], build(variant), padded_batch()
    for backend in ["torch", "reference"] + ["torch-fftconv"] * (name != "orchid"):
        other = zoo.create_mixer(name, dim=8, seq_len=16, backend=backend, **options).double()
        other.load_state_dict(mixer.state_dict())
        assert_near_with_grads(other(x, mask), mixer(x, mask), list(other.parameters()), list(mixer.parameters()))


@every_variant
def test_a_padded_batch_needs_no_host_sync(variant):
    mixer, (x, mask, _) = build(variant), padded_batch()
    with Watch() as watch:
        mixer(x, mask).sum().backward()
    assert watch.names
    assert watch.syncs == []


@pytest.mark.parametrize("name", SIX)
def test_forward_follows_a_subclasses_realize(name):
    class Doubled(type(build(name))):
        def realize(self, x, mask=None, **options):
            own = super().realize(x, mask, **options)
            return ess.Realization(own.branches, lambda mixed: 2 * own.readout(mixed))

    mixer, doubled, (x, mask, _) = build(name), Doubled(8, 16).double(), padded_batch()
    doubled.load_state_dict(mixer.state_dict())
    assert_near(doubled(x, mask), 2 * mixer(x, mask))


@pytest.mark.parametrize("name", ["gla", "gated_deltanet", "mamba2", "mamba3", "mamba", "orchid", "hyena", "attention"])
def test_one_compiled_graph_serves_all_lengths(name):
    torch.compiler.reset()
    graphs, mixer = [], zoo.create_mixer(name, dim=8, seq_len=16)
    compiled = torch.compile(mixer, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(1) or graph)
    for length in (45, 5, 32, 64, 131):
        x = torch.randn(2, length, 8, requires_grad=True)
        assert_near_with_grads(compiled(x), mixer(x), [x], tolerance=1e-4)
    assert len(graphs) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", [*SIX, *BASELINES, "mamba3", "liquid_s4"])
def test_compile_with_a_changing_length(name):
    torch.compiler.reset()
    mixer = zoo.create_mixer(name, dim=8, seq_len=16)
    compiled = torch.compile(mixer, fullgraph=True, dynamic=True, backend="inductor" if name in SIX else "aot_eager")
    for length in (12, 45, 71):
        x = torch.randn(2, length, 8, requires_grad=True)
        assert_near_with_grads(compiled(x), mixer(x), [x, *mixer.parameters()], tolerance=1e-3)


@pytest.mark.parametrize("name", SIX)
def test_second_derivatives_are_those_of_the_reference(name):
    mixer, x = zoo.create_mixer(name, dim=8, seq_len=16).double(), randn(2, 9, 8, requires_grad=True)
    reference = zoo.create_mixer(name, dim=8, seq_len=16, backend="reference").double()
    reference.load_state_dict(mixer.state_dict())

    def penalty_gradient(layer):
        (dx,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), x)[0]

    expected = penalty_gradient(reference)
    assert_near(penalty_gradient(mixer), expected, 1e-8)


@pytest.mark.parametrize("name", SIX)
def test_forward_follows_a_subclasss_own_featurizer(name):
    parent = type(zoo.create_mixer(name, dim=8))

    class Doubled(parent):
        def _featurize(self, x, *others):
            return super()._featurize(2 * x, *others)

    mixer, x = Doubled(8, 16).double(), randn(2, 9, 8)
    plain = parent(8, 16).double()
    plain.load_state_dict(mixer.state_dict())
    assert_near(mixer(x), plain(2 * x))


def test_a_compiled_padded_orchid_needs_no_graph_for_each_long_length():
    torch.compiler.reset()
    graphs, mixer = [], zoo.create_mixer("orchid", dim=4, seq_len=16)
    compiled = torch.compile(mixer, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(1) or graph)
    for length in (800, 811, 1100):
        x, mask = torch.randn(2, length, 4), torch.arange(length) < torch.tensor([[length], [300]])
        assert_near(compiled(x, mask), mixer(x, mask), 1e-4)
    assert len(graphs) == 1


@pytest.mark.parametrize("name", SIX)
def test_a_traced_backward_pass_gives_the_eager_gradients(name):
    torch.compiler.reset()
    mixer, x = zoo.create_mixer(name, dim=16, seq_len=64), torch.randn(2, 40, 16, requires_grad=True)
    assert_near_with_grads(torch.compile(mixer, backend="aot_eager")(x), mixer(x), [x], tolerance=1e-4)
