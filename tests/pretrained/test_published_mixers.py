import json
import os
import random
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import ess
import zoo
import zoo.hf
from tests.helpers import assert_near
from tests.pretrained.conftest import WORDS, tokenizer_for
from zoo.utils.errors import InputError

SIZES = {
    "mamba": {"state_size": 4, "conv_kernel": 3},
    "mamba2": {"state_size": 4, "num_heads": 4, "head_dim": 16, "n_groups": 2, "chunk_size": 16},
}
ROWS = 48  # more than the tokenizer has
TOKENS = torch.randint(ROWS, (2, 40), generator=torch.Generator().manual_seed(0))


def save_mamba(kind, folder, *, has_tokenizer=True, shard="1GB", **options):
    sizes = SIZES[kind] | {"hidden_size": 32, "num_hidden_layers": 2, "vocab_size": ROWS} | options
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes)).eval()
    with torch.no_grad():
        for weight in model.parameters():  # norms and biases start as ones and zeros, which would hide a mix-up
            weight.add_(0.1 * torch.randn_like(weight))
    model.save_pretrained(folder, max_shard_size=shard)
    if has_tokenizer:
        tokenizer_for("gpt2").save_pretrained(folder)
    return model


def change_config(folder, **changes):
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def decoded(model, tokens):
    state, outputs = None, []
    for chunk in (tokens[:, :5], *tokens[:, 5:].split(1, dim=1)):
        y, state = model.backbone.step(model.encoder(chunk), state)
        outputs.append(model.head(y))
    return torch.cat(outputs, dim=1)


def fine_tune(name, task, **trainer):
    return zoo.train(init=name, task=task, trainer={"max_steps": 2, "quiet": True} | trainer, out="run")


@pytest.fixture
def hyenadna(in_tmp):
    """Link to the checkpoint with random weights, and return the outputs of HyenaDNA's own code."""
    source = Path(os.environ.get("ZOO_TEST_DATA", "none"), "hyenadna_random")
    if not source.is_dir():
        pytest.skip("ZOO_TEST_DATA has no hyenadna_random")
    Path("dna").mkdir()
    shutil.copyfile(source / "config.json", "dna/config.json")
    Path("dna/model.safetensors").symlink_to(source / "model.safetensors")
    return load_file(source / "expected.safetensors")


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize("kind", SIZES)
@torch.no_grad()
def test_mamba_gives_the_logits_of_transformers_and_decodes_them(kind, is_tied, in_tmp):
    theirs = save_mamba(kind, "model", tie_word_embeddings=is_tied, shard="1GB" if is_tied else "20KB")
    model = zoo.load("hf:model")
    assert (model(TOKENS) - theirs(TOKENS).logits).abs().max() < 1e-4
    assert_near(decoded(model, TOKENS), model(TOKENS), 1e-5)
    assert (model.head.weight is model.encoder.weight) == is_tied
    assert model.labels[: len(WORDS)] == WORDS


@torch.no_grad()
def test_mamba_is_the_same_at_a_size_that_takes_the_cpu_kernels(in_tmp):
    theirs, tokens = save_mamba("mamba2", "model"), TOKENS.repeat(4, 8)
    assert (zoo.load("hf:model")(tokens) - theirs(tokens).logits).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("kind", "layer"),
    [("mamba", {"d_conv": 3}), ("mamba2", {"layer": "Mamba2", "headdim": 16, "ngroups": 2, "chunk_size": 16})],
)
@torch.no_grad()
def test_the_authors_layout_loads_too(kind, layer, in_tmp):
    theirs = save_mamba(kind, "converted", tie_word_embeddings=True)
    config = {"d_model": 32, "n_layer": 2, "vocab_size": 45, "ssm_cfg": layer | {"d_state": 4}, "rms_norm": True}
    config |= {"residual_in_fp32": True, "fused_add_norm": True, "pad_vocab_size_multiple": 8}
    config |= {"d_intermediate": 0, "attn_layer_idx": [], "attn_cfg": {}, "tie_embeddings": True}
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps(config))
    weights = {key.replace("embeddings", "embedding"): weight for key, weight in theirs.state_dict().items()}
    torch.save(weights, "model/pytorch_model.bin")
    assert (zoo.load("hf:model")(TOKENS) - theirs(TOKENS).logits).abs().max() < 1e-4

    torch.save(weights | {"extra": Path("not a tensor")}, "model/pytorch_model.bin")
    with pytest.raises(InputError, match="holds more than tensors"):
        zoo.load("hf:model")
    change_config("model", attn_layer_idx=[1])
    with pytest.raises(InputError, match=r"attn_layer_idx=\[1\]"):
        zoo.load("hf:model")


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("mamba", {"use_bias": True}, "use_bias=true"),
        ("mamba", {"time_step_rank": 7}, "time_step_rank=7"),
        ("mamba", {"hidden_act": "gelu"}, "hidden_act"),
        ("mamba", {"mixer_rms_eps": 1e-6}, "unknown option: mixer_rms_eps"),
        ("mamba", {"expand": 1.5}, "positive integer as expand"),
        ("mamba", {"num_hidden_layers": 1}, "no place for: layers.1"),
        ("mamba", {"num_hidden_layers": 3}, "lack layers.2"),
        ("mamba2", {"time_step_limit": [0.0, 0.1]}, "time_step_limit"),
        ("mamba2", {"layer_norm_epsilon": 1e-6}, "layer_norm_epsilon"),
    ],
)
def test_what_our_layers_would_compute_differently_is_refused_by_name(kind, change, message, in_tmp):
    save_mamba(kind, "model")
    change_config("model", **change)
    with pytest.raises(InputError, match=message):
        zoo.load("hf:model")


