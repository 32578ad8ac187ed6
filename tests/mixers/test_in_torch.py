"""What users do with any torch layer."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import prune
from torch.utils.flop_counter import FlopCounterMode

import zoo
from tests.helpers import SIX, VARIANTS, assert_near, assert_near_with_grads, build, randn
from zoo.mixers import Orchid2d
from zoo.models.encoders import PatchEncoder, TextEncoder, WaveEncoder

MIXING = [name for name in zoo.list_mixers() if name not in ("identity", "la", "wla")]
WINDOW = "attention-window=5-short_conv=3"
every_mixer = pytest.mark.parametrize("name", [*MIXING, WINDOW])


@every_mixer
def test_an_integer_mask_is_a_bool_one(name):
    block, x, mask = zoo.Block(build(name)).double(), randn(2, 20, 8), torch.arange(20) < torch.tensor([[20], [7]])
    for layer in (block, block.mixer):
        assert_near(layer(x, mask=mask.long()), layer(x, mask=mask), 1e-15)


@pytest.mark.parametrize("variant", VARIANTS)
def test_packed_sequences_equal_each_alone(variant):
    mixer, x, rows = build(variant), randn(2, 30, 8, requires_grad=True), [[1, 19, 3, 4, 3], [30]]
    seq_idx = torch.stack([torch.arange(len(row)).repeat_interleave(torch.tensor(row)) for row in rows])
    alone = [torch.cat([mixer(part) for part in x[n, None].split(row, 1)], 1) for n, row in enumerate(rows)]
    assert_near_with_grads(mixer(x, seq_idx=seq_idx), torch.cat(alone), [x, *mixer.parameters()])


def test_a_backbone_packs_with_padding_and_with_a_users_mixer():
    class Mean(zoo.Mixer):
        def forward(self, x, mask=None):
            real = torch.ones_like(x) if mask is None else mask[..., None].expand_as(x)
            return ((x * real).sum(1, keepdim=True) / real.sum(1, keepdim=True)).expand_as(x)

    model, x = zoo.Backbone(["orchid", "gla"], dim=8).double(), randn(1, 12, 8)
    model.blocks.append(zoo.Block(Mean(8)).double())
    y = model(x, torch.arange(12)[None] < 10, seq_idx=(torch.arange(12)[None] >= 4).int())
    assert_near(y[:, :10], torch.cat([model(x[:, :4]), model(x[:, 4:10])], dim=1))
    assert not y[:, 10:].any()
    with pytest.raises(ValueError, match="seq_idx must be an integer tensor of shape"):
        model(x, seq_idx=torch.zeros(12, dtype=torch.int64))


BUILDERS = {name: lambda name=name: zoo.Backbone(name, dim=64, mlp="block_diagonal") for name in zoo.list_mixers()} | {
    "orchid2d": lambda: Orchid2d(64),
    "text": lambda: TextEncoder(64, 9, (3,), 0),
    "patches": lambda: PatchEncoder(64, 32, 4),
    "waves": lambda: WaveEncoder(64, 160, 16_000),
}


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.parametrize("order", [list, lambda modules: reversed(list(modules))], ids=["parents", "children"])
def test_a_reset_after_the_meta_device_gives_the_constructors_distributions(name, order):
    with torch.device("meta"):
        model = BUILDERS[name]()
    for tensor in model.to_empty(device="cpu").state_dict().values():
        tensor.fill_(torch.nan)
    for module in order(model.modules()):
        getattr(module, "reset_parameters", lambda: None)()
    for key, expected in BUILDERS[name]().state_dict().items():
        got = model.state_dict()[key]
        assert got.isfinite().all(), key
        if got.numel() >= 64:
            assert abs(got.mean() - expected.mean()) <= 0.8 * expected.std() + 1e-6, key
            assert float(got.std()) == pytest.approx(float(expected.std()), rel=0.5, abs=1e-6), key


@every_mixer
def test_forward_mode_and_second_derivatives(name):
    mixer, (x, direction) = build(name), randn(2, 2, 20, 8)
    mask = torch.arange(20) < torch.tensor([[20], [18]])

    def gradient(x):
        x = x if x.requires_grad else x.requires_grad_()
        return torch.autograd.grad(mixer(x, mask).square().sum(), x, create_graph=True)[0]

    def slope(function):
        return (function(x + 1e-6 * direction) - function(x - 1e-6 * direction)) / 2e-6

    assert_near(torch.func.jvp(mixer, (x,), (direction,))[1], slope(mixer), 1e-6)
    with torch.no_grad(), forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(mixer(forward_ad.make_dual(x, direction))).tangent
    assert_near(tangent, slope(mixer), 1e-6)
    leaf = x.clone().requires_grad_()
    assert_near(torch.autograd.grad(gradient(leaf), leaf, direction)[0], slope(gradient), 1e-6)


@pytest.mark.parametrize("name", ["hyena", "gla"])
def test_forward_mode_derivatives_under_compile(name):
    torch.compiler.reset()
    mixer, (x, direction) = build(name), randn(2, 2, 3, 8)

    def tangent(x):
        return torch.func.jvp(mixer, (x,), (direction,))[1]

    assert_near(torch.compile(tangent, backend="eager")(x), tangent(x))


@every_mixer
def test_per_sample_gradients(name):
    mixer, x, mask = build(name), randn(3, 20, 8), torch.arange(20) < torch.tensor([[20], [18], [3]])
    weights = dict(mixer.named_parameters())

    def loss(weights, row, own):
        return torch.func.functional_call(mixer, weights, (row[None], own[None])).square().sum()

    got = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(weights, x, mask)
    expected = torch.autograd.grad(loss(weights, x[1], mask[1]), list(weights.values()))
    assert_near(torch.cat([g[1].flatten() for g in got.values()]), torch.cat([g.flatten() for g in expected]))


@every_mixer
def test_lora_reaches_every_linear_layer(name):
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(build(name), LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
    y = model(x := randn(2, 20, 8))
    y.square().sum().backward()
    assert all(weight.grad.any() for key, weight in model.named_parameters() if "lora_B" in key)
    assert_near(model.merge_and_unload()(x), y)


@every_mixer
def test_pruned_weights_stay_zero_in_training(name):
    mixer, x = build(name), randn(2, 20, 8)
    layers = [layer for layer in mixer.modules() if isinstance(layer, nn.Linear | nn.Conv1d)]
    for layer in layers:
        prune.l1_unstructured(layer, "weight", 0.3)
    optimizer = torch.optim.Adam(mixer.parameters(), 0.01)
    for _ in range(2):
        mixer(x).square().mean().backward()
        optimizer.step()
    y = mixer(x)
    for layer in layers:
        assert (prune.remove(layer, "weight").weight == 0).double().mean() > 0.25
    assert_near(mixer(x), y)


@every_mixer
def test_dynamic_quantisation(name):
    mixer, x = build(name, dim=32).float(), torch.randn(2, 20, 32)
    with warnings.catch_warnings(action="ignore"):
        quantised = torch.ao.quantization.quantize_dynamic(mixer, {nn.Linear})
    assert not isinstance(quantised.out_proj, nn.Linear)
    assert_near(quantised(x), mixer(x), 0.15)


@every_mixer
def test_one_export_serves_other_lengths(name):
    mixer, lengths = build(name).float(), (35, 50, 63) if name == "causal_orchid" else (3, 50, 200)
    free = {1: torch.export.Dim.DYNAMIC}
    inputs = (torch.randn(2, 40, 8), torch.ones(2, 40, dtype=torch.bool))
    exported = torch.export.export(mixer, inputs, dynamic_shapes=(free, free)).module()
    for length in lengths:
        x, mask = torch.randn(2, length, 8), torch.arange(length) < torch.tensor([[length], [length - 1]])
        assert_near(exported(x, mask), mixer(x, mask), 1e-4)


@pytest.mark.slow
def test_onnx():
    mixers = [*SIX, {"name": "causal_orchid", "min_prefix": 4}]
    model = zoo.Backbone(mixers, dim=8, seq_len=6, mlp="none").eval()
    x, mask = torch.randn(2, 6, 8), torch.arange(6) < torch.tensor([[6], [4]])
    program = torch.onnx.export(model, (torch.zeros_like(x), torch.ones_like(mask)), dynamo=True, verbose=False)
    assert_near(program(x, mask)[0], model(x, mask), 1e-4)


def test_the_flops_of_mambas_scan_are_counted():
    mixer, x = zoo.create_mixer("mamba", dim=8, state_size=4), torch.randn(3, 10, 8)
    with FlopCounterMode(display=False) as counter:
        mixer(x)
    counts = {name: sum(ops.values()) for name, ops in counter.get_flop_counts().items()}
    in_submodules = sum(count for name, count in counts.items() if name.startswith("Mamba."))
    assert counts["Mamba"] - in_submodules == 2 * (2 * 3 * 10 * 16 * 4)  # a write and a read of the state


@pytest.mark.parametrize("name", ["m2", "s4d", "liquid_s4", "ckconv"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_frequencies_survive_a_cast_to_half_precision(name, dtype):
    mixer, x = zoo.create_mixer(name, dim=64, seq_len=256), torch.randn(2, 256, 64)
    low = nn.Sequential(copy.deepcopy(mixer)).to(dtype)
    assert low[0].out_proj.weight.dtype == dtype
    assert_near(low(x.to(dtype)), mixer(x), 0.02)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("scale", [1, 5, 30])
def test_performer_follows_its_formula_on_large_inputs(causal, scale):
    mixer, x = zoo.create_mixer("performer", dim=64, heads=1, causal=causal), scale * torch.randn(2, 50, 64)
    q, k, v = mixer.in_proj(x).double().chunk(3, -1)
    q, k = (z / 64**0.25 @ mixer.directions.double().T - z.square().sum(-1, keepdim=True) / 16 for z in (q, k))
    scores = (q[:, :, None] + k[:, None]).logsumexp(-1)
    if causal:
        scores = scores.masked_fill(torch.ones(50, 50).triu(1).bool(), -torch.inf)
    assert_near(mixer(x), mixer.out_proj((scores.softmax(-1) @ v).float()), 1e-3)


def _sharded_step(rank, folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(0)
    model, (x, target) = zoo.Backbone(zoo.list_mixers(), dim=8, seq_len=16).double(), randn(2, 4, 20, 8)
    whole, mesh = copy.deepcopy(model), init_device_mesh("cpu", (2,))
    for module in [*model.blocks, model]:
        fully_shard(module, mesh=mesh)
    (whole(x) - target).square().mean().backward()
    (model(x[rank::2]) - target[rank::2]).square().mean().backward()
    sharded = torch.cat([weight.grad.full_tensor().flatten() for weight in model.parameters()])
    torch.save((sharded, torch.cat([weight.grad.flatten() for weight in whole.parameters()])), f"{folder}/{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.slow
def test_fsdp_on_two_processes_gives_the_gradients_of_one(tmp_path):
    torch.multiprocessing.spawn(_sharded_step, (tmp_path,), nprocs=2)
    for rank in range(2):
        assert_near(*torch.load(tmp_path / f"{rank}.pt"))
