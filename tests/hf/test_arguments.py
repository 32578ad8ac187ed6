"""What transformers and peft ask of our models is honoured or refused."""

import json

import peft
import pytest
import torch
import torch.nn.functional as F
from transformers import DataCollatorWithFlattening, Trainer, TrainingArguments

import zoo.hf
from tests.helpers import assert_near
from tests.hf.test_models import config, left_padded
from zoo.hf import ZooConfig, ZooForCausalLM, ZooForMaskedLM, ZooForSequenceClassification, ZooForTokenClassification

pytestmark = pytest.mark.usefixtures("in_tmp")
PER_TOKEN = [ZooForCausalLM, ZooForMaskedLM, ZooForTokenClassification]
SEQUENCES = [[4, 2, 7], [9, 1, 3, 3]]


def build(kind=ZooForCausalLM, mixer="hyena", **options):
    return kind(config(mixer, causal=True, **{"num_labels": 11} | options)).eval()


def trainer(model, **options):
    return Trainer(model, TrainingArguments("out", use_cpu=True, report_to=[], disable_tqdm=True, **options))


def each_alone(model):
    return torch.cat([model(torch.tensor([ids])).logits for ids in SEQUENCES], dim=1)


def test_label_smoothing_shifts_the_labels():
    model, ids = build(), torch.tensor(SEQUENCES[1])
    loss = trainer(model, label_smoothing_factor=0.2).evaluate([{"input_ids": ids, "labels": ids}])["eval_loss"]
    assert loss == pytest.approx(F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], label_smoothing=0.2).item())


@pytest.mark.parametrize("kind", PER_TOKEN)
def test_trainers_loss_is_the_mean_over_real_tokens(kind):
    model, inputs = build(kind), left_padded()
    ids, mask = inputs.values()
    shift, logits = int(kind is ZooForCausalLM), model(**inputs).logits
    real = mask.bool()[:, : 9 - shift]
    expected = F.cross_entropy(logits[:, : 9 - shift][real], ids[:, shift:][real])
    rows = [{"input_ids": ids[n], "attention_mask": mask[n], "labels": ids[n]} for n in range(2)]
    assert trainer(model).evaluate(rows)["eval_loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_the_shares_of_microbatches_add_up():
    model, ids = build(), torch.randint(11, (2, 6))
    labels = ids.masked_fill(torch.arange(6) < torch.tensor([[0], [4]]), -100)
    shares = [model(ids[n, None], labels=labels[n, None], num_items_in_batch=7).loss for n in range(2)]
    assert_near(sum(shares), model(ids, labels=labels).loss, 1e-6)


@pytest.mark.parametrize("kind", PER_TOKEN)
def test_packed_columns_pass_through_trainer(kind):
    model, ids = build(kind), [*SEQUENCES[0], *SEQUENCES[1]]
    for columns in [{"seq_idx": [0, 0, 0, 1, 1, 1, 1]}, {"position_ids": [5, 6, 7, 5, 6, 7, 8]}]:
        logits = trainer(model).predict([{"input_ids": ids, "attention_mask": [1] * 7, **columns}]).predictions
        assert_near(torch.tensor(logits), each_alone(model), 1e-5)


def test_flash_attentions_lengths_part_sequences():
    collate = DataCollatorWithFlattening(return_position_ids=False, return_flash_attn_kwargs=True)
    model, batch = build(), collate([{"input_ids": ids} for ids in SEQUENCES])
    assert_near(model(**batch).logits, each_alone(model), 1e-5)
    with pytest.raises(ValueError, match="a sequence in each row"):
        build(ZooForSequenceClassification)(**batch)


def test_positions_around_padding_part_nothing():
    model, ids, mask = build(), torch.randint(11, (1, 7)), torch.tensor([[0, 0, 1, 1, 0, 1, 1]])
    for positions in (torch.arange(7)[None], (mask.cumsum(1) - 1).masked_fill(mask == 0, 1)):
        assert_near(model(ids, mask, position_ids=positions).logits, model(ids, mask).logits, 1e-6)


def test_logits_to_keep_takes_positions():
    model, ids = build(), torch.tensor(SEQUENCES[1:])
    assert_near(model(ids, logits_to_keep=torch.tensor([3, 0])).logits, model(ids).logits[:, [3, 0]], 1e-6)


@pytest.mark.parametrize("kind", [*PER_TOKEN, ZooForSequenceClassification])
def test_an_argument_without_support_is_refused(kind):
    model, ids = build(kind), torch.tensor(SEQUENCES[:1])
    for name, value in {"output_attentions": True, "token_type_ids": ids, "encoder_hidden_states": ids}.items():
        with pytest.raises(ValueError, match=name):
            model(ids, **{name: value})
    with pytest.raises(ValueError, match="attention_mask must be a bool or integer"):
        model(ids, torch.zeros(1, 3))
    assert_near(model(ids, output_attentions=False, token_type_ids=0 * ids).logits, model(ids).logits, 1e-6)


def test_a_config_refuses_what_nothing_reads_but_loads_with_the_notes_of_others(in_tmp):
    for name in ("hiden_size", "num_attention_heads", "is_encoder_decoder"):
        with pytest.raises(ValueError, match=name):
            ZooConfig(**{name: True})
    (in_tmp / "config.json").write_text(json.dumps(ZooConfig().to_dict() | {"trained_by": "me"}))
    assert ZooConfig.from_pretrained(in_tmp).trained_by == "me"


def test_tied_embeddings_stay_tied():
    model, ids = build(tie_word_embeddings=True), torch.tensor(SEQUENCES[:1])
    model.save_pretrained("model")
    loaded = ZooForCausalLM.from_pretrained("model")
    assert loaded.lm_head.weight is loaded.get_input_embeddings().weight
    assert_near(loaded(ids).logits, model(ids).logits, 1e-6)


@pytest.mark.parametrize(("kind", "task"), [(ZooForCausalLM, "CAUSAL_LM"), (ZooForSequenceClassification, "SEQ_CLS")])
def test_a_prompt_is_tuned_and_a_prefix_refused(kind, task):
    options, inputs = {"task_type": task, "num_virtual_tokens": 2, "num_attention_heads": 1}, left_padded()
    model = peft.get_peft_model(build(kind), peft.PromptTuningConfig(**options))
    model(**inputs).logits.sum().backward()
    assert all(weight.grad.any() for weight in model.prompt_encoder.parameters())
    with pytest.raises(ValueError, match="prefix tuning"):
        peft.get_peft_model(build(kind), peft.PrefixTuningConfig(**options))(**inputs)


def test_parameter_groups_spare_poles_and_filters():
    model = build(mixer=["mamba", "hyena"])
    groups = zoo.hf.parameter_groups(model, 0.1)
    decay = {id(weight): group["weight_decay"] for group in groups for weight in group["params"]}
    mamba, hyena = (block.mixer for block in model.model.backbone.blocks)
    weights = [mamba.A_log, hyena.convs[0].past.out.weight, model.lm_head.weight]
    assert [decay[id(weight)] for weight in weights] == [0, 0, 0.1]
