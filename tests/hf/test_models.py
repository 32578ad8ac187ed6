import pytest
import torch
import transformers
from torch import nn

import zoo
from tests.helpers import assert_near
from zoo.hf import ZooConfig, ZooForCausalLM, ZooForMaskedLM, ZooForSequenceClassification, ZooModel

CAUSAL = [name for name in zoo.list_mixers() if name != "orchid"]
EVERY = [{"name": name, "causal": name == "causal_orchid"} for name in zoo.list_mixers()]


def config(mixer, **options):
    depth = max(len(mixer), 2) if isinstance(mixer, list) else 2
    sizes = {"vocab_size": 11, "hidden_size": 8, "num_hidden_layers": depth, "seq_len": 24, "pad_token_id": 0}
    return ZooConfig(mixer=mixer, **sizes | options)


def left_padded(length=9):
    mask = (torch.arange(length) >= torch.tensor([[0], [5]])).long()
    return {"input_ids": torch.randint(1, 11, (2, length)) * mask, "attention_mask": mask}


def test_every_mixer_keeps_its_own_initialisation():
    torch.manual_seed(0)
    model = ZooModel(config(EVERY))
    torch.manual_seed(0)
    type(model.embeddings)(8, 10, (), 0)
    expected = zoo.Backbone(EVERY, dim=8, seq_len=24)
    torch.testing.assert_close(model.backbone.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "auto", ["", "ForMaskedLM", "ForCausalLM", "ForSequenceClassification", "ForTokenClassification"]
)
def test_every_mixer_is_saved_and_loaded(auto, tmp_path):
    auto_class, inputs = getattr(transformers, f"AutoModel{auto}"), left_padded()
    model = auto_class.from_config(config(CAUSAL, causal=True) if auto == "ForCausalLM" else config(EVERY)).eval()
    model.save_pretrained(tmp_path)
    assert_near(auto_class.from_pretrained(tmp_path)(**inputs)[0], model(**inputs)[0], 1e-6)
    assert "auto_map" not in (tmp_path / "config.json").read_text()
    assert not list(tmp_path.glob("*.py"))


def test_a_new_head_leaves_the_backbone_as_stored_and_half_precision_its_frequencies(tmp_path):
    model = ZooForMaskedLM(config(EVERY))
    model.save_pretrained(tmp_path)
    loaded = ZooForSequenceClassification.from_pretrained(tmp_path, num_labels=30)
    torch.testing.assert_close(loaded.model.state_dict(), model.model.state_dict(), rtol=0, atol=0)
    assert 0.1 < loaded.classifier.weight.std() < 0.3
    half = ZooForMaskedLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    torch.testing.assert_close(half.state_dict(), model.bfloat16().state_dict(), rtol=0, atol=0)


def test_a_tensor_that_is_neither_stored_nor_reset_is_named(tmp_path, own_registries):
    @zoo.register_mixer("scaled")
    class Scaled(zoo.Mixer):
        def __init__(self, dim, seq_len, causal):
            super().__init__(dim, seq_len, causal)
            self.proj = nn.Linear(dim, dim)
            nn.init.eye_(self.proj.weight)
            self.register_buffer("scale", torch.ones(dim), persistent=False)

    model = ZooModel(config("scaled"))
    assert torch.equal(model.backbone.blocks[0].mixer.proj.weight, torch.eye(8))
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"Scaled\.scale is not stored"):
        ZooModel.from_pretrained(tmp_path)


def test_a_padded_row_is_classified_as_it_is_alone():
    model, inputs = ZooForSequenceClassification(config(EVERY, ngrams=[2, 3])).double().eval(), left_padded()
    inputs["input_ids"][1, :5] = 7
    assert_near(model(**inputs).logits[1], model(inputs["input_ids"][1:, 5:]).logits[0])


def test_packed_rows_checkpointing_and_the_loss():
    model, ids = ZooForCausalLM(config(["hyena", "gla"], causal=True)).double(), torch.randint(11, (1, 9))
    alone = torch.cat([model(part).logits for part in ids.split([4, 5], 1)], dim=1)
    model.gradient_checkpointing_enable()
    packed = model.train()(ids, position_ids=torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]]), labels=ids)
    assert_near(packed.logits, alone)
    assert_near(packed.loss, nn.functional.cross_entropy(alone[0, :-1], ids[0, 1:]), 1e-6)
    packed.loss.backward()
    assert all(weight.grad is not None for weight in model.parameters())


