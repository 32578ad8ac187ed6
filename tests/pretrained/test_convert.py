import json
from pathlib import Path

import pytest
import torch
import transformers

import zoo
from tests.helpers import assert_near
from zoo.conversion import outcome, steps
from zoo.conversion.start import mixer_spec, start_from
from zoo.conversion.teacher import Teacher
from zoo.utils.errors import InputError

FAMILIES = ["bert", "roberta", "distilbert", "gpt2", "llama"]


@pytest.fixture
def convert(pretrained, files, in_tmp, monkeypatch):
    monkeypatch.setattr(outcome, "LENGTHS", (16, 64))

    def run(kind, mixer, out="run", steps=4, **settings):
        trainer = {"max_steps": steps, "eval_examples": 16, "batch_size": 4, "precision": "fp32", "lr": 5e-3}
        files_and_sizes = {"text": files / "text.txt", "out": out, "task": {"length": 16}, "trainer": trainer}
        return zoo.convert(pretrained(kind), mixer=mixer, **files_and_sizes, **settings)

    return run


def measured(run="run"):
    return json.loads(Path(run, "conversion.json").read_text())


@pytest.mark.parametrize("kind", FAMILIES)
@torch.no_grad()
def test_the_projections_are_those_of_the_layer(pretrained, kind):
    """A single token attends to itself alone."""
    teacher = Teacher(zoo.load(pretrained(kind)))
    x, y = teacher.activations(torch.tensor([[5], [9]]), [1])[1]
    own = teacher.projections(1)
    assert_near(own.output(own.value(x)), y, 1e-5)


@torch.no_grad()
def test_attention_starts_as_the_teachers_own(pretrained):
    teacher = Teacher(zoo.load(pretrained("gpt2")))
    x, y = teacher.activations(torch.randint(40, (3, 12)), [0])[0]
    mixer = zoo.create_mixer("attention", dim=16, **mixer_spec({"name": "attention", "rotary": False}, 2, True).options)
    start_from(mixer, teacher.projections(0), x, y)
    assert_near(2 * mixer(x), y, 1e-4)


@pytest.mark.parametrize("name", [name for name in zoo.list_mixers() if name != "identity"])
def test_every_mixer_starts_with_outputs_of_about_the_right_size(pretrained, name):
    teacher = Teacher(zoo.load(pretrained("gpt2" if name == "causal_orchid" else "bert")))
    x, y = teacher.activations(torch.randint(40, (8, 12)), [0])[0]
    mixer = zoo.create_mixer(name, dim=16, **mixer_spec({"name": name}, 2, name == "causal_orchid").options)
    start_from(mixer, teacher.projections(0), x, y)
    assert 0.05 < mixer(x).std((0, 1)).mean() / y.std((0, 1)).mean() < 5


@pytest.mark.parametrize(("kind", "mixer"), [("bert", "orchid"), ("roberta", "m2"), ("distilbert", "gla")])
def test_an_encoder_comes_close_reads_any_length_and_exports(convert, kind, mixer):
    result = convert(kind, mixer, steps=60)
    quality = measured()["quality"]
    assert quality["teacher"] == pytest.approx(1)
    assert quality["student"] == pytest.approx(result.test["cosine"], abs=1e-4)
    assert 1 > quality["no mixing"] > 0.8
    assert result.test["loss"] < json.loads(Path("run/first-stage/result.json").read_text())["test"]["loss"] < 0.1
    texts = ["w1 w2 .", " ".join(f"w{number % 30}" for number in range(300))]
    zoo.export("run", out="model")
    model, tokenizer = (
        transformers.AutoModel.from_pretrained("model"),
        transformers.AutoTokenizer.from_pretrained("model"),
    )
    expected = [model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0) for text in texts]
    assert_near(torch.from_numpy(zoo.embed("run", texts)), torch.stack(expected), 1e-4)


@pytest.mark.parametrize(("kind", "mixer", "layers"), [("gpt2", "hyena", None), ("llama", "gated_deltanet", [0, 2])])
def test_a_decoder_generates_the_same_with_and_without_the_cache(convert, zoo_command, kind, mixer, layers):
    convert(kind, mixer, layers=layers)
    zoo.export("run", out="model")
    model, prompt = (
        transformers.AutoModelForCausalLM.from_pretrained("model"),
        torch.tensor([[2] * (kind == "llama") + [6, 7, 8]]),
    )
    count = 10 if layers else 60  # beyond the 48 positions
    options = {"max_new_tokens": count, "eos_token_id": None, "return_dict_in_generate": True, "output_logits": True}
    cached, plain = (model.generate(prompt, use_cache=use, **options) for use in (True, False))
    assert_near(torch.cat(cached.logits), torch.cat(plain.logits), 1e-4)
    printed = zoo_command("generate", "run", "prompt=w1 w2 w3", "tokens=10", "temperature=0")[1]
    assert printed.split() == transformers.AutoTokenizer.from_pretrained("model").convert_ids_to_tokens(
        plain.sequences[0, prompt.shape[1] - 3 :][:13]
    )


