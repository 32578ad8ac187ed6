import pytest
import torch
import torch.nn.functional as F

import zoo
from tests.helpers import assert_near, randn, tone
from zoo.models.encoders import PatchEncoder, TextEncoder, WaveEncoder
from zoo.models.mlp import MLP


def test_a_block_is_norm_mixer_norm_mlp():
    block, x = zoo.Block(zoo.create_mixer("hyena", dim=8)).double(), randn(2, 9, 8)
    middle = x + block.mixer(F.layer_norm(x, [8]))
    assert_near(block(x), middle + block.mlp.down(F.gelu(block.mlp.up(F.layer_norm(middle, [8])))))


@pytest.mark.parametrize("kind", ["dense", "gated", "block_diagonal", "gated_block_diagonal"])
def test_only_block_diagonal_mlps_keep_their_blocks_apart(kind):
    jacobian = torch.autograd.functional.jacobian(MLP(8, kind, 2.0, 4).double(), randn(8))
    expected = torch.block_diag(*torch.ones(4, 2, 2)) if "block" in kind else torch.ones(8, 8)
    assert torch.equal(jacobian != 0, expected.bool())


def test_a_gated_mlp_multiplies_its_halves():
    mlp, x = MLP(8, "gated", 2.0, 4).double(), randn(3, 8)
    gate, value = mlp.up(x).chunk(2, -1)
    assert_near(mlp(x), mlp.down(F.gelu(gate) * value))


def test_a_hybrid_repeats_its_list():
    backbone = zoo.Backbone(["gla", {"name": "attention", "window": 3}], dim=8, depth=3, causal=False)
    assert [type(block.mixer).__name__ for block in backbone.blocks] == ["GLA", "Attention", "GLA"]
    assert backbone.blocks[1].mixer.window == 3
    assert not any(block.mixer.causal for block in backbone.blocks)
    with pytest.raises(ValueError, match="depth of at least 2"):
        zoo.Backbone(["gla", "mamba"], depth=1)


def test_padding_passes_through_a_backbone_without_a_trace():
    backbone = zoo.Backbone(["orchid", "mamba", "attention"], dim=8, mlp="gated").double()
    x, mask = randn(1, 12, 8), torch.arange(12)[None] >= 5
    y = backbone(x.masked_fill(~mask[..., None], torch.nan), mask=mask)
    assert_near(y[:, 5:], backbone(x[:, 5:]))
    y.square().sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in backbone.parameters())


@pytest.mark.parametrize("option", ["dropout", "drop_path"])
def test_dropping_acts_only_in_training(option):
    block, x = zoo.Block(zoo.create_mixer("identity", dim=8), **{option: 0.5}), torch.randn(16, 4, 8)
    assert not torch.equal(block(x), block(x))
    assert_near(block.eval()(x), block(x), 1e-7)


@pytest.mark.parametrize(("stride", "tokens"), [(1, 16_000), (3, 5333), (160, 100), (16_000, 1)])
def test_waves_give_a_token_per_stride_at_any_loudness(stride, tokens):
    encoder, waves = WaveEncoder(8, stride, 16_000), torch.tensor(tone(440))[None]
    assert encoder(waves).shape == (1, tokens, 8)
    assert_near(encoder((waves * 2**14).round().short()), encoder(waves), 1e-2)
    assert encoder(torch.zeros(1, 16_000)).isfinite().all()


def test_images_may_be_bytes_or_floats():
    encoder, images = PatchEncoder(8, 32, 4), torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8)
    assert_near(encoder(images / 255), encoder(images), 1e-6)


@pytest.mark.parametrize("patch", [2, 4, 8])
def test_a_stem_gives_each_patch_a_token_that_sees_only_its_surroundings(patch):
    encoder, images = PatchEncoder(16, 32, patch, stem=True), torch.rand(1, 3, 32, 32)
    changed, side = images.clone(), 32 // patch
    changed[..., 0, -1] += 9  # the top right pixel
    moved = (encoder(images) != encoder(changed)).any(2).view(side, side)
    assert moved[0, -1]
    assert not moved[3:].any()
    assert not moved[:, :-3].any()


def test_a_stem_tells_pitches_apart_within_one_token_at_stride_1():
    encoder = WaveEncoder(32, 1, 16_000, stem=True)
    encoder.proj = torch.nn.Linear(32, 32, bias=False)
    torch.nn.init.eye_(encoder.proj.weight)
    low, high = encoder(torch.tensor([tone(440).tolist(), tone(3000).tolist()]))  # (16,000, bands)
    assert len(low) == 16_000
    assert (low[100:-100].argmax(1) < 8).all()
    assert (high[100:-100].argmax(1) > 18).all()


def test_ngrams_reach_back_by_their_size_and_tokens_are_hidden_only_in_training():
    encoder, tokens = TextEncoder(4, 256, (3,), 0.5), torch.randint(256, (1, 400))
    hidden = (encoder(tokens)[0] == encoder.tokens.weight[256]).all(1)
    assert 150 < hidden.sum() < 250
    torch.nn.init.normal_(encoder.eval().hashed.weight)
    changed = tokens.index_add(1, torch.tensor([5]), torch.ones(1, 1, dtype=torch.int64))
    assert (encoder(tokens) != encoder(changed))[0].any(1).nonzero()[:, 0].tolist() == [5, 6, 7]
