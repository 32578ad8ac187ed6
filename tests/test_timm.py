import pytest
import timm
import torch
from timm.optim import create_optimizer_v2

import zoo.timm  # noqa: F401 (to register the models)
from tests.helpers import SIX, assert_near, assert_near_with_grads

SMALL = {"img_size": 32, "num_classes": 10, "depth": 3, "embed_dim": 16}
every_model = pytest.mark.parametrize("name", [f"zoo_{mixer}_tiny" for mixer in SIX])


def test_timm_lists_them():
    assert timm.list_models("zoo_*") == sorted(f"zoo_{mixer}_tiny" for mixer in SIX)


@every_model
@pytest.mark.parametrize(("options", "side", "patches"), [({}, 224, 196), ({"img_size": 32}, 32, 64)])
def test_the_full_size_at_imagenet_and_cifar_sizes(name, options, side, patches):
    with torch.device("meta"):
        model = timm.create_model(name, **options)
        features = model.forward_features(torch.empty(2, 3, side, side))
    assert (features.shape, model.forward_head(features).shape, len(model.blocks)) == ((2, patches, 192), (2, 1000), 12)
    assert not any(block.mixer.causal for block in model.blocks)


@every_model
def test_the_head_and_the_features(name):
    model, x = timm.create_model(name, in_chans=1, **SMALL).eval(), torch.randn(2, 1, 32, 32)
    pooled = model.forward_head(model.forward_features(x), pre_logits=True)
    assert_near(model(x), model.get_classifier()(pooled), 1e-6)
    last, maps = model.forward_intermediates(x, indices=2, norm=True)
    assert_near(maps[1].flatten(2).mT, last, 1e-6)
    model.reset_classifier(0)
    assert_near(model(x), pooled, 1e-6)
    model.double().reset_classifier(5, "")
    assert model(x.double()).shape == (2, 64, 5)
    extractor = timm.create_model(name, features_only=True, in_chans=1, **SMALL)
    assert [found.shape for found in extractor(x)] == [(2, 16, 8, 8)] * 3


@every_model
def test_checkpointing_keeps_the_gradients_and_saves_memory(name):
    model, x = timm.create_model(name, drop_path_rate=0.3, **SMALL), torch.randn(4, 3, 32, 32)

    def run(enable):
        saved = []
        model.set_grad_checkpointing(enable)
        torch.manual_seed(1)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t.detach(), lambda t: t):
            return model(x), sum(saved)

    (y, less), (expected, more) = run(True), run(False)
    assert_near_with_grads(y, expected, list(model.parameters()), tolerance=1e-4)
    assert less < more / 2


def test_timms_optimizer_leaves_filters_and_positions_without_decay():
    model = timm.create_model("zoo_orchid_tiny", **SMALL)
    for options in ({}, {"layer_decay": 0.8}):
        groups = create_optimizer_v2(model, "adamw", weight_decay=0.1, **options).param_groups
        decays = {id(parameter): group["weight_decay"] for group in groups for parameter in group["params"]}
        mixer = model.blocks[1].mixer
        assert [decays[id(p)] for p in (model.pos_embed, mixer.static.filter.out.weight, mixer.in_proj.weight)] == [
            0,
            0,
            0.1,
        ]


def test_features_of_a_shallow_model_with_oblong_patches_in_another_dtype():
    options = {"img_size": 32, "patch_size": (4, 8), "depth": 2, "embed_dim": 16, "dtype": torch.float64}
    maps = timm.create_model("zoo_gla_tiny", features_only=True, **options)(torch.randn(1, 3, 32, 32).double())
    assert [(one.shape, one.dtype) for one in maps] == [((1, 16, 8, 4), torch.float64)] * 2


def test_other_image_sizes():
    model = timm.create_model("zoo_orchid_tiny", **SMALL, dynamic_img_size=True).eval()
    images = torch.randn(1, 3, 16, 64)  # as many patches as in 32 × 32
    logits, (features,) = model(images), model.forward_intermediates(images, 1, intermediates_only=True)
    assert features.shape == (1, 16, 4, 16)
    square = model.pos_embed
    model.set_input_size((16, 64))
    assert not torch.equal(model.pos_embed, square)
    torch.testing.assert_close(model(images), logits)


@pytest.mark.parametrize("side", [48, 80])
def test_resizing_and_loading_at_another_size_agree(side, tmp_path):
    model, images = timm.create_model("zoo_hyena_tiny", **SMALL, in_chans=1).eval(), torch.randn(1, 1, side, side)
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    source = {"file": str(tmp_path / "weights.pt"), "num_classes": 10, "input_size": (1, 32, 32)}
    options = SMALL | {"img_size": side, "pretrained": True, "pretrained_cfg_overlay": source}
    loaded = timm.create_model("zoo_hyena_tiny", **options, patch_size=4).eval()
    frozen = model.blocks[0].mixer.in_proj.weight.requires_grad_(False)
    model.set_input_size(side)
    assert_near(model(images), loaded(images), 1e-6)
    assert model.blocks[0].mixer.in_proj.weight is frozen
    assert not frozen.requires_grad
    assert all(tensor.is_contiguous() for tensor in model.state_dict().values())
    if hasattr(timm.data, "resolve_input_data_config"):
        assert timm.data.resolve_input_data_config(model)["input_size"] == (1, side, side)
    assert timm.create_model("zoo_hyena_tiny", **options)(images).shape == (1, 10)
