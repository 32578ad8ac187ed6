import peft
import pytest
import torch
import transformers
from torch import nn
from transformers import BertConfig, BertForMaskedLM, GPT2Config, GPT2LMHeadModel, RobertaConfig, RobertaForMaskedLM

import zoo
from tests.helpers import assert_near, randn

SIZES = {"vocab_size": 11, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.5}


def encoder(**options):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, **options), 2).double().eval()


def gpt2(**options):
    return GPT2LMHeadModel(GPT2Config(**SIZES, bos_token_id=None, eos_token_id=None, **options)).double().eval()


@pytest.mark.parametrize("batch_first", [True, False])
@torch.no_grad()
def test_a_torch_encoder_keeps_its_padding(batch_first):
    model, x = zoo.replace_attention(encoder(batch_first=batch_first), "orchid"), randn(2, 9, 8)
    assert [type(layer.self_attn.mixer).__name__ for layer in model.layers] == ["Orchid"] * 2
    padding = torch.arange(9) >= torch.tensor([[9], [4]])
    y = model(x if batch_first else x.transpose(0, 1), src_key_padding_mask=padding)
    assert_near((y if batch_first else y.transpose(0, 1))[1, :4], model(x[1, :4]))


def test_a_causal_mask_is_kept_or_refused():
    x, mask = randn(1, 9, 8), nn.Transformer.generate_square_subsequent_mask(9, dtype=torch.float64)
    model = zoo.replace_attention(encoder(batch_first=True), "hyena", causal=True)
    assert_near(model(x, mask)[:, :5], model(x[:, :5], mask[:5, :5]))
    with pytest.raises(ValueError, match="no other mask"):
        model(x, mask.T)
    with pytest.raises(ValueError, match="give replace_attention causal=True"):
        zoo.replace_attention(encoder(batch_first=True), "hyena")(x, mask)
    with pytest.raises(ValueError, match="adds a bias"):
        model(x, randn(9, 9))
    both = zoo.replace_attention(nn.Transformer(8, 2, 1, 1, 16, batch_first=True).double().eval(), "gla")
    assert_near(both(x, x, tgt_mask=mask)[:, :5], both(x, x[:, :5], tgt_mask=mask[:5, :5]))


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize(("kind", "config"), [(BertForMaskedLM, BertConfig), (RobertaForMaskedLM, RobertaConfig)])
def test_bert_keeps_its_padding_and_reads_both_ways(kind, config, attention):
    model = kind(config(**SIZES, intermediate_size=8, attn_implementation=attention)).double().eval()
    zoo.replace_attention(model, {"name": "gla", "heads": 2})
    ids, mask = torch.randint(2, 11, (2, 9)), (torch.arange(9) < torch.tensor([[9], [4]])).long()
    logits = model(ids, mask).logits
    assert_near(logits[1, :4], model(ids[1:, :4]).logits[0])
    assert (logits[0, :4] - model(ids[:1, :4]).logits[0]).norm() > 1e-3
    assert not any("query" in name for name in model.state_dict())


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("layers", [None, [0], [1]])
def test_gpt2_stays_causal_and_searches_with_its_cache(layers, attention):
    model = zoo.replace_attention(gpt2(attn_implementation=attention), "mamba", layers=layers)
    assert sum("A_log" in name for name in model.state_dict()) == (2 if layers is None else 1)
    ids, mask = torch.randint(1, 11, (2, 9)), (torch.arange(9) >= torch.tensor([[0], [4]])).long()
    assert_near(model(ids).logits[:, :5], model(ids[:, :5]).logits)
    options = {"num_beams": 3, "max_new_tokens": 6, "output_scores": True, "return_dict_in_generate": True}
    cached, plain = (model.generate(ids, attention_mask=mask, use_cache=use, **options) for use in (True, False))
    assert_near(cached.sequences_scores, plain.sequences_scores, 1e-6)
    assert_near(cached.sequences_scores[1:], model.generate(ids[1:, 4:], **options).sequences_scores, 1e-6)