@pytest.mark.parametrize(
    ("ratios", "words"),
    [
        ((0.97, 1.01, 0.99, 1.5, 3), "to within 10%, from 16 tokens on, and is clearly faster from about 400."),
        ((0.5, 0.95, 0.8, 0.95, 1.0), "from 1,024 tokens on."),
        ((0.5, 0.5, 0.5, 0.5, 0.8), "slower than the teacher at 4,096"),
        ((1.2, 1.2, 1.2, 2, 3), "faster than the teacher at every length"),
    ],
)
def test_a_tie_in_speed_is_called_one(ratios, words):
    rows = [
        {"length": n, "teacher_ms": ratio, "student_ms": 1} for n, ratio in zip(outcome.LENGTHS, ratios, strict=True)
    ]
    assert words in outcome.break_even_in_words({"by_length": rows})


@pytest.mark.parametrize(("metric", "is_worse"), [("cosine", True), ("perplexity", False)])
def test_a_student_below_the_floor_is_told_so(metric, is_worse):
    words = outcome.quality_in_words({"metric": metric, "quality": {"teacher": 1, "student": 0.8, "no mixing": 0.9}})
    assert ("no better than no mixing" in words) == is_worse


def test_the_layer_that_loses_most_stays_and_the_run_is_an_ordinary_one(convert, files, zoo_command):
    convert("bert", "orchid", keep=1)
    damage = json.loads(Path("run/first-stage/damage.json").read_text())
    assert measured()["layers"] == sorted(sorted(range(3), key=damage.__getitem__)[:2])
    status, printed, _ = zoo_command("audit", "run", "seconds=0.1", "inputs=2")
    assert (status, printed.count("convolution  forward"), printed.count("attention    forward")) == (0, 2, 1)
    task = {"name": "classify", "path": files / "pairs.csv", "input": "a"}
    assert zoo.train(init="run", task=task, trainer={"max_steps": 2}, out="tuned").mixer == "orchid"
    assert len(zoo.results(".")) == 2


@pytest.mark.parametrize("stage", [steps.LayerStepper, steps.ModelStepper])
def test_a_stopped_conversion_resumes_to_the_same_weights(convert, monkeypatch, stage):
    convert("bert", "orchid", "whole", steps=12)
    advance = stage.advance

    def killed(self, step, batch):
        if step == 2:
            raise SystemExit
        advance(self, step, batch)

    with monkeypatch.context() as patch:
        patch.setattr("zoo.training.trainer.Trainer._save_if_due", zoo.training.trainer.Trainer._save)
        patch.setattr(stage, "advance", killed)
        with pytest.raises(SystemExit):
            convert("bert", "orchid", steps=12)
    convert("bert", "orchid", steps=12)
    whole, resumed = (zoo.load(run).state_dict() for run in ("whole", "run"))
    assert all(torch.equal(whole[name], resumed[name]) for name in whole)


def test_no_mixing_can_be_trained_as_the_floor(convert):
    assert convert("bert", "identity", keep=1).test["cosine"] < 1


@pytest.mark.parametrize(
    ("kind", "mixer", "settings", "message"),
    [
        ("gpt2", "orchid", {}, "Orchid cannot be causal"),
        ("mpnet", "orchid", {}, "its attention is not that of BERT"),
        ("bert", "orchid", {"keep": 3}, "keep must be below 3"),
        ("bert", "orchid", {"layers": [3]}, "from 0 to 2"),
        ("bert", "orchid", {"keep": 1, "layers": [0]}, "only one of the two"),
        ("bert", {"name": "orchid", "transfrom": "dft"}, {}, "Did you mean 'mixer.transform'"),
    ],
)
def test_bad_requests_are_named_and_leave_nothing(convert, in_tmp, kind, mixer, settings, message):
    with pytest.raises(InputError, match=message):
        convert(kind, mixer, **settings)
    assert not list(in_tmp.iterdir())


@pytest.mark.slow
def test_a_converted_encoder_is_served_from_its_onnx_files_alone(convert):
    import onnxruntime
    from tokenizers import Tokenizer

    convert("bert", "orchid")
    zoo.export("run", out="served", format="onnx")
    text = " ".join(f"w{number % 30}" for number in range(90))
    tokens = torch.tensor([Tokenizer.from_file("served/tokenizer.json").encode(text).ids])
    inputs = {"inputs": tokens.numpy(), "mask": (tokens >= 0).numpy()}
    (got,) = onnxruntime.InferenceSession("served/model.onnx").run(None, inputs)
    assert_near(torch.from_numpy(got), torch.from_numpy(zoo.embed("run", [text])), 1e-4)
