import pytest
import torch
import transformers

import ess
import zoo
from ess.auditing.capture import left_as_found
from ess.auditing.huggingface import capture_layers
from tests.helpers import assert_near
from zoo.mixers import Mamba

SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2}
ATTENTION = SIZES | {"num_attention_heads": 4, "intermediate_size": 16, "initializer_range": 0.5}


def test_grouped_query_attention_gives_its_weights_and_keeps_its_implementation():
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**ATTENTION, num_key_value_heads=2))
    tokens = torch.randint(50, (2, 12))
    report = ess.audit(model, tokens)
    assert model.config._attn_implementation == "sdpa"
    model.set_attn_implementation("eager")
    weights = model.eval()(tokens, output_attentions=True).attentions
    for one, matrix in zip(report.measurements, weights, strict=True):
        assert (one.direction, one.groups, one.width) == ("forward", 4, 4)
        torch.testing.assert_close(one.entropy, ess.entropy_ess(matrix), rtol=1e-4, atol=0)
    assert report.average() > 1.2


def test_an_encoder_is_measured_both_ways_without_its_padding():
    model, tokens = transformers.BertModel(transformers.BertConfig(**ATTENTION)), torch.randint(50, (1, 12))
    padded = ess.audit(model, {"input_ids": tokens, "attention_mask": (torch.arange(12) < 8).long()[None]})
    alone = ess.audit(model, tokens[:, :8])
    assert padded.average(direction="backward") == pytest.approx(alone.average(direction="backward"), rel=1e-4)
    assert alone.average(direction="backward") > 1


def test_a_sliding_window_caps_the_state():
    config = transformers.MistralConfig(**ATTENTION, num_key_value_heads=2, sliding_window=4)
    assert ess.audit(transformers.MistralModel(config), torch.randint(50, (1, 12))).max("tss") == 3


def test_mamba_gives_the_recurrence_of_our_layer_with_its_weights():
    model, tokens = transformers.MambaForCausalLM(transformers.MambaConfig(**SIZES)), torch.randint(50, (2, 12))
    block, ours = model.backbone.layers[0], Mamba(16)
    ours.load_state_dict(block.mixer.state_dict())
    expected = ess.audit(ours, block.norm(model.backbone.embeddings(tokens))).measurements[0]
    first, _ = ess.audit(model, tokens).measurements
    torch.testing.assert_close(first.entropy, expected.entropy, rtol=1e-4, atol=0)
    assert first.average("tss") == 16


def test_weights_past_the_budget_are_refused():
    model = transformers.BertModel(transformers.BertConfig(**ATTENTION))
    with pytest.raises(ValueError, match="fewer or shorter inputs"):
        ess.audit(model, torch.randint(50, (1, 500)), memory=10**6)


def test_a_window_that_the_layers_ignore_cuts_nothing_off():
    model, tokens = transformers.LlamaModel(transformers.LlamaConfig(**ATTENTION)), torch.randint(50, (1, 12))
    expected = ess.audit(model, tokens)
    model.config.sliding_window = 2
    assert str(ess.audit(model, {"input_ids": tokens, "use_cache": False})) == str(expected)


def test_a_hybrids_attention_is_named_by_its_place():
    config = transformers.Lfm2Config(**ATTENTION, num_key_value_heads=2, layer_types=["conv", "full_attention"])
    report = ess.audit(transformers.Lfm2Model(config), torch.randint(50, (1, 12)))
    assert [one.layer for one in report.measurements] == ["layer 1"]
    assert [(one.layer, one.total() > 1) for one in report.jacobians] == [("layer 0", True)]


GROUPED = ATTENTION | {"num_key_value_heads": 2, "pad_token_id": 0}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
DELTA = {"linear_key_head_dim": 4, "linear_value_head_dim": 6, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 6}
MAMBA2 = {"num_heads": 4, "head_dim": 8, "n_groups": 2, "state_size": 3, "chunk_size": 8, "initializer_range": 0.5}
TOKENS = torch.randint(5, 50, (2, 12), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(12) >= torch.tensor([[0], [3]])).long()


def tiny(kind, **options):
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **options))


def merged(y):
    return y.transpose(1, 2).flatten(2)


def by_attention(layer, realization, mixed, seen):
    return layer.o_proj(merged(mixed))