def test_a_refusal_leaves_the_model_as_it_was():
    model = gpt2()
    before = list(model.state_dict())
    for mixer, options, message in [
        ("orchid", {}, "Orchid cannot be causal"),
        ("gla", {"causal": False}, "which its mixer keeps"),
        ("gla", {"layers": [0, 2]}, "has 2 layers"),
    ]:
        with pytest.raises(ValueError, match=message):
            zoo.replace_attention(model, mixer, **options)
    assert list(model.state_dict()) == before
    with pytest.raises(ValueError, match="Linear has no self-attention"):
        zoo.replace_attention(nn.Linear(2, 2), "gla")


def test_layers_keep_their_numbers_over_several_calls():
    model = zoo.replace_attention(zoo.replace_attention(gpt2(), "mamba", layers=0), "gla", layers=[1])
    zoo.replace_attention(model, "hyena", layers=[0])
    assert [type(block.attn.mixer).__name__ for block in model.transformer.h] == ["Hyena", "GLA"]


def test_a_swapped_layer_is_exported_with_its_mask():
    layer, x = zoo.replace_attention(encoder(batch_first=True).layers[0], "hyena"), randn(2, 9, 8)
    padding = {"src_key_padding_mask": torch.arange(9) >= torch.tensor([[9], [4]])}
    assert_near(torch.export.export(layer, (x,), padding).module()(x, **padding), layer(x, **padding))


@pytest.mark.parametrize("auto", [transformers.AutoModelForMaskedLM, transformers.AutoModelForCausalLM])
def test_a_swapped_model_loads_as_it_was_saved(auto, tmp_path):
    is_bert = auto is transformers.AutoModelForMaskedLM
    config = BertConfig(**SIZES, intermediate_size=8) if is_bert else gpt2().config
    model, ids = type(auto.from_config(config))(config).eval(), torch.randint(11, (2, 9))
    zoo.replace_attention(zoo.replace_attention(model, "gla", layers=1), {"name": "mamba", "state_size": 3}, layers=1)
    model.save_pretrained(tmp_path)
    for loader in (auto, type(model)):
        assert_near(loader.from_pretrained(tmp_path)(ids).logits, model(ids).logits, 1e-6)
    assert not any("mixer" in name for name in type(model)(config).state_dict())


def test_a_swapped_encoder_keeps_its_weights_and_refuses_what_needs_attention():
    model, ids = BertForMaskedLM(BertConfig(**SIZES, intermediate_size=8)).eval(), torch.randint(11, (2, 9))
    logits = zoo.replace_attention(model, "gla")(ids).logits
    model.init_weights()
    assert_near(model(ids).logits, logits, 1e-6)
    with pytest.raises(ValueError, match="output_attentions"):
        model(ids, output_attentions=True)
    prefix = peft.PrefixTuningConfig(task_type="FEATURE_EXTRACTION", num_virtual_tokens=2)
    with pytest.raises(ValueError, match="prefix tuning"):
        peft.get_peft_model(model.bert, prefix)(ids)


def test_both_halves_of_an_encoder_decoder_load_with_their_mixers(tmp_path):
    sizes, ids = SIZES | {"intermediate_size": 8}, torch.randint(11, (2, 9))
    decoder = transformers.BertLMHeadModel(BertConfig(**sizes, is_decoder=True, add_cross_attention=True))
    model = transformers.EncoderDecoderModel(encoder=transformers.BertModel(BertConfig(**sizes)), decoder=decoder)
    zoo.replace_attention(model.eval(), "gla", layers=[0, 3]).save_pretrained(tmp_path)
    loaded = transformers.EncoderDecoderModel.from_pretrained(tmp_path)
    assert_near(loaded(ids, decoder_input_ids=ids).logits, model(ids, decoder_input_ids=ids).logits, 1e-6)