@pytest.mark.parametrize("mixer", [CAUSAL, "causal_orchid", "hyena"], ids=["all", "causal_orchid", "hyena"])
def test_beam_search_is_the_same_with_the_cache_and_with_padding(mixer):
    model, inputs = ZooForCausalLM(config(mixer, causal=True)).double().eval(), left_padded(14)
    options = {"num_beams": 3, "max_new_tokens": 14, "output_scores": True, "return_dict_in_generate": True}
    cached, plain = (model.generate(**inputs, **options, use_cache=use_cache) for use_cache in (True, False))
    alone = model.generate(inputs["input_ids"][1:, 5:], **options)
    assert cached.sequences.tolist() == plain.sequences.tolist()
    assert cached.sequences[1, 5:].tolist() == alone.sequences[0].tolist()
    assert_near(cached.sequences_scores, plain.sequences_scores, 1e-6)
    assert_near(cached.sequences_scores[1:], alone.sequences_scores, 1e-6)


def test_a_static_cache_is_refused():
    with pytest.raises(ValueError, match="Remove cache_implementation"):
        ZooForCausalLM(config("hyena", causal=True)).generate(
            **left_padded(14), max_new_tokens=2, cache_implementation="static"
        )


def test_generation_starts_afresh_from_half_a_window_and_passes_no_needless_mask(monkeypatch):
    model, chunks, step = ZooForCausalLM(config("hyena", causal=True, context_length=6)).eval(), [], zoo.Block.step

    def record(block, x, state=None, mask=None):
        chunks.append((x.shape[1], state is None, mask is None))
        return step(block, x, state, mask)

    monkeypatch.setattr(zoo.Block, "step", record)
    model.generate(**left_padded(6), max_new_tokens=1)
    model.generate(torch.ones(1, 4, dtype=torch.int64), max_new_tokens=9)
    token, afresh = (1, False, True), (3, True, True)
    assert chunks[::2] == [(6, True, False), (4, True, True), token, token, afresh, token, token, token, afresh, token]
    model.generate(**left_padded(6) | {"attention_mask": torch.tensor([[0] * 3 + [1] * 3] * 2)}, max_new_tokens=2)
    assert chunks[-1] == token


@pytest.mark.parametrize("window", [1, 5, 8])
def test_past_the_window_a_row_gives_the_same_logits_with_the_cache_and_beside_other_rows(window):
    model, inputs = ZooForCausalLM(config("hyena", causal=True, context_length=window)).double().eval(), left_padded()

    def logits(*ids, **options):
        options |= {"max_new_tokens": 12, "output_logits": True, "return_dict_in_generate": True}
        return torch.stack(model.generate(*ids, **options, pad_token_id=10, suppress_tokens=[10]).logits, 1)

    cached, alone = logits(**inputs), inputs["input_ids"][1:, 5:]
    assert_near(cached, logits(**inputs, use_cache=False), 1e-6)
    assert_near(cached[1:], logits(alone, attention_mask=torch.ones_like(alone)), 1e-6)
    with pytest.raises(ValueError, match="give all tokens at once as input_ids"):
        logits(inputs_embeds=torch.randn(1, 1, 8).double())


def test_what_would_be_wrong_is_refused():
    with pytest.raises(ValueError, match="would read its targets"):
        ZooForCausalLM(config("hyena"))
    with pytest.raises(ValueError, match="dim is called hidden_size"):
        ZooConfig(dim=8)
    with pytest.raises(ValueError, match="Upgrade mixer-zoo"):
        ZooConfig(zoo_format=3)


def test_padding_is_not_scored():
    model, inputs = ZooForCausalLM(config("gla", causal=True)).eval(), left_padded()
    ids = inputs["input_ids"]
    losses = [model(row, labels=row).loss * (row.shape[1] - 1) for row in (ids[:1], ids[1:, 5:])]
    assert_near(model(**inputs, labels=ids).loss, sum(losses) / (8 + 3), 1e-5)
