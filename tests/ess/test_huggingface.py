import pytest
import torch
import transformers

import ess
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
        torch.testing.assert_close(one.entropy, ess.entropy_ess(matrix))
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
