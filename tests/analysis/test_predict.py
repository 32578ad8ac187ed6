"""Records in memory give what the same records in a file give."""

import json
import shutil

import numpy as np
import pandas
import pytest
import torch
from PIL import Image

import zoo
from tests.helpers import TINY, write_clips, write_images
from zoo.utils.errors import InputError

SMALL = {"mixer": "hyena", "model.dim": 16, "model.depth": 1, "trainer.max_steps": 2, "trainer.eval_every": 2}
DNA = ["ACGTTGCA", "ggua", "TTTTACGATCGATCGGA"]


def train(folder, task, path):
    return zoo.train(task={"name": task, "path": path}, out=folder / "run", **SMALL).path


@pytest.fixture(scope="module")
def dna_run(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("dna"), np.random.default_rng(0)
    sequences = ["".join(rng.choice(list("ACGT"), 20 + n % 7)) for n in range(60)]
    pandas.DataFrame({"sequence": sequences, "label": ["a", "b"] * 30}).to_csv(folder / "data.csv", index=False)
    return train(folder, "classify", folder / "data.csv")


@pytest.fixture(scope="module")
def series_run(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("series"), np.random.default_rng(0)
    np.savez(folder / "data.npz", x=rng.normal(size=(60, 12, 2)), y=rng.normal(1000, 50, 60))
    return train(folder, "regress", folder / "data.npz")


def assert_same(run, data, file, *, with_ids=False):
    expected, model = zoo.predict(run, file), zoo.load(run)
    assert expected.iloc[:, -1].nunique() > 1
    columns = expected.columns[0 if with_ids else 1 :]
    for source in (run, model):
        result = zoo.predict(source, data).reset_index(drop=True)
        pandas.testing.assert_frame_equal(result[columns], expected[columns], check_exact=True)
    np.testing.assert_array_equal(zoo.embed(model, data), zoo.embed(run, file))


@pytest.mark.parametrize("kind", [list, tuple, np.array, pandas.Series])
def test_strings(dna_run, tmp_path, kind):
    (tmp_path / "new.txt").write_text("\n".join(DNA))
    assert_same(dna_run, kind(DNA), tmp_path / "new.txt")


def test_predictions_line_up_with_a_shuffled_table(dna_run):
    frame = pandas.DataFrame({"sequence": DNA}, index=[2, 0, 7])
    expected = zoo.predict(dna_run, DNA)["a"].tolist()
    for data in (frame, frame["sequence"], frame.rename_axis("id")):
        assert frame.assign(a=zoo.predict(dna_run, data)["a"])["a"].tolist() == expected


def test_tables_keep_their_ids(dna_run, tmp_path):
    frame = pandas.DataFrame({"id": [7, 8, 9], "weight": [0.5, 1, 2], "Sequence": DNA})
    frame.to_csv(tmp_path / "new.csv", index=False)
    for data in (frame, frame.set_index("id"), frame.to_dict("records")):
        assert_same(dna_run, data, tmp_path / "new.csv", with_ids=True)


@pytest.mark.parametrize("kind", [np.array, torch.tensor, list, np.ndarray.tolist])
def test_series_are_predicted_in_their_targets_units(series_run, tmp_path, kind):
    series = np.random.default_rng(1).normal(size=(4, 9, 2))
    series[1, 5:] = series[2, 3, 0] = np.nan
    np.save(tmp_path / "new.npy", series)
    assert_same(series_run, kind(series), tmp_path / "new.npy")
    assert zoo.predict(zoo.load(series_run), kind(series)).prediction.between(500, 1500).all()


def test_series_of_several_lengths(series_run, tmp_path):
    series = [np.random.default_rng(length).normal(size=(length, 2)) for length in (3, 11)]
    (tmp_path / "new.json").write_text(json.dumps([{"x": one.tolist()} for one in series]))
    assert_same(series_run, series, tmp_path / "new.json")


def test_images(tmp_path):
    run = train(tmp_path, "classify", write_images(tmp_path / "images"))
    files = sorted((tmp_path / "images/red").iterdir())
    images = [Image.open(file).copy() for file in files]
    for data in (files, [file.read_bytes() for file in files], images, np.stack(images)):
        assert_same(run, data, tmp_path / "images/red")
    with pytest.raises(InputError, match=r"row 0 holds an array \(3, 32, 32\)"):
        zoo.predict(run, np.zeros((1, 3, 32, 32)))


def test_clips(tmp_path):
    run = train(tmp_path, "classify", write_clips(tmp_path / "clips"))
    assert_same(run, sorted((tmp_path / "clips/low").iterdir()), tmp_path / "clips/low")


@pytest.mark.parametrize("missing", ["", None, np.nan, pandas.NA])
def test_an_empty_record_keeps_its_row(dna_run, missing):
    with pytest.warns(UserWarning, match="such as the data, row 1"):
        table = zoo.predict(dna_run, [DNA[0], missing, DNA[1]])
    assert table.a.isna().tolist() == [False, True, False]


def test_a_loaded_model_needs_no_folder_and_keeps_its_mode(dna_run, tmp_path):
    model = zoo.load(shutil.copytree(dna_run, tmp_path / "copy")).train()
    shutil.rmtree(tmp_path / "copy")
    pandas.testing.assert_frame_equal(zoo.predict(model, DNA * 9), zoo.predict(dna_run, DNA * 9), check_exact=True)
    assert all(module.training for module in model.modules())


def test_preprocess_gives_the_batch_that_is_predicted(dna_run):
    model = zoo.load(dna_run)
    for records in (DNA, DNA[:1]):
        inputs, mask = model.preprocess(records, with_mask=True)
        assert mask.sum(1).tolist() == list(map(len, records))
        probabilities = model(inputs, mask).softmax(-1).detach()
        np.testing.assert_allclose(probabilities, zoo.predict(model, records)[model.labels], atol=1e-6)
    with pytest.raises(InputError, match="row 1 is empty"):
        model.preprocess(["ACGT", ""], with_mask=True)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "has no records"),
        ({"sequence": DNA}, "not a dict"),
        (["ACGT", 3], "row 1 holds a value of type int"),
        (np.zeros((2, 5), int), r"row 0 holds an array \(5,\)"),
        ([{"sequence": "ACGT"}, "ACGT"], "every record is a dict"),
        (["hello there", "how are you?"], "reads DNA or RNA letters"),
        (pandas.DataFrame({"width": [1], "height": [2]}), "needs the column sequence"),
        (pandas.DataFrame([DNA[:2]], columns=["sequence"] * 2), "several columns named sequence"),
        ("ACGT", "does not exist"),
        pytest.param("ACGT" * 200, "goes in a list of its own", id="long"),
    ],
)
def test_bad_data_is_named(dna_run, data, message):
    with pytest.raises(InputError, match=message):
        zoo.predict(dna_run, data)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (np.ones(9), "a single record in a list of its own"),
        (np.ones((2, 9, 3)), "3 channels, where 2 are expected"),
        (np.full((2, 9, 2), np.inf), "infinite value"),
        (np.ones((2, 9, 2), complex), "real numbers"),
    ],
)
def test_bad_series_are_named(series_run, data, message):
    with pytest.raises(InputError, match=message):
        zoo.embed(series_run, data)


def test_bad_models_are_named(dna_run, in_tmp):
    with pytest.raises(InputError, match="not a Linear"):
        zoo.predict(torch.nn.Linear(1, 1), DNA)
    with pytest.raises(InputError, match="has its plugins already"):
        zoo.predict(zoo.load(dna_run), DNA, plugins=["mine.py"])
    with pytest.raises(InputError, match="reads no records from a list"):
        zoo.embed(zoo.train(mixer="identity", task="recall", **TINY).path, DNA)