def by_mamba(layer, realization, mixed, seen):
    return layer.out_proj(realization.readout({"main": mixed}))


def by_mamba2(layer, realization, mixed, seen):
    return layer.out_proj(layer.norm(merged(mixed), seen["norm"][1]))


def by_delta_rule(layer, realization, mixed, seen):
    normed = layer.norm(mixed.transpose(1, 2).reshape(seen["norm"][0].shape), seen["norm"][1])
    return layer.out_proj(normed.reshape(2, 12, -1))


@pytest.mark.parametrize(
    ("kind", "options", "path", "rebuild"),
    [
        ("llama", GROUPED, "self_attn", by_attention),
        ("llama", GROUPED | {"attn_implementation": "eager"}, "self_attn", by_attention),
        ("mistral", GROUPED | {"sliding_window": 4}, "self_attn", by_attention),
        ("gpt_oss", GROUPED | {"head_dim": 8, "num_local_experts": 4}, "self_attn", by_attention),
        ("deepseek_v3", ATTENTION | LATENT | {"num_key_value_heads": 4}, "self_attn", by_attention),
        ("mamba", SIZES, "mixer", by_mamba),
        ("falcon_mamba", SIZES, "mixer", by_mamba),
        ("jamba", GROUPED | {"attn_layer_offset": 1, "num_experts": 1, "use_mamba_kernels": False}, "mamba", by_mamba),
        ("mamba2", SIZES | MAMBA2, "mixer", by_mamba2),
        ("qwen3_next", GROUPED | EXPERTS | DELTA | {"head_dim": 8}, "linear_attn", by_delta_rule),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_layers_output_is_rebuilt_from_its_operator(kind, options, path, rebuild):
    options = dict(options)
    implementation = options.pop("attn_implementation", None)
    model, seen = tiny(kind, **options), {}
    if implementation:
        model.set_attn_implementation(implementation)
    layer = model.layers[0].get_submodule(path)
    layer.register_forward_hook(lambda _, __, y: seen.update(output=y[0] if isinstance(y, tuple) else y))
    if hasattr(layer, "norm"):
        layer.norm.register_forward_pre_hook(lambda _, inputs: seen.setdefault("norm", inputs))
    with left_as_found(model):
        layers, unmeasured, *_ = capture_layers(model, (TOKENS,), {"mask": MASK}, 2**30)
        realization = layers[0].realize()
        op, values = realization.branches["main"]
        rebuilt = rebuild(layer, realization, op.dense() @ values, seen)
    assert ([layer.name for layer in layers], unmeasured) == (["layer 0", "layer 1"], {})
    assert_near(rebuilt[MASK.bool()], seen["output"][MASK.bool()], 1e-4)


def test_chunked_attention_forgets_at_each_border():
    options = {"attention_chunk_size": 4, "head_dim": 8, "intermediate_size_mlp": 8, "num_local_experts": 2}
    report = ess.audit(tiny("llama4_text", **GROUPED, **options), TOKENS)
    assert report.measurements[0].tss[0].tolist() == [1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3]


def test_what_is_not_measured_is_named_for_its_true_reason():
    report = ess.audit(tiny("minimax", **GROUPED, num_local_experts=2, head_dim=4), TOKENS)
    assert [one.layer for one in report.measurements] == ["layer 0"]
    assert (report.unmeasured, [(one.layer, one.direction) for one in report.jacobians]) == (
        {},
        [("layer 1", "forward")],
    )
    assert report.jacobians[0].total() > 1
    report = ess.audit(tiny("longformer", **ATTENTION, attention_window=4), TOKENS, seconds=5)
    assert (report.measurements, report.directions()) == ([], ["forward", "backward"])
    assert 1 < report.total() <= 2 * ATTENTION["hidden_size"]  # two tokens on each side reach across a cut


def test_an_encoder_stands_for_its_model_and_sizes_come_from_tensors():
    report = ess.audit(tiny("t5", vocab_size=50, d_model=16, d_kv=6, num_heads=2, num_layers=2, d_ff=8), TOKENS)
    assert [(one.groups, one.width) for one in report.measurements] == [(2, 6)] * 4
    assert list(report.unmeasured) == ["the decoder"]
    report = ess.audit(tiny("xlnet", vocab_size=50, d_model=16, n_layer=1, n_head=2, d_inner=8), TOKENS)
    assert [(one.groups, one.width) for one in report.measurements] == [(2, 8)] * 2


def test_a_model_with_swapped_layers_is_audited_whole():
    model = zoo.replace_attention(tiny("gpt2", **ATTENTION), "gated_deltanet", layers=0)
    report = ess.audit(model, TOKENS, mask=MASK)
    assert [(one.layer, one.kind) for one in report.measurements] == [
        ("layer 0", "recurrence"),
        ("layer 1", "attention"),
    ]
    assert report.unmeasured == {}


def test_the_librarys_functions_are_put_back():
    from transformers.models.mamba import modeling_mamba

    before = modeling_mamba.mamba_selective_scan
    with pytest.raises(IndexError):
        ess.audit(tiny("mamba", **SIZES), TOKENS + 50)
    assert modeling_mamba.mamba_selective_scan is before


@pytest.mark.parametrize("kind", ["qwen3_5_text", "kimi_linear", "bamba", "gemma3_text"])
def test_further_families_are_audited_whole(kind):
    own = {
        "qwen3_5_text": DELTA | {"head_dim": 8},
        "kimi_linear": LATENT
        | {
            "linear_head_dim": 4,
            "linear_num_heads": 2,
            "num_key_value_heads": 4,
            "num_experts": 8,
            "moe_intermediate_size": 8,
        },
        "bamba": {"mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 8, "attn_layer_indices": [1]},
        "gemma3_text": {"head_dim": 8, "sliding_window": 4},
    }[kind]
    report = ess.audit(tiny(kind, **GROUPED | own), TOKENS)
    assert ([one.layer for one in report.measurements], report.unmeasured) == (["layer 0", "layer 1"], {})
    assert report.average() > 1


def test_a_padded_mapping_gives_what_a_mask_gives():
    model, mask = tiny("qwen3_next", **GROUPED | EXPERTS | DELTA, head_dim=8), MASK.flip(1)
    report = ess.audit(model, {"input_ids": TOKENS, "attention_mask": mask})
    assert (len(report.measurements), str(report)) == (2, str(ess.audit(model, TOKENS, mask=mask)))


def test_a_model_inside_a_users_own_is_audited_with_it():
    class Mine(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.mixer, self.rnn = (
                tiny("llama", **GROUPED),
                zoo.create_mixer("gla", dim=16),
                torch.nn.GRU(16, 4),
            )

        def forward(self, tokens):
            return self.rnn(self.mixer(self.body(tokens).last_hidden_state))

    with torch.autocast("cpu", torch.bfloat16):
        report = ess.audit(Mine(), TOKENS)
    assert ([one.layer for one in report.measurements], list(report.unmeasured)) == (
        ["layer 0", "layer 1", "mixer"],
        ["rnn"],
    )


def test_tokens_that_the_audit_cannot_see_are_refused():
    from peft import PromptTuningConfig, get_peft_model

    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**GROUPED))
    with pytest.raises(ValueError, match="and no cache"):
        ess.audit(model, {"input_ids": TOKENS, "cache": transformers.DynamicCache()})
    with pytest.raises(ValueError, match="Prompt and prefix tuning"):
        ess.audit(get_peft_model(model, PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM")), TOKENS)


def test_padding_that_sees_itself_is_left_out():
    config = transformers.XLNetConfig(vocab_size=9, d_model=8, n_layer=1, n_head=2, d_inner=8, initializer_range=0.6)
    model, ids = transformers.XLNetModel(config), torch.randint(9, (1, 20))
    padded = ess.audit(model, {"input_ids": ids, "attention_mask": (torch.arange(20) >= 11).long()[None]})
    assert padded.average() == pytest.approx(ess.audit(model, ids[:, 11:]).average(), rel=1e-3)


def test_the_jacobian_of_a_layer_leaves_out_padding():
    model, tokens = tiny("llama", **GROUPED), TOKENS[:1, :8]
    padded = {"input_ids": torch.cat([tokens, tokens], 1), "attention_mask": (torch.arange(16) < 8).long()[None]}
    reports = [ess.audit(model, inputs, method="jacobian", cuts=[4]) for inputs in (padded, tokens)]
    assert [one.layer for one in reports[0].jacobians] == ["layer 0", "layer 1"]
    assert reports[0].total() == pytest.approx(reports[1].total(), rel=0.01)
    assert reports[0].total() > 1
