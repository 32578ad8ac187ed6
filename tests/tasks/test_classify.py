"""`task=classify` and `task=regress`, from a user's files to scores and predictions."""

import csv
import json

import numpy as np
import pytest
import soundfile
import torch
from sklearn import metrics

import zoo
from tests.helpers import SIX, assert_near, tone, write_clips, write_images, write_tokenizer
from zoo.data.loader import TrainingBatches
from zoo.runs.run import Run
from zoo.tasks.classify import Classify
from zoo.training import stopping, trainer
from zoo.training.api import evaluate_run
from zoo.utils.errors import InputError

pytestmark = pytest.mark.usefixtures("in_tmp")


def train(steps=1, mixer="orchid", name="classify", out="run", **task):
    options = {"max_steps": steps, "eval_every": max(steps // 4, 1), "batch_size": 16}
    return zoo.train(
        mixer=mixer, task={"name": name, "token_dropout": 0, **task}, model={"dim": 16}, trainer=options, out=out
    )


def write_table(name, rows):
    with open(name, "w", encoding="utf-8", newline="") as stream:  # noqa: PTH123
        csv.writer(stream).writerows(rows)
    return name


def read_table(name):
    with open(name, encoding="utf-8-sig", newline="") as stream:  # noqa: PTH123
        return list(csv.reader(stream))


def genes(count=200, seed=0):
    """The class is the last letter, so a cut would lose it."""
    rng = np.random.default_rng(seed)
    return [
        (f"g{n}", "".join(rng.choice(list("AC"), rng.integers(15, 40))) + "GT"[n % 2], "GT"[n % 2])
        for n in range(count)
    ]


def gene_table(name="genes.csv", **options):
    return write_table(name, [("id", "sequence", "label"), *genes(**options)])


def texts_of(split):
    inputs, _, mask = split.whole()
    lengths = [inputs.shape[1]] * len(inputs) if mask is None else mask.sum(1)
    return [bytes(row[:length].tolist()).decode() for row, length in zip(inputs, lengths, strict=True)]


def test_from_a_table_to_scores_and_predictions_for_a_fasta_file(zoo_command, in_tmp):
    result = train(60, path=gene_table(), test_path=gene_table("held.csv", count=50, seed=1))
    assert (result.test["examples"], result.test["accuracy"], result.test["auroc"]) == (50, 1, 1)
    assert result.details["G"] == {"precision": 1, "recall": 1, "f1": 1, "examples": 25}
    new = genes(7, seed=2)
    (in_tmp / "new.fa").write_text("".join(f">{name} x\n{gene.lower()}\n" for name, gene, _ in new) + ">empty\n")
    for file in ("genes.csv", "held.csv"):
        (in_tmp / file).unlink()
    code, _, errors = zoo_command("predict", "run", "new.fa", "out=out/p.csv")
    header, *rows, last = read_table("out/p.csv")
    assert (code, header, last, "such as empty" in errors) == (
        0,
        ["id", "prediction", "G", "T"],
        ["empty", "", "", ""],
        True,
    )
    assert [row[:2] for row in rows] == [[name, label] for name, _, label in new]
    with pytest.warns(UserWarning, match="Left blank"):
        assert zoo.predict("run", "new.fa")["G"][:7].tolist() == pytest.approx([float(row[2]) for row in rows])
    assert zoo_command("embed", "run", "new.fa", "new.fa", "out=v.npy")[0] == 0
    vectors = np.load("v.npy")
    assert (vectors.shape, np.isnan(vectors).any(1).tolist()) == ((16, 16), ([False] * 7 + [True]) * 2)


@pytest.mark.parametrize("mixer", SIX)
def test_a_record_does_not_depend_on_its_batch(mixer):
    train(mixer=mixer, path=gene_table(count=30))
    alone = [write_table(f"{name}.csv", [("id", "sequence"), (name, gene)]) for name, gene, _ in genes(30)[:3]]
    for call in (zoo.embed, lambda *given: zoo.predict(*given)[["G", "T"]].to_numpy()):
        together, apart = call("run", "genes.csv")[:3], np.concatenate([call("run", file) for file in alone])
        assert_near(torch.tensor(together), torch.tensor(apart), 1e-5)


def test_clips_keep_their_lengths_and_do_not_depend_on_their_batch(in_tmp):
    soundfile.write(write_clips(in_tmp / "clips") / "low/long.wav", tone(300, 2.505), 16_000)
    train(path="clips")
    assert max(int(split.lengths.max()) for split in Run.open("run").splits.values()) == 251
    files = "clips/low/s1_nohash_0.wav", "clips/low/long.wav"
    assert_near(torch.tensor(zoo.embed("run", *files)[:1]), torch.tensor(zoo.embed("run", files[0])), 1e-5)


def test_images_in_folders_with_the_classes_numbered_as_in_training(in_tmp):
    assert train(12, path=write_images(in_tmp / "images")).test["accuracy"] == 1
    assert zoo.predict("run", "images")["prediction"].tolist() == ["green"] * 10 + ["red"] * 10


def test_a_regression_far_from_zero_with_two_targets(in_tmp):
    rng = np.random.default_rng(0)
    levels, rows = rng.normal(size=(300, 2)), []
    for first, second in levels:
        series = 5000 + 100 * ([first, second] + 0.1 * rng.normal(size=(rng.integers(5, 12), 2)))
        rows.append(json.dumps({"series": series.tolist(), "time": 1.7e9 + 20 * first, "mass": 1e-3 * (5 + second)}))
    (in_tmp / "a.jsonl").write_text("\n".join(rows))
    result = train(150, name="regress", path="a.jsonl", target=["time", "mass"])
    assert min(scores["r2"] for scores in result.details.values()) > 0.9
    assert result.details["time"]["baseline_rmse"] == pytest.approx(20, rel=0.4)
    predicted = zoo.predict("run", "a.jsonl")
    assert metrics.r2_score(1.7e9 + 20 * levels[:, 0], predicted["prediction_time"]) > 0.9
    model = zoo.load("run")
    (in_tmp / "one.jsonl").write_text(rows[0])
    assert model(model.preprocess("one.jsonl"))[0].tolist() == pytest.approx(predicted.iloc[0, 1:].tolist())


@pytest.mark.parametrize("form", ["list", "text", "columns"])
def test_several_labels(form):
    rng, rows = np.random.default_rng(0), []
    for n in range(160):
        labels = [letter for letter in "xyz" if rng.random() < 0.5] or ["x"]
        cells = {"list": [str(labels)], "text": [" | ".join(labels)], "columns": [int(c in labels) for c in "xyz"]}
        rows.append([f"{n} " + " ".join(3 * letter for letter in labels), *cells[form]])
    names = list("xyz") if form == "columns" else ["tags"]
    result = train(160, path=write_table("a.csv", [["text", *names], *rows]), target=names)
    assert result.test["micro_f1"] == result.test["auroc"] == 1 > result.test["baseline_micro_f1"] > 0.5
    expected = ["|".join(word[0] for word in row[0].split()[1:]) for row in rows]
    assert zoo.predict("run", "a.csv")["prediction"].tolist() == expected


def test_the_scores_are_those_of_scikit_learn_and_a_weak_run_says_so(capsys):
    rng = np.random.default_rng(0)
    rows = [("id", "sequence", "label"), *((name, gene, rng.choice(list("aabc"))) for name, gene, _ in genes(90, 1))]
    write_table("test.csv", [rows[0], *((name, gene + "A", label) for name, gene, label in rows[1:])])
    result = train(path=write_table("train.csv", rows), test_path="test.csv")
    true, predicted = [row[2] for row in rows[1:]], zoo.predict("run", "test.csv")["prediction"]
    assert result.test["macro_f1"] == pytest.approx(metrics.f1_score(true, predicted, average="macro"))
    assert result.test["mcc"] == pytest.approx(metrics.matthews_corrcoef(true, predicted))
    assert result.test["baseline_macro_f1"] == pytest.approx(metrics.f1_score(true, ["a"] * 90, average="macro"))
    assert "does not beat that baseline" in capsys.readouterr().out


def test_the_best_weights_are_kept_also_across_a_resume(monkeypatch):
    monkeypatch.setattr(stopping, "merit", lambda scores: scores["loss"])  # the worst, which come first
    unbroken, validate = train(40, path=gene_table(), out="unbroken"), trainer.Trainer._validate

    def stop_halfway(self):
        validate(self)
        if self.progress.step == 20:
            self.interrupted.set()

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(trainer.Trainer, "_validate", stop_halfway)
        train(40, path="genes.csv")
    resumed = train(40, path="genes.csv")
    assert (resumed.best_step, resumed.test) == (10, unbroken.test)
    assert evaluate_run("run", {})["validation"]["loss"] == pytest.approx(resumed.validation["loss"])


def test_the_budget_follows_the_data_and_yields_to_the_user():
    small, large = (Run.create({"task": "classify", "task.path": gene_table(count=n)}).config for n in (100, 5000))
    assert 300 <= small.trainer.max_steps < large.trainer.max_steps / 10
    assert Run.create({"task": "classify", "task.path": "genes.csv", "trainer": "quick"}).config.trainer.max_steps == 10


def test_batches_are_grouped_by_length_and_an_epoch_has_every_record(in_tmp):
    split = Classify(path=in_tmp / gene_table()).load(0)["train"]
    batches = [TrainingBatches(split, lambda inputs, generator: inputs, 0, 16)[step] for step in range(10)]
    assert sum(batch.inputs.numel() for batch in batches) < 1.1 * split.lengths.sum()
    seen = {bytes(row[row > 0].tolist()).decode() for batch in batches for row in batch.inputs}
    assert seen == set(texts_of(split))


def test_copies_and_groups_stay_in_one_split(in_tmp):
    rows = [(f"{n // 2} said patient{n // 10}", f"p{n // 10}", "ab"[n // 2 % 2]) for n in range(300)]
    write_table("a.csv", [("text", "patient", "label"), *rows])
    for options, key, count in (
        ({"ignore": "patient"}, str, 150),
        ({"group": "patient"}, lambda text: text.split()[-1], 30),
    ):
        kept = [set(map(key, texts_of(split))) for split in Classify(path=in_tmp / "a.csv", **options).load(0).values()]
        assert sum(map(len, kept)) == len(set.union(*kept)) == count


def test_a_column_of_splits_is_honoured_and_what_is_left_out_is_named(in_tmp):
    rows = [(f"text {n}", "ab"[n % 2], "Test" if n < 6 else "train") for n in range(40)]
    write_table("a.csv", [("text", "label", "split"), *rows, ("text 0", "a", "train"), ("more text", "", "train")])
    with pytest.warns(UserWarning, match="line 4[23]") as caught:
        splits = Classify(path=in_tmp / "a.csv").load(0)
    assert (texts_of(splits["test"]), len(caught)) == ([row[0] for row in rows[:6]], 2)
    assert sorted(texts_of(splits["train"]) + texts_of(splits["validation"])) == sorted(row[0] for row in rows[6:])


def test_a_folder_with_a_file_per_class_and_a_held_out_file_inside(in_tmp):
    (in_tmp / "data").mkdir()
    for label in "GT":
        records = "".join(f">{name}\n{gene}\n" for name, gene, own in genes(60) if own == label)
        (in_tmp / f"data/{label}.fasta").write_text(records)
    task = Classify(path=in_tmp / "data")
    test = task.load(0)["test"]
    assert [task.labels[target] for target in test.whole().targets] == [text[-1] for text in texts_of(test)]

    (in_tmp / "tables").mkdir()
    gene_table("tables/all.csv")
    gene_table("tables/final_test.csv", count=8, seed=1)
    with pytest.raises(InputError, match=r"final_test\.csv may be held out"):
        Classify(path=in_tmp / "tables").load(0)
    splits = Classify(path=in_tmp / "tables", test_path=in_tmp / "tables/final_test.csv").load(0)
    assert [len(split) for split in splits.values()] == [180, 20, 8]


def test_a_data_set_on_the_hub(in_tmp, monkeypatch):
    for part in ("one", "two"):
        (in_tmp / "hub" / part).mkdir(parents=True)
        gene_table(f"hub/{part}/train.csv")
        gene_table(f"hub/{part}/test.csv", count=9, seed=1)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *given, **options: str(in_tmp / "hub"))
    assert len(Classify(dataset="owner/name/two").load(0)["test"]) == 9
    with pytest.raises(InputError, match="several parts: one, two"):
        Classify(dataset="owner/name").load(0)


def test_a_run_keeps_its_tokenizer_and_cuts_only_when_asked(in_tmp):
    rows = [(f"orchid {'hyena ' * n}mamba", n % 2) for n in range(20)]
    train(
        path=write_table("a.csv", [("text", "label"), *rows]),
        tokenizer=str(write_tokenizer(in_tmp / "t.json")),
        max_length=5,
    )
    (in_tmp / "t.json").unlink()
    write_table("new.csv", [("text",), ("mamba orchid hyena hyena hyena hyena",)])
    assert zoo.load("run").preprocess("new.csv").tolist() == [[3, 1, 2, 2, 2]]


def test_users_text_stays_text_and_no_data_is_overwritten(zoo_command, in_tmp):
    names = ["=SUM(A1)", "\x1b[2J"]
    write_table("a.csv", [("id", "text", "label"), *((f"@{n}", f"text {n}", names[n % 2]) for n in range(20))])
    assert "\x1b" not in zoo_command("train", "task=classify", "task.path=a.csv", "trainer=quick", "out=run")[1]
    assert "\x1b" not in zoo_command("predict", "run", "a.csv")[1]
    for _ in range(2):
        assert zoo_command("predict", "run", "a.csv", "out=p.csv")[0] == 0
    assert ("'=SUM(A1)" in read_table("p.csv")[0], read_table("p.csv")[1][0]) == (True, "'@0")
    before = (in_tmp / "a.csv").read_bytes()
    assert "would be overwritten" in zoo_command("predict", "run", "p.csv", "out=a.csv")[2]
    assert (in_tmp / "a.csv").read_bytes() == before


def test_a_suite_ranks_and_audits_mixers_on_a_users_file(zoo_command, in_tmp):
    rows = [(gene, 900 + gene.count("A") / len(gene)) for _, gene, _ in genes(60)]
    write_table("a.csv", [("sequence", "y"), *rows])
    suite = "mixers: [gla, orchid]\ntasks: {mine: {task: regress, task.path: a.csv}}\nseeds: [0, 1]\nlrs: [0.01]\n"
    (in_tmp / "mine.yaml").write_text(suite)
    code, out, _ = zoo_command("leaderboard", "suite=mine.yaml", "trainer.max_steps=2", "model.dim=8")
    assert (code, "Test rmse" in out) == (0, True)
    run = next(in_tmp.glob("leaderboards/mine/runs/regress-gla-*"))
    assert zoo_command("audit", run, "cuts=all", "untrained=false")[0] == 0
    entropy = json.loads((run / "ess.json").read_text())["reports"][0]["measurements"][0]["entropy"]
    cuts = [sum(value is not None for value in sample[0]) for sample in entropy]
    assert cuts == (Run.open(run).examples(8).mask.sum(1) - 1).tolist()


def test_eval_scores_a_new_file_without_what_was_trained_on(zoo_command, in_tmp):
    train(60, path=gene_table())
    trained = [(gene, gene[-1]) for gene in texts_of(Run.open("run").splits["train"])[:5]]
    new = [(gene, label) for _, gene, label in genes(12, seed=3)]
    write_table("new.csv", [("dna", "family"), *trained, *new, ("ACGTACGT", "unheard of")])
    assert "needs the column label" in zoo_command("eval", "run", "new.csv")[2]
    (in_tmp / "genes.csv").unlink()
    code, out, errors = zoo_command("eval", "run", "new.csv", "task.target=family")
    assert (code, "accuracy 100.0%  (12 examples" in out, "whose group was: 5" in errors) == (0, True, True)
    write_table("prose.csv", [("id", "text"), (1, "where is my card"), (2, "is it late")])
    with pytest.raises(InputError, match="reads DNA or RNA letters"):
        zoo.predict("run", "prose.csv")
    (in_tmp / "lines.txt").write_text("".join(f"{gene}\n" for gene, _ in new))
    assert zoo.predict("run", "lines.txt")["prediction"].tolist() == [label for _, label in new]


@pytest.mark.parametrize("has_header", [True, False])
def test_a_run_on_a_wide_table_predicts_for_series_in_other_forms(has_header):
    series = np.random.default_rng(0).normal(size=(20, 8)).round(3)
    header = [["label", *(f"t{n}" for n in range(5))]] * has_header
    write_table("a.csv", [*header, *([n % 2, *row[:5]] for n, row in enumerate(series))])
    train(path="a.csv", target="label" if has_header else "column1")
    np.save("short.npy", series[:, :5])
    np.save("long.npy", series)
    expected = zoo.embed("run", "short.npy")
    for file in ("a.csv", write_table("bare.csv", series[:, :5])):
        assert zoo.embed("run", file) == pytest.approx(expected, abs=1e-5)
    if has_header:
        write_table("long.csv", [[f"t{n}" for n in range(8)], *series])
        assert zoo.embed("run", "long.csv") == pytest.approx(zoo.embed("run", "long.npy"), abs=1e-5)
