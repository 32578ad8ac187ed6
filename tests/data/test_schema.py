"""Columns get their roles by the rules, or the run stops and prints the command that works."""

import csv
import random
import shlex
from pathlib import Path

import numpy as np
import pandas
import pytest

import zoo
from zoo.data.schema.schema import Schema
from zoo.runs.run import Run
from zoo.tasks.classify import Classify
from zoo.utils.errors import InputError, MissingOptionError

pytestmark = pytest.mark.usefixtures("in_tmp")

COUNT = 60
TINY = ["mixer=identity", "model.dim=8", "trainer.max_steps=1", "out=run"]
STEPS = ["alpha", "beta", "gamma", "delta"]


def dna(seed):
    return "".join(random.Random(seed).choices("ACGT", k=24))


def column(name):
    """Return the cells that a column of this name would have."""
    by_row = {
        "sequence": dna,
        "dna": dna,
        "text": lambda n: f"remark number {n}",
        "label": lambda n: "ab"[n // 4 % 2],
        "family": lambda n: "ab"[n // 4 % 2],
        "id": lambda n: f"r{n}",
        "ID": lambda n: f"p{n // 4}",
        "patient_id": lambda n: f"p{n // 4}",
        "speaker_id": lambda n: f"p{n // 4}",
        "No.": lambda n: n,
        "": lambda n: n,
        "SampleID": lambda n: 7 * n % 61,
        "time": lambda n: n % 4,
        "t": lambda n: n % 4,
        "recording": lambda n: n // 4,
        "premise": lambda n: f"it is said that number {n} holds",
        "claim": lambda n: f"so the number {n} must hold too",
        "day": lambda n: f"2031-05-{1 + n % 28:02}",
        "is_test": lambda n: "NY"[n >= 48],
        "is_val": lambda n: int(36 <= n < 48),
        "is_valid": lambda n: n % 7 != 0,
        "split": lambda n: "test" if n >= 48 else "train",
        "stage": lambda n: "test" if n >= 48 else "train",
        "plate": lambda n: n % 3,
    }.get(name, lambda n: round(random.Random(f"{name}{n}").gauss(0, 1), 3))
    return list(map(by_row, range(COUNT)))


def write(names, file="d.csv", *, header=True):
    with Path(file).open("w", newline="") as stream:
        csv.writer(stream).writerows([names] * header + list(zip(*map(column, names), strict=True)))
    return file


def roles_of(schema):
    roles = vars(schema.roles)
    return {role: " ".join(names) for role, names in roles.items() if names and role != "takes_more_steps"}


def train(file, name="classify", **options):
    task = {"name": name, "path": file, **options}
    return zoo.train(mixer="identity", task=task, model={"dim": 8}, trainer={"max_steps": 1}, out="run").path


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["family", "text"], {"input": "text", "target": "family"}),
        (["id", "dna", "label"], {"input": "dna", "target": "label", "id": "id"}),
        (["", "sequence", "family"], {"input": "sequence", "target": "family", "ignore": "unnamed1"}),
        (["No.", "sequence", "plate", "label"], {"input": "sequence", "target": "label", "ignore": "No. plate"}),
        (["text", "speaker_id", "label"], {"input": "text", "target": "label", "group": "speaker_id"}),
        (["text", "is_test", "label"], {"input": "text", "target": "label", "split": "is_test"}),
        ([*STEPS, "refractive_index", "label"], {"input": " ".join([*STEPS, "refractive_index"]), "target": "label"}),
        (["t10", "t2", "t1", "t3", "label"], {"input": "t1 t2 t3 t10", "target": "label"}),
    ],
)
def test_a_plain_table_needs_no_option(names, expected):
    schema = Classify(path=Path(write(names))).data_schema()
    assert roles_of(schema) == expected
    assert Schema.from_dict(schema.to_dict()) == schema


