"""What a run, its base or its teacher was trained on is never held out."""

import random
import tempfile
import warnings
from pathlib import Path

import pandas
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import zoo
from zoo.runs.run import Run
from zoo.tasks.classify import Classify
from zoo.utils.errors import InputError

QUICK = {"trainer": {"max_steps": 1, "quiet": True, "batch_size": 4}}
NEW = {"mixer": "gla", "model": {"dim": 8, "depth": 1}, **QUICK}
HELD_OUT = ("validation", "test")


def dna(draw, length=24):
    return "".join(draw.choices("ACGT", k=length))


def texts(run, split):
    """Return the records of a split as the model gets them."""
    run = Run.open(run)
    if run.task.data_schema().targets is None:
        return set("".join(run.task.text.chunks(split)).splitlines())
    return {bytes(batch.inputs[0].tolist()).decode() for batch in run.splits[split].batches(1)}


def more_rows(draw, rows, count, *, copies, groups, stated):
    """Append rows, of which some are copies of earlier ones, and some of earlier groups."""
    for _ in range(count):
        earlier = draw.choice(rows) if rows else None
        is_copy, is_related = (earlier and draw.random() < share for share in (copies, groups))
        sequence, patient = earlier[0] if is_copy else dna(draw), earlier[1] if is_related else f"p{len(rows)}"
        split = "test" if draw.random() < stated else "train"
        rows.append((sequence, patient, split, draw.choice("ab"), draw.choice("xyz")))


@settings(max_examples=10, phases=[Phase.generate])
@given(
    seed=st.integers(0, 10**6),
    copies=st.sampled_from([0, 0.15]),
    groups=st.sampled_from([0, 0.4]),
    stated=st.sampled_from([0, 0.1]),
    restate=st.booleans(),
)
def test_no_chain_of_runs_holds_out_what_any_of_them_trained_on(seed, copies, groups, stated, restate):
    draw, rows, trained = random.Random(seed), [], set()
    with tempfile.TemporaryDirectory() as name, warnings.catch_warnings(action="ignore"):
        path = Path(name, "d.csv")

        def grow(count):
            more_rows(draw, rows, count, copies=copies, groups=groups, stated=stated)
            table = pandas.DataFrame(rows, columns=["sequence", "patient", "split", "label", "other"])
            if restate and stated and len(rows) > count:  # the user now calls other rows the test split
                table.loc[::11, "split"] = "test"
            table.sample(frac=1, random_state=len(rows)).to_csv(path, index=False)

        def check(result):
            trained.update(texts(result.path, "train"))
            held_out = [texts(result.path, split) for split in HELD_OUT]
            assert all(held_out)
            assert not trained & set.union(*held_out)
            if not copies:  # then a sequence tells its patient
                patients = [{row[1] for row in rows if row[0] in own} for own in (trained, set.union(*held_out))]
                assert not set.intersection(*patients)
            return result.path

        files = {"path": path, "group": "patient"}
        grow(150)
        base = check(zoo.train(task={"name": "mlm", "length": 8, **files}, out=Path(name, "base"), **NEW))
        tuned = check(zoo.train(init=base, task={"name": "classify", **files}, out=Path(name, "tuned"), **QUICK))
        grow(60)
        other = check(zoo.train(init=tuned, task={"target": "other"}, out=Path(name, "other"), **QUICK))
        grow(60)
        check(zoo.distill(other, state_size=1, out=Path(name, "student"), **QUICK))


@pytest.fixture
def table(in_tmp):
    draw = random.Random(0)
    rows = [(dna(draw, 40), f"p{n // 4}", "ab"[n % 2]) for n in range(120)]
    pandas.DataFrame(rows, columns=["sequence", "patient", "label"]).to_csv("d.csv", index=False)
    return {"name": "classify", "path": "d.csv", "group": "patient"}


def test_cutting_records_changes_no_split(table):
    whole, cut = (zoo.train(task=table | {"max_length": most}, **NEW).path for most in (None, 30))
    assert {text[:30] for text in texts(whole, "test")} == texts(cut, "test")


def test_eval_leaves_out_the_records_and_groups_of_the_base_without_its_files(table, zoo_command):
    base = zoo.train(task=table, out="base", **NEW)
    draw, old = random.Random(1), pandas.read_csv("d.csv")
    old.assign(sequence=[dna(draw) for _ in range(120)], patient=range(120)).to_csv("more.csv", index=False)
    zoo.train(init="base", task=table | {"path": "more.csv"}, out="tuned", **QUICK)
    old.assign(sequence=[dna(draw) for _ in range(120)]).to_csv("same patients.csv", index=False)
    old.drop(columns="patient").to_csv("same records.csv", index=False)
    Path("d.csv").unlink()
    unseen = f"({base.validation['examples'] + base.test['examples']} examples"
    assert unseen in zoo_command("eval", "tuned", "same patients.csv")[1]
    assert "task.ignore=[patient]" in zoo_command("eval", "tuned", "same records.csv")[2]
    assert unseen in zoo_command("eval", "tuned", "same records.csv", "task.ignore=[patient]")[1]


def test_eval_on_a_grown_file_keeps_the_training_records_out(table):
    run = zoo.train(task=table, **NEW).path
    trained, tested, old = texts(run, "train"), texts(run, "test"), pandas.read_csv("d.csv")
    more = old.assign(sequence=old.sequence.str[::-1], patient=old.patient + "b")
    pandas.concat([more, old]).to_csv("d.csv", index=False)
    assert tested < texts(run, "test")
    assert not trained & texts(run, "test")


