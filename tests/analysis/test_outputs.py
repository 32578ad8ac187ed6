"""What `zoo predict` and `zoo export` write loses nothing, and destroys nothing."""

import random
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from sklearn import metrics

import zoo
from zoo.data.codecs.classes import matthews_correlation
from zoo.utils.io import writing_atomically

pytestmark = pytest.mark.usefixtures("in_tmp")

SEQUENCES = ["".join(random.Random(n).choices("ACGT", k=20)) for n in range(40)]


def train(name="classify", **columns):
    pandas.DataFrame(columns).to_csv("d.csv", index=False)
    return zoo.train(task={"name": name, "path": "d.csv"}, model={"dim": 8}, trainer={"max_steps": 3}, out="run")


def test_the_csv_keeps_signed_classes_and_a_changed_one_is_not_overwritten(zoo_command):
    train(sequence=SEQUENCES, label=["-1", "+1"] * 20)
    for file in ("d.csv", "d.csv"):
        assert zoo_command("predict", "run", file, "out=p.csv")[0] == 0
    assert list(pandas.read_csv("p.csv").columns) == ["id", "prediction", "+1", "-1"]
    Path("p.csv").write_text(changed := Path("p.csv").read_text("utf-8").replace("line 2", "checked"), "utf-8")
    assert "was changed" in zoo_command("predict", "run", "d.csv", "out=p.csv")[2]
    assert Path("p.csv").read_text("utf-8") == changed


def test_a_target_far_from_zero_keeps_its_digits_in_the_csv_and_in_an_export(zoo_command):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    import zoo.hf

    result = train("regress", sequence=SEQUENCES, label=1.7e9 + np.arange(40) / 4)
    expected = zoo.predict("run", "d.csv").prediction.to_numpy()
    zoo_command("predict", "run", "d.csv", "out=p.csv")
    assert pandas.read_csv("p.csv").prediction.to_numpy() == pytest.approx(expected, abs=1e-4, rel=0)
    zoo.export("run", out="model")
    tokens = AutoTokenizer.from_pretrained("model")(SEQUENCES, return_tensors="pt")
    logits = AutoModelForSequenceClassification.from_pretrained("model")(**tokens).logits
    assert logits.flatten().tolist() == pytest.approx(expected, abs=1e-3, rel=0)
    assert result.test["baseline_r2"] < 0


def test_an_exported_pair_is_joined_and_cut_as_in_the_run():
    from transformers import AutoTokenizer

    import zoo.hf

    pandas.DataFrame({"q": [f"why {n}" for n in range(40)], "a": "so it is", "label": [0, 1] * 20}).to_csv("d.csv")
    task = {"name": "classify", "path": "d.csv", "input": ["q", "a"], "max_length": 12}
    zoo.export(zoo.train(task=task, model={"dim": 8}, trainer={"max_steps": 1}).path, out="model")
    tokenizer = AutoTokenizer.from_pretrained("model")
    assert bytes(tokenizer("why is that", "because", truncation=True).input_ids) == b"why is that\n"
    assert bytes(tokenizer(["a "], ["b"]).input_ids[0]) == b"a\nb"


def test_a_prediction_that_is_not_finite_is_named():
    train(**{f"t{n}": np.random.default_rng(n).normal(size=40) for n in range(4)}, label=[0, 1] * 20)
    Path("new.csv").write_text("id,t0,t1,t2,t3\nfine,1,0,1,0\nfilled,1,1e39,1,0\n")
    with pytest.warns(UserWarning, match="not finite.*such as filled"):
        assert zoo.predict("run", "new.csv").prediction.isna().tolist() == [False, True]


def test_two_writers_of_one_file_do_not_mix():
    with writing_atomically(Path("p.csv")) as first, writing_atomically(Path("p.csv")) as second:
        first.write(b"first")
        second.write(b"the second")
    assert [file.read_text() for file in Path().iterdir()] == ["first"]


def test_an_export_works_after_a_kill_and_names_a_full_disk(zoo_command, monkeypatch):
    train(sequence=SEQUENCES, label=[0, 1] * 20)
    Path("model/.abc.partial").mkdir(parents=True)
    Path("model/tokenizer.json").write_text("half")
    assert zoo_command("export", "run", "out=model")[0] == 0
    assert not list(Path("model").glob(".*"))
    assert zoo_command("export", "run", "out=model")[0] == 2

    def fail(*given):
        raise Exception("No space left on device (os error 28)")

    monkeypatch.setattr("transformers.PreTrainedModel.save_pretrained", fail)
    code, _, errors = zoo_command("export", "run", "out=other")
    assert (code, errors.count("\n"), "No space left" in errors, Path("other").exists()) == (1, 1, True, False)


def test_a_task_with_a_label_for_each_position_predicts(own_registries, zoo_command):
    @zoo.register_task("tagged")
    class Tagged(zoo.SyntheticTask):
        labels = ["low", "high"]  # noqa: RUF012

        def __init__(self):
            super().__init__(vocab=2, seq_len=16, validation_examples=8, test_examples=8)

        def sample(self, count, generator):
            tokens = torch.randint(2, (count, 16), generator=generator)
            return tokens, tokens

        def read(self, file):
            return torch.tensor(list(map(int, file.read_text())))

    zoo.train(mixer="identity", task="tagged", trainer={"max_steps": 30}, out="run")
    Path("a").write_text("011")
    Path("b").write_text("10")
    assert zoo.predict("run", "a", "b").prediction.tolist() == ["low high high", "high low"]
    assert zoo_command("predict", "run", "b")[1] == "b\thigh low\n"


@pytest.mark.parametrize("classes", [1, 2, 30])
def test_matthews_correlation_is_that_of_scikit_learn(classes):
    true, noise = np.random.default_rng(0).integers(classes, size=(2, 200))
    predicted = np.where(np.arange(200) % 3, true, noise)
    assert matthews_correlation(true, predicted) == pytest.approx(metrics.matthews_corrcoef(true, predicted))
