import json
import random
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
import transformers

import zoo
from tests.helpers import assert_near
from zoo.utils.errors import InputError

TEXTS = ["w1 [SEP] w3 .", "w4 w5 w6 w7 w8 w9 ."]


def on_pairs(name, files, task="classify", **trainer):
    task = {"name": task, "path": files / "pairs.csv", "input": ["a", "b"]}
    return zoo.train(init=name, task=task, trainer={"max_steps": 2, "quiet": True} | trainer, out="run")


def loaded(folder, auto=transformers.AutoModel):
    return auto.from_pretrained(folder).eval(), transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("kind", ["bert", "roberta", "distilbert", "mpnet", "gpt2", "llama"])
@torch.no_grad()
def test_a_model_embeds_as_it_does_in_transformers(pretrained, kind):
    model, tokenizer = loaded(pretrained(kind)[3:])
    expected = [model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0) for text in TEXTS]
    assert_near(torch.from_numpy(zoo.embed(pretrained(kind), TEXTS)), torch.stack(expected), 1e-5)


def test_it_learns_and_opens_without_the_pretrained_model(pretrained, files, in_tmp):
    shutil.copytree(pretrained("bert")[3:], "copy")
    result = on_pairs("hf:copy", files, max_steps=150, eval_every=50, lr=1e-2)
    shutil.rmtree("copy")
    assert result.test["accuracy"] > 0.9
    assert result.state_bytes == 4 * 3 * 2 * 16 * zoo.load("run").task.seq_len
    assert result.ess["forward"]["entropy"] > 1
    assert list(zoo.predict("run", pd.DataFrame({"a": ["w0 w3 .", "w3 ."], "b": "w5 ."})).prediction) == ["1", "0"]


def test_the_head_has_its_own_rate_and_the_embeddings_stay(pretrained, files, in_tmp):
    on_pairs(pretrained("bert"), files, max_steps=1, lr=1e-5, head_lr=1e-2, weight_decay=0, precision="fp32")
    run = zoo.runs.run.Run.open("run")
    before, after = (
        zoo.load(pretrained("bert")).state_dict() | {"head.bias": run.untrained_model().head.bias},
        run.model.state_dict(),
    )
    moved = {name: float((after[name] - weight.detach()).abs().max()) for name, weight in before.items()}
    assert moved["head.bias"] == pytest.approx(1e-2, rel=0.02)
    assert moved["backbone.model.encoder.layer.0.output.dense.weight"] == pytest.approx(1e-5, rel=0.02)
    assert moved["backbone.model.embeddings.word_embeddings.weight"] == 0


@pytest.mark.parametrize(("kind", "task"), [("bert", "classify"), ("distilbert", "regress"), ("gpt2", "classify")])
def test_an_export_reads_a_pair_as_the_run_does(pretrained, files, in_tmp, kind, task):
    on_pairs(pretrained(kind), files, task)
    zoo.export("run", out="model")
    (model, tokenizer), run = loaded("model", transformers.AutoModelForSequenceClassification), zoo.load("run")
    expected = run(*run.preprocess(pd.DataFrame({"a": [TEXTS[1], "w1"], "b": ["w9", "w8 w7"]}), with_mask=True))
    inputs = tokenizer([TEXTS[1], "w1"], ["w9", "w8 w7"], padding=True, return_tensors="pt")
    assert_near(model(**inputs).logits, expected.float(), 1e-5)
    assert model(**inputs, labels=torch.tensor([0, 1]) * (1.0 if task == "regress" else 1)).loss > 0


