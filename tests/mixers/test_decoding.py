import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import zoo
from tests.helpers import VARIANTS, assert_near, assert_near_with_grads, build, randn
from zoo.mixers import GLA
from zoo.runs.sizes import state_bytes

CAUSAL = [variant for variant in VARIANTS if build(variant).causal]


def decode(model, x, sizes):
    state, outputs = None, []
    for chunk in x.split(sizes, dim=1):
        y, state = model.step(chunk, state)
        outputs.append(y)
    return torch.cat(outputs, dim=1), state


def numbers(state):
    return [leaf for leaf in tree_leaves(state) if isinstance(leaf, torch.Tensor)]


@pytest.mark.parametrize("variant", CAUSAL)
@pytest.mark.parametrize("sizes", [[1] * 7 + [2, 33, 1, 3], [5, 300, 1, 40]], ids=["short", "far past seq_len"])
def test_chunks_equal_the_whole(variant, sizes):
    mixer, x = build(variant), randn(2, sum(sizes), 8, requires_grad=True)
    assert_near_with_grads(decode(mixer, x, sizes)[0], mixer(x), [x, *mixer.parameters()])


@settings(max_examples=15)
@given(st.lists(st.integers(1, 12), min_size=1, max_size=5))
def test_any_split_through_a_backbone_of_every_causal_mixer(sizes):
    specs = [{"name": name, "causal": True} for name in zoo.list_mixers() if name != "orchid"]
    model, x = zoo.Backbone(specs, dim=8, seq_len=4).double(), randn(1, sum(sizes), 8)
    with torch.no_grad():
        assert_near(decode(model, x, sizes)[0], model(x))


@pytest.mark.parametrize("variant", CAUSAL)
def test_a_state_is_never_changed_and_shares_nothing_with_the_input(variant):
    mixer, (first, second) = build(variant).requires_grad_(False), randn(2, 2, 6, 8)
    state = mixer.step(first)[1]
    before = copy.deepcopy(state)
    first.zero_()
    assert_near(mixer.step(second, state)[0], mixer.step(second, state)[0], 1e-15)
    assert all(map(torch.equal, numbers(state), numbers(before)))


@pytest.mark.parametrize("variant", [v for v in CAUSAL if hasattr(build(v), "state_size") or "window" in v])
def test_the_state_of_a_recurrence_or_a_window_does_not_grow(variant):
    sizes = [sum(map(torch.numel, numbers(decode(build(variant), randn(1, n, 8), 10)[1]))) for n in (10, 50)]
    assert sizes[0] == sizes[1] > 0