@pytest.mark.parametrize(
    ("names", "options", "sizes"),
    [
        (["dna", "family"], "task.target=family", None),
        (["sequence", "patient_id", "label"], "task.group=patient_id", [44, 8, 8]),
        (["ID", "sequence", "label"], "task.group=ID", [44, 8, 8]),
        (["sequence", "stage", "label"], "task.split=stage", [44, 4, 12]),
        (["sequence", "is_val", "is_test", "label"], "task.split=[is_test,is_val]", [36, 12, 12]),
        (["sequence", "is_valid", "split", "label"], "task.ignore=[is_valid]", [44, 4, 12]),
        (["recording", "t", *STEPS, "label"], "task.id=recording task.time=t", [11, 2, 2]),
        (["premise", "claim", "label"], "task.input=[premise,claim]", None),
        (["day", "text", "label"], "task.ignore=[day]", None),
        (["No.", *STEPS, "label"], "task.ignore=[No.]", None),
        (["SampleID", *STEPS, "label"], "task.ignore=[SampleID]", None),
        (["patient_id", "time", "alpha", "beta", "label"], "task.id=patient_id task.time=time", [11, 2, 2]),
        (["dna", "stage", "patient_id", "family"], "task.target=family task.split=stage task.group=patient_id", None),
    ],
)
def test_a_doubt_stops_the_run_and_the_printed_command_works(names, options, sizes, zoo_command):
    words = ["train", "task=classify", f"task.path={write(names)}", *TINY]
    code, _, errors = zoo_command(*words)
    command = shlex.split(errors.strip().splitlines()[-1])
    assert (code, command, Path("run").exists()) == (2, ["zoo", *words, *options.split()], False)
    assert all(name in errors for name in names)
    assert zoo_command(*command[1:])[0] == 0
    assert sizes in (None, [len(split) for split in Run.open("run").splits.values()])


def test_a_first_row_that_looks_like_a_record_is_never_lost():
    path = Path(write(["dna", "family"], header=False))
    with pytest.raises(MissingOptionError, match=r"line 1 looks like a record.*task\.header=false"):
        Classify(path=path).load(0)
    for options in ({"header": False}, {}):
        assert sum(map(len, Classify(path=path, target="column2", **options).load(0).values())) == COUNT


def test_a_class_called_target_is_no_header():
    run = train(write(["sequence", "label"]))
    rows = [(f"s{n}", dna(n), ["decoy", "target"][n % 2]) for n in range(6)]
    pandas.DataFrame(rows, columns=["name", "dna", "type"]).to_csv("new.csv", index=False)
    assert zoo.predict(run, "new.csv")["id"].tolist() == [row[0] for row in rows]