def test_the_leftovers_in_published_configs_are_accepted(in_tmp):
    save_mamba("mamba", "model")
    change_config("model", d_inner=64, d_model=32, n_layer=2, fused_add_norm=True, rms_norm=True, ssm_cfg={})
    change_config("model", pad_vocab_size_multiple=8, torch_dtype="float32", _name_or_path="state-spaces/mamba")
    assert zoo.load("hf:model")(TOKENS).shape == (2, 40, ROWS)


@torch.no_grad()
def test_a_model_without_a_tokenizer_reads_numbers(in_tmp):
    theirs = save_mamba("mamba", "model", has_tokenizer=False)
    expected = theirs.backbone(torch.tensor([[12, 7]])).last_hidden_state.mean(1)
    assert_near(torch.from_numpy(zoo.embed("hf:model", ["12 7"])), expected, 1e-5)
    with pytest.raises(InputError, match=r"without a tokenizer\.json"):
        zoo.embed("hf:model", ["some words"])


def test_mamba_learns_to_classify_and_stays_causal(files, in_tmp):
    save_mamba("mamba2", "model")
    task = {"name": "classify", "path": files / "pairs.csv", "input": ["a", "b"]}
    result = fine_tune("hf:model", task, max_steps=100, eval_every=50, lr=1e-2)
    assert result.test["accuracy"] > 0.9
    assert result.ess["forward"]["entropy"] > 1
    assert "backward" not in result.ess


def test_fine_tuning_a_language_model_starts_from_its_weights_and_exports(files, in_tmp):
    theirs = save_mamba("mamba", "model")
    fine_tune("hf:model", {"name": "lm", "path": files / "text.txt", "length": 16}, lr=1e-7)
    model = zoo.load("run")
    assert model.head.weight is model.encoder.weight
    zoo.export("run", out="exported")
    exported = transformers.AutoModelForCausalLM.from_pretrained("exported")
    with torch.no_grad():
        assert_near(model(TOKENS), theirs(TOKENS).logits, 1e-3)
        assert_near(exported(TOKENS).logits[..., :ROWS], model(TOKENS), 1e-5)


@torch.no_grad()
def test_hyenadna_gives_the_logits_of_its_own_code_and_decodes_them(hyenadna):
    model, tokens = zoo.load("hf:dna"), hyenadna["input_ids"]
    assert (model(tokens) - hyenadna["logits"]).abs().max() < 1e-4
    assert (model.features(tokens) - hyenadna["last_hidden_state"]).abs().max() < 1e-4
    longer = tokens.repeat(1, 2)  # than its filters
    assert_near(decoded(model, longer), model(longer), 1e-5)
    assert not model.backbone.blocks[0].mixer.convs[0].past(200)[:, 130:].any()
    assert len(ess.audit(model, tokens[:, :32]).summary()) == 2


def test_hyenadna_reads_a_token_for_each_base_and_then_a_separator(hyenadna, zoo_command):
    assert zoo.load("hf:dna").preprocess(["acgTNR"]).tolist() == [[7, 8, 9, 10, 11, 6, 1]]
    text = zoo_command("generate", "hf:dna", "prompt=ACGT", "tokens=30")[1].strip()
    assert (len(text), set(text)) == (34, set("ACGT"))


@torch.no_grad()
def test_hyenadnas_frequency_may_be_stored_for_each_sine(hyenadna):
    weights = load_file("dna/model.safetensors")
    Path("dna/model.safetensors").unlink()
    copies = {
        key.replace("1.freq", f"{n}.freq"): w.clone() for key, w in weights.items() if "freq" in key for n in "35"
    }
    save_file(weights | copies, "dna/model.safetensors")
    assert (zoo.load("hf:dna")(hyenadna["input_ids"]) - hyenadna["logits"]).abs().max() < 1e-4
    save_file(weights | {key: weight + 1 for key, weight in copies.items()}, "dna/model.safetensors")
    with pytest.raises(InputError, match="differ in freq"):
        zoo.load("hf:dna")
    change_config("dna", hyena_order=3)
    with pytest.raises(InputError, match="hyena_order=3"):
        zoo.load("hf:dna")


def test_hyenadna_learns_a_regression_and_exports_with_its_separator(hyenadna):
    draw = random.Random(0)
    reads = ["".join(draw.choices("ACGT", [draw.random() * 4, 1, 1, 1], k=draw.randint(20, 30))) for _ in range(300)]
    Path("reads.csv").write_text("sequence,target\n" + "".join(f"{r},{r.count('A') / len(r)}\n" for r in reads))
    result = fine_tune("hf:dna", {"name": "regress", "path": "reads.csv"}, max_steps=60, eval_every=30, lr=3e-3)
    assert result.test["r2"] > 0.7
    before, after = (zoo.load(name).backbone.blocks[0].mixer.convs[0].past for name in ("hf:dna", "run"))
    assert torch.equal(before.features, after.features)
    zoo.export("run", out="exported")
    model = transformers.AutoModelForSequenceClassification.from_pretrained("exported")
    inputs = transformers.AutoTokenizer.from_pretrained("exported")(reads[:4], padding=True, return_tensors="pt")
    expected = torch.tensor(zoo.predict("run", reads[:4]).prediction.to_numpy())
    assert_near(model(**inputs).logits.detach()[:, 0], expected, 1e-5)


def test_hyenadna_refuses_other_text(hyenadna, files):
    with pytest.raises(InputError, match="DNA or RNA letters"):
        fine_tune("hf:dna", {"name": "classify", "path": files / "pairs.csv", "input": "a"})
