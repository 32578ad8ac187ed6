"""ONNX Runtime gives a run's predictions, at sizes that the export has not seen."""

import json

import numpy as np
import onnxruntime
import pandas
import pytest
import torch
from scipy.special import softmax

import zoo
from tests.helpers import SIX, TINY, write_clips, write_images, write_text
from zoo.utils.errors import InputError

SMALL = {"model.dim": 16, "model.depth": 1, "trainer.max_steps": 4, "trainer.eval_every": 4}


def sequences(lengths):
    rng = np.random.default_rng(0)
    return ["".join(rng.choice(list("ACGT"), length)) for length in lengths]


def train_on_dna(mixer):
    pandas.DataFrame({"sequence": sequences(range(20, 80)), "label": ["a", "b"] * 30}).to_csv("dna.csv", index=False)
    return zoo.train(mixer=mixer, task={"name": "classify", "path": "dna.csv"}, out="run", **SMALL).path


def exported(run):
    """Return a function from the model's arguments to the outputs of ONNX Runtime."""
    zoo.export(run, out="onnx", format="onnx")
    session = onnxruntime.InferenceSession("onnx/model.onnx")

    def outputs(*tensors):
        return session.run(None, {one.name: x.numpy() for one, x in zip(session.get_inputs(), tensors, strict=True)})[0]

    return outputs


@pytest.mark.slow
@pytest.mark.parametrize("mixer", [*SIX, "gated_deltanet", "mamba3", {"name": "hyena", "filter_kind": "bands"}])
def test_each_mixer(mixer, in_tmp):
    model, outputs = zoo.load(train_on_dna(mixer)), exported("run")
    for records in (sequences([1]), sequences([64] * 4), sequences([700, 2, 65, 333, 9, 512, 513])):
        got = softmax(outputs(*model.preprocess(records, with_mask=True)), axis=-1)
        np.testing.assert_allclose(got, zoo.predict(model, records)[model.labels], atol=1e-5)
    about = json.loads((in_tmp / "onnx/model.json").read_text())
    assert (about["labels"], about["inputs"]["letters"]) == (["a", "b"], "dna")


@pytest.mark.slow
def test_a_causal_hybrid_that_is_padded_on_the_left(in_tmp):
    task = {"name": "lm", "path": write_text(in_tmp / "text.txt"), "length": 16}
    mixers = ["hyena", {"name": "attention", "window": 5}, "mamba"]
    run = zoo.train(mixer=mixers, task=task, out="run", **SMALL | {"model.depth": 3}).path
    tokens, mask = torch.randint(256, (4, 90)), torch.arange(90) >= torch.tensor([[0], [3], [50], [89]])
    np.testing.assert_allclose(exported(run)(tokens, mask), zoo.load(run)(tokens, mask).detach(), atol=1e-4)


@pytest.mark.slow
def test_a_regression_on_series_is_in_its_units(in_tmp):
    rng = np.random.default_rng(0)
    np.savez("data.npz", x=rng.normal(size=(60, 12, 2)), y=rng.normal(1e6, 2, 60))
    run = zoo.train(mixer="identity", task={"name": "regress", "path": "data.npz"}, out="run", **SMALL).path
    model, series = zoo.load(run), [rng.normal(size=(length, 2)) for length in (5, 70)]
    series[0][2, 1] = np.nan
    got = exported(run)(*model.preprocess(series, with_mask=True))[:, 0]
    np.testing.assert_allclose(got, zoo.predict(model, series).prediction, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("write", [write_images, write_clips])
def test_images_and_clips(write, in_tmp):
    folder = write(in_tmp / "files")
    model = zoo.load(zoo.train(mixer="identity", task={"name": "classify", "path": folder}, out="run", **SMALL).path)
    arguments = model.preprocess(folder, with_mask=True)[: 1 if write is write_images else 2]
    np.testing.assert_allclose(exported("run")(*arguments), model(*arguments).detach(), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "preset", "write"), [("cifar10", "cifar10", write_images), ("speech", "raw_speech", write_clips)]
)
def test_a_stem_and_an_input_that_is_all_zeros(task, preset, write, in_tmp):
    folder, settings = write(in_tmp / "files"), SMALL | {"trainer.batch_size": 2}
    model = zoo.load(
        zoo.train(mixer="identity", task={"name": task, "path": folder}, model=preset, out="run", **settings).path
    )
    inputs, mask = (tensor[:2] for tensor in model.preprocess(folder, with_mask=True))
    inputs[0] = 0
    arguments = [inputs] if write is write_images else [inputs, mask]
    np.testing.assert_allclose(exported("run")(*arguments), model(*arguments).detach(), atol=1e-4, equal_nan=False)


@pytest.mark.slow
def test_the_command_on_a_task_without_padding(zoo_command):
    run = zoo.train(mixer="attention", task="recall", out="run", **TINY).path
    code, printed, _ = zoo_command("export", run, "out=onnx", "format=onnx")
    assert code == 0
    assert "onnxruntime.InferenceSession" in printed
    tokens = torch.randint(4, (7, 50))
    got = onnxruntime.InferenceSession("onnx/model.onnx").run(None, {"inputs": tokens.numpy()})[0]
    np.testing.assert_allclose(got, zoo.load(run)(tokens).detach(), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda x: x * (2 if torch.compiler.is_exporting() else 1), "outputs differ from the run's"),
        (lambda x: x if x.sum() > 0 else -x, "with a free batch and length"),
    ],
)
def test_a_wrong_export_is_not_written(forward, message, in_tmp, own_registries):
    @zoo.register_mixer("mine")
    class Mine(zoo.Mixer):
        def forward(self, x, mask=None):
            return forward(x)

    with pytest.raises(InputError, match=f"mine on classify cannot be exported.*{message}"):
        zoo.export(train_on_dna("mine"), out="onnx", format="onnx")
    assert not (in_tmp / "onnx").exists()


def test_refusals(in_tmp):
    run = zoo.train(mixer="s4d", task="recall", out="run", **TINY).path
    with pytest.raises(InputError, match="s4d cannot be exported to ONNX"):
        zoo.export(run, out="onnx", format="onnx")
    with pytest.raises(InputError, match="Did you mean 'onnx'"):
        zoo.export(run, out="onnx", format="onx")
    assert not (in_tmp / "onnx").exists()