@pytest.mark.parametrize("second", [2, 40, 70])
def test_a_long_pair_is_refused_or_cut_as_transformers_cuts_it(pretrained, files, in_tmp, second):
    long = pd.DataFrame({"a": [" ".join(["w1"] * 60)], "b": [" ".join(["w2"] * second)]})
    on_pairs(pretrained("bert"), files)
    with pytest.raises(InputError, match=r"row 0' has .* reads at most 48\. Add task\.max_length=48"):
        zoo.predict("run", long)
    inputs = zoo.tasks.reading.reader_of(zoo.load("run").task, zoo.tasks.reading.NewFileOptions(max_length=48))
    ((_, tokens),) = inputs.records(long)
    assert (
        tokens.tolist()
        == loaded(pretrained("bert")[3:])[1](long.a[0], long.b[0], truncation=True, max_length=48).input_ids
    )


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_decoder_is_trained_on_text_and_generates(pretrained, files, zoo_command, kind):
    settings = ["task=lm", f"task.path={files / 'text.txt'}", "task.length=16", "trainer.max_steps=2", "out=run"]
    assert zoo_command("train", f"init={pretrained(kind)}", *settings)[0] == 0
    zoo.export("run", out="model")
    model, tokenizer = loaded("model", transformers.AutoModelForCausalLM)
    tokens = model.generate(**tokenizer("w1 w2", return_tensors="pt"), max_new_tokens=6, eos_token_id=None)
    printed = zoo_command("generate", "run", "prompt=w1 w2", "tokens=6", "temperature=0")[1]
    assert printed.split() == tokenizer.convert_ids_to_tokens(tokens[0, -8:])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mixer": "orchid"}, "first run: zoo convert"),
        ({"model.depth": 2}, "Leave model.depth out"),
        ({"task": "lm"}, "these tasks: classify, regress"),
        ({"task": None, "task.path": None}, "these tasks: classify, regress"),
    ],
)
def test_what_the_model_cannot_do_is_named(pretrained, files, settings, message):
    with pytest.raises(InputError, match=message):
        zoo.train(init=pretrained("bert"), **{"task": "classify", "task.path": files / "pairs.csv"} | settings)


def test_no_code_is_run_and_missing_weights_are_named(pretrained, in_tmp):
    shutil.copytree(pretrained("bert")[3:], "copy")
    config = json.loads((in_tmp / "copy/config.json").read_text())
    (in_tmp / "copy/config.json").write_text(json.dumps(config | {"num_hidden_layers": 4}))
    with pytest.raises(InputError, match=r"lack encoder\.layer\.3"):
        zoo.load("hf:copy")
    (in_tmp / "copy/own.py").write_text(f"open({str(in_tmp / 'ran')!r}, 'w')")
    (in_tmp / "copy/config.json").write_text(
        json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}})
    )
    with pytest.raises(InputError, match="Could not load"):
        zoo.load("hf:copy")
    assert not (in_tmp / "ran").exists()


def edited_copy(name, **changes):
    shutil.copytree(name[3:], "copy", dirs_exist_ok=True)
    config = Path("copy/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return "hf:copy"


def test_a_kernel_that_the_config_names_is_not_fetched(pretrained, in_tmp, monkeypatch):
    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel", lambda *_, **__: pytest.fail("fetched"))
    model = zoo.load(edited_copy(pretrained("bert"), attn_implementation="nobody/nothing"))
    assert model.backbone.model.config._attn_implementation == "sdpa"


def test_another_config_with_the_same_weights_is_another_run(pretrained, files, in_tmp):
    on_pairs(edited_copy(pretrained("bert")), files)
    with pytest.raises(InputError, match="configs differ"):
        on_pairs(edited_copy(pretrained("bert"), hidden_act="relu"), files)


def test_letters_that_the_tokenizer_does_not_know_are_refused(pretrained, in_tmp):
    draw = random.Random(0)
    sequences = ["".join(draw.choices("ACGT", k=30)) for _ in range(60)]
    pd.DataFrame({"sequence": sequences, "label": [0, 1] * 30}).to_csv("dna.csv", index=False)
    with pytest.raises(InputError, match="does not know most"):
        zoo.train(init=pretrained("bert"), task={"name": "classify", "path": "dna.csv"})