@pytest.mark.parametrize("variant", CAUSAL)
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision(variant, autocast):
    exact, x = build(variant).bfloat16().double(), randn(2, 21, 8).bfloat16()
    low = copy.deepcopy(exact).to(torch.float32 if autocast else torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        y = decode(low, x.float() if autocast else x, [9, 1, 1, 10])[0]
    assert_near(y, exact(x.double()), 6e-2)


@pytest.mark.parametrize("variant", CAUSAL)
def test_no_tensor_is_made_on_another_device(variant):
    y, state = decode(build(variant).to("meta"), randn(2, 9, 8, device="meta"), [4, 1, 4])
    assert all(tensor.is_meta for tensor in (y, *numbers(state)))


class Doubled(GLA):
    def forward(self, x, mask):
        return 2 * super().forward(x, mask) + x


def test_a_subclass_is_decoded_by_its_own_forward():
    block, x = zoo.Block(Doubled(8)).double(), randn(2, 9, 8)
    assert_near(decode(block, x, [4, 1, 4])[0], block(x))


def test_a_state_goes_on_in_a_copy_of_its_mixer_and_in_no_other():
    names = [*zoo.list_mixers(), "attention-window=5-short_conv=3", "hyena-order=3"]
    mixers = [build(name if name != "m2" else "m2-causal=True") for name in names if name != "orchid"]
    x = randn(2, 6, 8)
    for maker in [*mixers, Doubled(8).double()]:
        state = maker.step(x[:, :4])[1]
        assert_near(copy.deepcopy(maker).step(x[:, 4:], state)[0], maker(x, None)[:, 4:])
        for other in mixers:
            if other is not maker:
                with pytest.raises(ValueError, match=f"from {type(maker).__name__}.*, and {type(other).__name__}"):
                    other.step(x[:, 4:], state)


@pytest.mark.parametrize("variant", CAUSAL)
def test_padded_chunks_equal_the_padded_whole(variant):
    mask = torch.arange(40) >= torch.tensor([[0], [5], [13], [0]])
    mask[3, 14:17] = False
    mixer, x = build(variant), randn(4, 40, 8).masked_fill(~mask[..., None], torch.nan).requires_grad_()
    state, outputs, sizes = None, [], [9, 1, 8, 1, 20, 1]
    for chunk, own in zip(x.split(sizes, 1), mask.split(sizes, 1), strict=True):
        y, state = mixer.step(chunk, state, mask=None if own.all() else own.long())
        outputs.append(y)
    assert_near_with_grads(torch.cat(outputs, 1), mixer(x, mask), [x, *mixer.parameters()])


def test_a_state_is_reordered_and_detached():
    specs = [{"name": name, "causal": True} for name in zoo.list_mixers() if name != "orchid"]
    model, x, order = (
        zoo.Backbone(specs, dim=8).double(),
        randn(3, 20, 8, requires_grad=True),
        torch.tensor([2, 0, 2, 1]),
    )
    mask = torch.ones(3, 20, dtype=torch.bool)
    mask[2, :4] = False
    model.blocks.append(zoo.Block(Doubled(8)).double())
    state = model.step(x[:, 3:18], model.step(x[:, :3], mask=mask[:, :3])[1], mask[:, 3:18])[1]
    y = model.step(x[order, 18:], state.reorder(order).detach())[0]
    assert_near(y, model(x, mask)[order, 18:])
    assert torch.autograd.grad(y[..., 0].sum(), x)[0].abs().sum((0, 2)).nonzero().flatten().tolist() == [18, 19]
    own = model.blocks[0].mixer.step(x)[1].reorder(order).detach()
    assert {(len(tensor), tensor.requires_grad) for tensor in numbers(own)} == {(4, False)}


@pytest.mark.parametrize("variant", CAUSAL)
@torch.no_grad()
def test_tokens_after_a_padded_prompt_cross_blocks_and_the_end_of_the_filters(variant, monkeypatch):
    monkeypatch.setattr("zoo.mixers.decoding.state.MIN_SPARE_LAGS", 140)
    monkeypatch.setattr("zoo.mixers.decoding.history.MIN_ROOM", 5)
    mixer, x, mask = build(variant), randn(3, 190, 8), torch.arange(190) >= torch.tensor([[0], [4], [11]])
    state, outputs, sizes = None, [], [9, *[1] * 100, 5, *[1] * 76]
    for chunk, own in zip(x.split(sizes, 1), mask.split(sizes, 1), strict=True):
        y, state = mixer.step(chunk, state, own)
        outputs.append(y)
    assert_near(torch.cat(outputs, 1), mixer(x, mask))


@pytest.mark.parametrize("variant", CAUSAL)
@torch.no_grad()
def test_branches_from_an_old_state_do_not_disturb_each_other(variant):
    mixer, prompt, endings, order = build(variant), randn(2, 30, 8), randn(2, 3, 40, 8), torch.tensor([1, 1, 0])
    states, outputs = [decode(mixer, prompt, [20, *[1] * 10])[1].reorder(order)], [[], []]
    states = [mixer.step(prompt[order, :1], states[0])[1]] * 2
    for position in range(40):
        for branch, ending in enumerate(endings):
            y, states[branch] = mixer.step(ending[:, position, None], states[branch])
            outputs[branch].append(y)
    for ending, own in zip(endings, outputs, strict=True):
        assert_near(torch.cat(own, 1), mixer(torch.cat([prompt[order], prompt[order, :1], ending], 1))[:, -40:])


@pytest.mark.parametrize("name", ["hyena", "ckconv", "causal_orchid"])
def test_filters_follow_their_weights_in_the_middle_of_a_sequence(name):
    mixer, x = build(name), randn(2, 25, 8)
    weights = [weight for key, weight in mixer.named_parameters() if key.endswith(("skip", "out.weight"))]
    with torch.no_grad():
        state = decode(mixer, x[:, :24], [20, 1, 1, 1, 1])[1]
        for weight in weights:
            weight.mul_(2)
        assert_near(mixer.step(x[:, 24:], state)[0], mixer(x)[:, 24:])
    for _ in range(2):  # as in truncated backpropagation through time
        y = mixer.step(x[:, 24:], state)[0]
        assert_near_with_grads(y, mixer(x)[:, 24:], weights)
        state = decode(mixer, x[:, :24], [23, 1])[1].detach()


@pytest.mark.parametrize("variant", CAUSAL)
@torch.no_grad()
def test_each_module_is_called_on_each_position_once(variant):
    block, seen = zoo.Block(build(variant)).double(), {}
    for name, module in block.named_modules():
        if isinstance(module, torch.nn.Linear | zoo.Mixer | zoo.Block):
            module.register_forward_hook(lambda _, inputs, y, name=name: seen.setdefault(name, []).append(y.shape[:-1]))
    decode(block, randn(1, 12, 8), [9, 1, 1, 1])
    of_filters = {name for name in seen if ".past." in name}
    assert {"", "mixer"} < set(seen)
    assert all(seen[name] == [(1, 9), (1, 1), (1, 1), (1, 1)] for name in seen.keys() - of_filters)
    assert "orchid" in variant or all(len(seen[name]) == 1 for name in of_filters)


@pytest.mark.slow
@pytest.mark.parametrize(
    "names",
    [*([name] for name in zoo.list_mixers() if name != "orchid"), ["hyena", "mamba", "attention"]],
    ids="+".join,
)
@torch.no_grad()
def test_ten_thousand_tokens_in_float32_after_the_weights_have_changed(names):
    model, x = zoo.Backbone(names, dim=16, depth=len(names), causal=True, mlp="none"), torch.randn(1, 10_000, 16)
    model = model if len(names) > 1 else model.blocks[0].mixer
    decode(model, x[:, :5], 1)
    for weight in model.parameters():
        weight.data.mul_(1.1)
    assert_near(decode(model, x, 1)[0], model(x), 1e-5)


@pytest.mark.parametrize("name", ["hyena", "mamba", "s4d", "causal_orchid"])
@pytest.mark.parametrize("change", ["a fused optimizer", "assigning"])
def test_a_state_notices_other_ways_to_change_weights(name, change):
    mixer, x = build(name), randn(2, 23, 8)
    with torch.no_grad():
        state = decode(mixer, x[:, :22], [20, 1, 1])[1]
        before = mixer.step(x[:, 22:], state)[0]
    if change == "assigning":
        mixer.load_state_dict(build(name).state_dict(), assign=True)
    else:
        mixer(x).square().sum().backward()
        torch.optim.AdamW(mixer.parameters(), 0.1, fused=True).step()
    with torch.no_grad():
        y = mixer.step(x[:, 22:], state)[0]
        assert_near(y, mixer.step(x[:, 22:], state.detach())[0])
    assert (y - before).norm() > 0.01 * before.norm()


@pytest.mark.parametrize("variant", CAUSAL)
def test_checkpointed_steps_go_on_from_a_pickled_state_of_inference_mode(variant, monkeypatch):
    monkeypatch.setattr("zoo.mixers.decoding.state.MIN_SPARE_LAGS", 2)
    mixer, x, outputs = build(variant), randn(2, 40, 8, requires_grad=True), []
    with torch.inference_mode():
        state = decode(mixer, x[:, :6], [5, 1])[1]
    assert b"Parameter" not in pickle.dumps(state)
    for chunk in x[:, 6:].split([1, 8, 1, 24], 1):
        y, state = checkpoint(mixer.step, chunk, state, use_reentrant=False)
        outputs.append(y)
    expected = mixer(torch.cat([x[:, :6].detach(), x[:, 6:]], 1))[:, 6:]
    assert_near_with_grads(torch.cat(outputs, 1), expected, [x])


def test_only_a_part_of_causal_orchid_trains():
    mixer, x = build("causal_orchid").float().requires_grad_(False), torch.randn(2, 75, 8)
    weights = list(mixer.conditioning.requires_grad_().parameters())
    assert_near_with_grads(decode(mixer, x, [33, 1, 1, 1, 36, 1, 1, 1])[0], mixer(x), weights, tolerance=1e-3)


@torch.no_grad()
def test_attention_goes_on_without_the_autocast_of_its_prompt():
    mixer, x = build("attention").float(), torch.randn(2, 9, 8)
    with torch.autocast("cpu"):
        state = mixer.step(x[:, :8])[1]
    assert_near(mixer.step(x[:, 8:], state)[0], mixer(x)[:, 8:], 3e-2)


def test_a_block_with_its_own_forward_keeps_its_past():
    class Wrapped(zoo.Block):
        def forward(self, x, mask=None, **ignored):
            return super().forward(x, mask)

    block, x = Wrapped(build("gla")).double(), randn(2, 9, 8)
    assert_near(decode(block, x, [4, 1, 4])[0], block(x))


def test_what_cannot_be_decoded_is_named():
    x, model = torch.randn(2, 3, 8), zoo.Backbone("gla", dim=8)
    with pytest.raises(ValueError, match="this Orchid reads later tokens"):
        zoo.Backbone(["gla", "orchid"], dim=8).step(x)
    with pytest.raises(ValueError, match="this batch of 1"):
        model.step(x[:1], model.step(x)[1])
    with pytest.raises(ValueError, match="this backbone's step"):
        model.step(x, model.blocks[0].step(x)[1])


@pytest.mark.parametrize("options", [{"name": "mamba3"}, {"name": "liquid_s4", "degree": 3}], ids=str)
def test_state_bytes_counts_all_that_a_step_carries(options):
    backbone = zoo.Backbone([options], dim=8, depth=1)
    state = backbone.blocks[0].mixer.step(torch.randn(1, 20, 8))[1]
    assert state_bytes(backbone, 20) == 4 * sum(tensor.numel() for tensor in tree_leaves(state.carried))