def test_groups_that_pretraining_did_not_know_leave_nothing_to_score(table):
    zoo.train(task={"name": "mlm", "path": "d.csv", "ignore": "patient", "length": 8}, out="base", **NEW)
    with pytest.raises(InputError, match=r"No validation examples are left.*same task\.group"):
        zoo.train(init="base", task=table, **QUICK)


def test_a_stated_split_keeps_its_groups_out_of_training(table):
    pandas.read_csv("d.csv").assign(split=["test"] * 6 + ["train"] * 114).to_csv("d.csv", index=False)
    with pytest.warns(UserWarning, match="Not trained on: 2 records of held-out groups"):
        assert sum(map(len, Classify(path=Path("d.csv"), group="patient").load(0).values())) == 118


def test_lines_of_a_pretraining_text_are_not_held_out_later(in_tmp):
    draw = random.Random(0)
    lines = [f"Remark {n} says that {dna(draw)} is here." for n in range(200)]
    Path("a.txt").write_text("\n".join(lines))
    base = zoo.train(task={"name": "lm", "path": "a.txt", "length": 8}, out="base", **NEW).path
    trained = texts(base, "train") & set(lines)
    pandas.DataFrame({"text": lines, "label": ["a", "b"] * 100}).to_csv("d.csv", index=False)
    tuned = zoo.train(init=base, task={"name": "classify", "path": "d.csv"}, **QUICK).path
    Path("b.txt").write_text("\n".join([*lines[:-30], *(x for n in range(30) for x in (lines[n], dna(draw, 50)))]))
    further = zoo.train(init=base, task={"path": "b.txt"}, **QUICK).path
    assert len(trained) > 170
    for run in (tuned, further):
        assert not trained & (texts(run, "test") | texts(run, "validation"))


def test_a_table_that_was_read_as_text_is_not_scored(table):
    zoo.train(task={"name": "mlm", "path": "d.csv", "as_text": True, "length": 8}, out="base", **NEW)
    with pytest.raises(InputError, match=r"task\.as_text=false"):
        zoo.train(init="base", task=table, **QUICK)


def test_a_long_record_is_pretrained_on_whole_or_not_at_all(in_tmp):
    draw = random.Random(0)
    Path("a.fa").write_text("".join(f">r{n} {'ab'[n % 2]}\n{dna(draw, 5000)}\n" for n in range(60)))
    base = zoo.train(task={"name": "mlm", "path": "a.fa", "length": 8}, out="base", **NEW).path
    tuned = Run.create({"init": base, "task": {"name": "classify", "path": "a.fa"}})
    assert {bytes(row.tolist()).decode() for row in tuned.splits["test"].whole().inputs} == texts(base, "test")


def test_a_blank_group_is_refused(table):
    frame = pandas.read_csv("d.csv")
    frame.assign(patient=frame.patient.mask(frame.patient.duplicated())).to_csv("d.csv", index=False)
    with pytest.raises(InputError, match=r"90 records have no patient, such as .*line 3"):
        zoo.train(task=table, **NEW)


def test_a_series_is_known_in_another_precision_and_after_it_has_grown(in_tmp, zoo_command):
    draw = random.Random(0)
    rows = [(n // 6, n % 6, t, draw.gauss(0, 1), n % 2) for n in range(60) for t in range(9)]
    frame = pandas.DataFrame(rows, columns=["subject", "trial", "t", "x", "label"])
    frame[frame.t < 8].to_csv("d.csv", index=False)
    zoo.train(task={"name": "classify", "path": "d.csv", "id": ["subject", "trial"], "time": "t"}, out="run", **NEW)
    frame.to_csv("grown.csv", index=False)
    frame[frame.t < 8].astype({"x": "float32"}).assign(trial=frame.trial + 10).to_parquet("renamed.parquet")
    for file in ("grown.csv", "renamed.parquet"):
        assert "(12 examples" in zoo_command("eval", "run", file)[1]
    assert zoo.predict("run", "d.csv").id[7] == "1 1"


def test_a_pair_is_known_in_either_order(table, zoo_command):
    zoo.train(task=table | {"input": ["sequence", "patient"], "group": None}, out="run", **NEW)
    assert "(24 examples" in zoo_command("eval", "run", "d.csv", "task.input=[patient,sequence]")[1]


def test_records_that_are_cut_alike_stay_in_one_split(table):
    frame = pandas.read_csv("d.csv")
    frame.assign(sequence=[frame.sequence[n // 4][:30] + own[30:] for n, own in enumerate(frame.sequence)]).to_csv(
        "d.csv"
    )
    run = zoo.train(task=table | {"max_length": 30, "group": None, "ignore": "patient"}, **NEW).path
    assert not texts(run, "train") & texts(run, "test")


def test_records_that_a_later_run_read_as_text_are_not_held_out_again(table):
    zoo.train(task=table, out="first", **NEW)
    zoo.train(init="first", task={"name": "mlm", "path": "d.csv", "as_text": True, "length": 8}, out="second", **QUICK)
    with pytest.raises(InputError, match="examples are left"):
        zoo.train(init="second", task=table, **QUICK)


def test_lines_of_rna_are_known_as_records(table):
    frame = pandas.read_csv("d.csv").drop(columns="patient")
    frame.to_csv("d.csv", index=False)
    Path("a.txt").write_text("\n".join(frame.sequence).lower().replace("t", "u"))
    zoo.train(task={"name": "mlm", "path": "a.txt", "length": 8}, out="base", **NEW)
    run = zoo.train(init="base", task={"name": "classify", "path": "d.csv"}, **QUICK).path
    assert not set(frame.sequence[:108]) & (texts(run, "test") | texts(run, "validation"))