def test_an_unknown_word_is_never_false():
    path = Path(write(["text", "is_test", "label"]))
    path.write_text(path.read_text().replace(",Y,", ",WAHR,"))
    with pytest.raises(InputError, match="line 50: is_test is 'WAHR'"):
        Classify(path=path).load(0)


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        (["[0, 10]", "[10, 20]"], ["[0, 10]", "[10, 20]"]),
        (["Food", "Food, Drink"], ["Food", "Food, Drink"]),
        (["a|b", "b|c|a"], ["a", "b", "c"]),
        (["[3]", "[3, 12]"], ["3", "12"]),
    ],
)
def test_only_a_list_or_a_bar_makes_several_labels(labels, names):
    pandas.DataFrame({"text": column("text"), "label": labels * (COUNT // 2)}).to_csv("d.csv", index=False)
    targets = Classify(path=Path("d.csv")).stated_objective()
    assert (list(targets.names), targets.name == "multilabel") == (names, names != labels)


@pytest.mark.parametrize(
    ("files", "classes", "tested"),
    [
        ("E.coli.fa E.faecalis.fa", ["E.coli", "E.faecalis"], 4),
        ("clade2.1.fa.gz clade2.2.fa.gz", ["clade2.1", "clade2.2"], 4),
        ("E.coli E.faecalis", ["E.coli", "E.faecalis"], 4),
        ("pos_train.fa neg_train.fa pos_test.fa neg_test.fa", ["neg", "pos"], 40),
        ("train/cat/a.txt train/dog/a.txt test/cat/a.txt test/dog/a.txt", ["cat", "dog"], 40),
    ],
)
def test_a_file_for_each_class(files, classes, tested):
    for name in files.split():
        (path := Path("data", name)).parent.mkdir(parents=True, exist_ok=True)
        with pandas.io.common.get_handle(path, "w", compression="infer") as handles:
            handles.handle.write("".join(f">seq{n}\n{dna(f'{name}{n}')}\n" for n in range(20)))
    task = Classify(path=Path("data"))
    assert (len(task.load(0)["test"]), task.labels) == (tested, classes)


def test_two_sets_in_one_folder_are_not_joined():
    Path("data").mkdir()
    for name in ("X_TRAIN", "X_TEST", "X_eq_TRAIN", "X_eq_TEST"):
        write(["text", "label"], f"data/{name}.csv")
    with pytest.raises(MissingOptionError, match="several sets: X, X_eq") as caught:
        Classify(path=Path("data")).load(0)
    assert caught.value.options == {"task.path": "data/X_TRAIN.csv", "task.test_path": "data/X_TEST.csv"}


def test_an_array_whose_axes_are_alike_asks_which_is_time():
    np.savez("a.npz", x=np.random.default_rng(0).normal(size=(30, 12, 40)), y=np.arange(30) % 2)
    with pytest.raises(MissingOptionError, match=r"task\.channels_first=true"):
        Classify(path=Path("a.npz")).load(0)
    assert Classify(path=Path("a.npz"), channels_first=False).load(0)["train"].whole().inputs.shape[1:] == (12, 40)


def test_a_long_table_gives_the_series_of_its_array_in_any_order():
    series = np.random.default_rng(0).normal(size=(30, 9, 2))
    np.savez("a.npz", x=series, y=np.arange(30) % 2)
    rows = [(f"r{n}", f"2031-05-{1 + t:02}", *series[n, t], n % 2) for n in range(30) for t in range(9)]
    frame = pandas.DataFrame(rows, columns=["unit", "day", "a", "b", "label"]).sample(frac=1, random_state=0)
    frame.to_csv("long.csv", index=False)
    run = train("long.csv", id="unit", time="day")
    expected = Classify(path=Path("a.npz")).load(0)["test"].whole().inputs
    assert sorted(Run.open(run).splits["test"].whole().inputs.sum((1, 2)).tolist()) == pytest.approx(
        sorted(expected.sum((1, 2)).tolist()), abs=1e-4
    )
    by_id = zoo.predict(run, "long.csv").set_index("id")["0"]
    assert by_id[[f"r{n}" for n in range(30)]].tolist() == pytest.approx(zoo.predict(run, "a.npz")["0"].tolist())
    assert len(zoo.predict(run, frame)) == 30
    pandas.concat([frame, frame[:1]]).to_csv("twice.csv", index=False)
    with pytest.raises(InputError, match="has two rows of one day"):
        zoo.predict(run, "twice.csv")


@pytest.mark.parametrize(
    "names", [["alpha", "beta", "gama", "delta"], STEPS[1:], ["age", "height", "weight", "income"]]
)
def test_new_tables_must_have_the_runs_inputs(names):
    run = train(write([*STEPS, "label"]))
    with pytest.raises(InputError, match="needs the column"):
        zoo.predict(run, write(names, "new.csv"))


def test_free_text_is_never_taken_from_another_column():
    pandas.DataFrame({"question": column("text"), "label": column("label")}).to_csv("d.csv", index=False)
    run = train("d.csv")
    with pytest.raises(InputError, match=r"needs the column question.*task\.input="):
        zoo.predict(run, write(["id", "text"], "new.csv"))
    assert np.array_equal(zoo.embed(run, "new.csv", task={"input": "text"}), zoo.embed(run, "d.csv"))


def test_eval_scores_only_against_the_runs_own_targets(zoo_command):
    train(write(["sequence", "ph", "tm"]), "regress", target=["ph", "tm"])
    code, _, errors = zoo_command("eval", "run", write(["sequence", "tm", "length"], "new.csv"))
    assert (code, "needs the column ph" in errors) == (2, True)


def test_a_missing_mark_is_no_sequence_and_a_named_encoding_is_read(zoo_command):
    run = train(write(["sequence", "label"]))
    Path("new.csv").write_bytes(f"id,sequence\ncafé,{dna(0)}\ngone,#N/A\n".encode("cp1252"))
    assert zoo_command("predict", run, "new.csv")[2].strip().endswith("new.csv task.encoding=cp1252")
    lines = zoo_command("predict", run, "new.csv", "task.encoding=cp1252")[1].splitlines()
    assert (lines[0].startswith("café\t"), lines[1]) == (True, "gone")


def test_columns_keep_their_roles_after_init():
    run = train(write(["sequence", "label", "ph", "patient_id"]), "regress", target="ph", group="patient_id")
    for names, group in ((["patient_id"], {"group": "patient_id"}), ([], {})):
        further = Run.create(
            {"init": run, "task.path": write(["sequence", "label", "ph", *names], "more.csv"), "task.ignore": "label"}
        )
        assert roles_of(further.task.data_schema()) == {"input": "sequence", "target": "ph", "ignore": "label"} | group


@pytest.mark.parametrize("name", ["patient", "sample_id", "id"])
def test_a_group_is_noticed_wherever_it_repeats(name):
    ids = [*range(9000), 8999]
    pandas.DataFrame({name: ids, "text": [f"remark {n}" for n in range(9001)], "label": [n % 2 for n in ids]}).to_csv(
        "d.csv", index=False
    )
    with pytest.raises(MissingOptionError, match=f"task.group={name}"):
        Classify(path=Path("d.csv")).load(0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ignore": "alhpa"}, "Did you mean 'alpha'"),
        ({"time": "t"}, "task.id=recording"),
        ({"split": "text"}, "must be train,"),
    ],
)
def test_an_option_that_does_not_fit_is_named(options, message):
    with pytest.raises(InputError, match=message):
        Classify(
            path=Path(
                write(["recording", "t", "alpha", "label"] if "split" not in options else ["text", "dna", "label"])
            ),
            **options,
        ).load(0)


def test_a_held_out_file_is_never_dropped_or_scored_against_another_column(zoo_command):
    Path("data").mkdir()
    pandas.read_csv(write(["text", "label", "plate"])).to_parquet("data/train.parquet")
    new = pandas.DataFrame({"text": ["one", "two"], "label": ["a", "b"]})
    new.to_csv("data/test.csv", index=False)
    assert len(Classify(path=Path("data")).load(0)["test"]) == 2
    new.rename(columns={"label": "class"}).to_csv("data/test.csv", index=False)
    with pytest.raises(InputError, match=r"test\.csv needs the column label"):
        Classify(path=Path("data")).load(0)
    pandas.read_csv("d.csv").assign(target="a").to_csv("d.csv", index=False)
    train("d.csv", target="label")
    new.rename(columns={"label": "target"}).to_csv("new.csv", index=False)
    assert "needs the column label" in zoo_command("eval", "run", "new.csv")[2]


def test_settings_are_resolved_without_the_data():
    from zoo.settings.resolve import resolve

    assert resolve({"task": "classify", "task.path": "not yet there.csv"}).task["path"].name == "not yet there.csv"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "sizes"),
    [
        ("japanese_vowels", [243, 27, 370]),
        ("banking77", [8997, 1000, 3080]),
        ("gue/mouse_tf_0", [6478, 810, 810]),
        ("glue/SST-2/dev.tsv", [698, 87, 87]),
        ("speech_commands", [3520, 440, 440]),
        ("cifar10_lossless", [1801, 199, 1000]),
    ],
)
def test_real_data_needs_only_its_path(path, sizes, real_data):
    assert [len(split) for split in Classify(path=real_data / path).load(0).values()] == sizes
