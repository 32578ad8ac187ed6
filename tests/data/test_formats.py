"""A file gives the clean file's result however it was saved, or a message that names the cause."""

import bz2
import gzip
import json
import lzma

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from zoo.data.sources.names import stated_splits
from zoo.data.sources.numbers import decimal_mark, to_number
from zoo.tasks.classify import Classify, Regress
from zoo.utils.errors import InputError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

RANDOM = np.random.default_rng(0)
TEXTS = [(f'Card {n}, "café" is late; why?', "late" if n % 2 else "lost") for n in range(20)]
GENES = [("".join(RANDOM.choice(list("ACGT"), 25 + n)), f"family{n % 2}") for n in range(20)]
SERIES, LEVELS = RANDOM.normal(size=(20, 6)).round(2), 1000 + 50.25 * np.arange(20)


def load(folder, name, content, task=Classify, **options):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    made = task(path=folder / name, **options)
    return made, [split.whole().tensors() for split in made.load(0).values()]


def assert_same(one, other):
    assert one[0].labels == other[0].labels
    torch.testing.assert_close(one[1], other[1], equal_nan=True)


def table(rows, mark=",", header=("text", "label")):
    def cell(text):
        return '"{}"'.format(text.replace('"', '""')) if mark in text or '"' in text else text

    return "".join(mark.join(cell(str(value)) for value in row) + "\n" for row in [header, *rows] if row)


def json_lines(rows):
    return "".join(json.dumps({"text": text, "label": label}) + "\n" for text, label in rows)


def fasta(rows, header="s{n} {label}"):
    return "".join(f">{header.format(n=n, label=label)}\n{gene}\n" for n, (gene, label) in enumerate(rows))


SAVED_TEXTS = {
    "semicolons.csv": table(TEXTS, ";"),
    "excel.csv": ("sep=;\n" + table(TEXTS, ";")).replace("\n", "\r\n").encode("utf-8-sig"),
    "utf16.TSV": table(TEXTS, "\t").encode("utf-16"),
    "bare quotes.tsv": "text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in TEXTS),
    "title.csv": "Support tickets,\nexported on Monday\n\n" + table(TEXTS),
    "empty rows.csv": table(TEXTS).replace("late\n", "late\n,\n\n"),
    "title with a comma.csv": "Tickets, March\n" + table(TEXTS),
    "joined.csv": table(TEXTS[:9]) + table(TEXTS[9:]),
    "index.csv": table([(n, *row) for n, row in enumerate(TEXTS)], header=("", " Text", "LABEL ")),
    "other target.csv": table([row[::-1] for row in TEXTS], header=("intent", "text")),
    "other input.txt": table(TEXTS, "\t", header=("message", "Target")).encode("utf-16"),
    "a.csv.gz": gzip.compress(table(TEXTS).encode()),
    "a.jsonl": json_lines(TEXTS).replace("}\n", "}\n\n"),
    "a.jsonl.bz2": bz2.compress(json_lines(TEXTS).encode()),
    "a.json": json.dumps([{"text": text, "meta": {"intent": label}} for text, label in TEXTS], indent=1),
}


@pytest.mark.parametrize("name", SAVED_TEXTS)
def test_texts(name, tmp_path):
    clean = load(tmp_path, "clean.csv", table(TEXTS))
    inputs, targets, mask = clean[1][0]
    assert (bytes(inputs[0][mask[0]].tolist()).decode(), clean[0].labels[targets[0]]) in TEXTS
    assert_same(load(tmp_path, name, SAVED_TEXTS[name]), clean)


SAVED_GENES = {
    "lower.fa": fasta([(gene.lower(), label) for gene, label in GENES]),
    "wrapped.FASTA": fasta([(f"{gene[:10]}\n{gene[10:]} \n", label) for gene, label in GENES]).replace("\n", "\r\n"),
    "rna.fna.xz": lzma.compress(fasta([(gene.replace("T", "U"), label) for gene, label in GENES]).encode()),
    "pipes.fa": fasta(GENES, "s{n}|{label}"),
    "attributes.fa": fasta(GENES, "s{n} length={n} [label={label}] a title"),
    "semicolons.fa": fasta(GENES, "s{n};size={n};label={label};"),
    "reads.seq": fasta(GENES),
    "reads.csv": fasta(GENES),
    "reads.fq.gz": gzip.compress("".join(f"@{x} {y}\n{x}\n+\n{'@' * len(x)}\n" for x, y in GENES).encode()),
    "table.csv": table([(gene.lower(), label) for gene, label in GENES], header=("dna", "label")),
    "spaced.csv": table([(" ".join(gene), label) for gene, label in GENES]),
    "k-mers.csv": table([(" ".join(x[n : n + 3] for n in range(len(x) - 2)), y) for x, y in GENES]),
}


@pytest.mark.parametrize("name", SAVED_GENES)
def test_sequences(name, tmp_path):
    assert_same(load(tmp_path, name, SAVED_GENES[name]), load(tmp_path, "clean.fasta", fasta(GENES)))


def wide(number="{:.2f}".format, mark=",", order=range(6)):
    rows = [[*(number(series[n]) for n in order), number(level)] for series, level in zip(SERIES, LEVELS, strict=True)]
    return table(rows, mark, [*(f"t{n}" for n in order), "label"])


def in_cells(form):
    return table(
        [(form(series), level) for series, level in zip(SERIES, LEVELS, strict=True)], header=("signal", "label")
    )


SAVED_SERIES = {
    "decimal commas.csv": wide(lambda x: f"{x:.2f}".replace(".", ","), ";"),
    "grouped.csv": wide("{:,.2f}".format),
    "german.csv": wide(lambda x: f"{x:,.2f}".translate(str.maketrans(",.", ".,"))),
    "shuffled.csv": wide(order=[3, 0, 5, 1, 4, 2]),
    "lists.csv": in_cells(lambda series: str(series.tolist())),
    "printed.csv": in_cells(str),
    "spaces.csv": in_cells(lambda series: " ".join(map(str, series))),
    "a_TRAIN.tsv": table([(y, *x) for x, y in zip(SERIES, LEVELS, strict=True)], "\t", ()),
    "a_TRAIN.txt": "".join(f"  {y:e}  {'  '.join(map(str, x))}\n" for x, y in zip(SERIES, LEVELS, strict=True)),
    "a.arff": "@relation a\n"
    + "".join(f"@attribute {name} numeric\n" for name in [*(f"att{n}" for n in range(6)), "target"])
    + "@data\n% a comment\n"
    + wide().partition("\n")[2],
    "stamps.ts": "@timeStamps true\n@targetLabel true\n@data\n"
    + "".join(
        ",".join(f"(2031-05-04 09:0{n}:00,{value})" for n, value in enumerate(x)) + f":{y}\n"
        for x, y in zip(SERIES, LEVELS, strict=True)
    ),
    "a.ts": "@targetLabel true\n@data\n"
    + "".join(f"{','.join(map(str, x))}:{y}\n" for x, y in zip(SERIES, LEVELS, strict=True)),
}


@pytest.mark.parametrize("name", [*SAVED_SERIES, "a.npz", "X.npy", "a.parquet"])
def test_series(name, tmp_path):
    np.savez(tmp_path / "a.npz", x=SERIES, y=LEVELS)
    np.save(tmp_path / "X.npy", SERIES[..., None])
    np.save(tmp_path / "y.npy", LEVELS)
    pyarrow.parquet.write_table(pyarrow.table({"values": SERIES.tolist(), "label": LEVELS}), tmp_path / "a.parquet")
    saved = load(tmp_path, name, SAVED_SERIES.get(name) or (tmp_path / name).read_bytes(), Regress)
    clean = load(tmp_path, "clean.csv", wide(), Regress)
    torch.testing.assert_close(saved[1], clean[1])
    inputs, targets = clean[1][0]
    assert [inputs.mean(), inputs.std(correction=0), targets.mean()] == pytest.approx([0, 1, 0], abs=1e-5)


@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)])
def test_the_longer_axis_is_time_and_an_archive_keeps_its_splits(axes, tmp_path):
    series, labels = RANDOM.normal(size=(30, 9, 2)), np.arange(30) % 2
    saved = series.transpose(axes)
    np.savez(tmp_path / "a.npz", x_train=saved[:24], y_train=labels[:24], x_test=saved[24:], y_test=labels[24:])
    task = Classify(path=tmp_path / "a.npz")
    inputs = task.load(0)["test"].whole().inputs.numpy()
    assert inputs * task.data_schema().inputs.std + task.data_schema().inputs.mean == pytest.approx(
        series[24:], abs=1e-5
    )


def test_arff_with_quotes_where_needed_and_a_relational_series(tmp_path):
    head = "@relation a\n@attribute x relational\n@attribute a numeric\n@attribute b numeric\n@end x\n"
    rows = "".join(f"'{n},1\\n2,?\\n3,4',{['hot', chr(39) + 'très cold' + chr(39)][n % 2]}\n" for n in range(20))
    task, splits = load(tmp_path, "a.arff", f"{head}@attribute class {{hot,'très cold'}}\n@data\n{rows}")
    assert (task.labels, splits[0][0].shape) == (["hot", "très cold"], (16, 2, 3))
    assert splits[0][0][0].isnan().nonzero().tolist() == [[1, 1]]


def test_a_gap_is_missing_and_the_end_is_padding(tmp_path):
    lines = "".join(f"{n},?,3:4,5,{n}:{'ab'[n % 2]}\n" if n < 10 else f"{n},?:1,?:{'ab'[n % 2]}\n" for n in range(20))
    task, ((inputs, _, mask), *_) = load(tmp_path, "a.ts", f"@classLabel true a b\n@data\n{lines}")
    assert set(mask.sum(1).tolist()) == {1, 3}
    assert inputs[mask[:, 2]].isnan().nonzero()[:, 1:].unique(dim=0).tolist() == [[1, 0]]
    assert task.encoder(4)(inputs).isfinite().all()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", table(TEXTS) + "one, too many,late\n", r"a\.csv, line 22 has 3 fields"),
        ("a.csv", table(TEXTS) + '"never closed,late\n', "line 22: unclosed quote"),
        ("a.csv", table(TEXTS).encode("cp1252"), "not UTF-8 at line 2"),
        (
            "a.csv",
            table([(*row, row[0]) for row in TEXTS], header=("premise", "label", "claim")),
            "to be the input.*premise, label, claim",
        ),
        (
            "a.csv",
            table([(*row, row[1]) for row in TEXTS], header=("text", "a", "b")),
            "could be a, b.*Add task.target=a",
        ),
        ("a.csv", table([(f"{n}.png", n % 2) for n in range(20)], header=("file", "label")), "lists files"),
        ("a.csv", table([(f"text {n}", n / 7) for n in range(40)]), "use task=regress"),
        ("a.csv", "text,label\n", "has no records"),
        ("a.csv.gz", gzip.compress(table(TEXTS).encode())[:-30], "damaged archive"),
        ("a.jsonl", json_lines(TEXTS) + '{"text": \n', r"a\.jsonl, line 21 is not valid JSON"),
        ("a.fasta", fasta(GENES) + ">bad x\nAC1T\n", "line 42 has '1' in a sequence"),
        ("a.fasta", fasta(GENES) + ">long family0\n" + "A" * 300_000, "line 41 is longer than the limit of 262,144"),
        ("a.fasta", fasta(GENES, "s{n}"), "no column for the target"),
        ("a.ts", "@classLabel true a\n@data\n1,x:a\n", "line 3 has a value that is not a number"),
        ("a.ts", "@timeStamps true\n@data\n(0,1),(1,2),(5,3)\n", "line 3 has time stamps that are not evenly"),
        ("a.fq", "@a x\nACGT\n+\nFFFF\n@b y\nACGT\n+\nFF\n", "line 5 does not start a FASTQ record"),
        ("a.arff", "@relation a\n@attribute a numeric\n@data\n1\nx\n", "line 5 cannot be read as ARFF"),
        ("a.xlsx", b"junk", "not a readable workbook"),
        ("a.jsonl", json_lines(TEXTS) + '{"text":' + "[" * 100_000, "line 21 is nested more than"),
        ("a.jsonl", json_lines(TEXTS) + '{"label":' + "1" * 5000 + "}", "thousands of digits, from line 21"),
        ("a.csv", table([*GENES, ("the cat sat on it", "family0")]), "line 22 has 'E', in"),
        ("a.csv", table([*GENES, ("ACGT", "#REF!")]), "line 22: label is #REF!"),
        ("a.csv", table([(x, [n % 3 for n in range(len(x))]) for x, _ in GENES]), "a label for each position"),
        ("a.npz", b"junk", "not a readable NumPy file"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 45 else "",
)
def test_a_fault_is_named(name, content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load(tmp_path, name, content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (table([(f"text {n}", f"1,{n:03}") for n in range(20)], ";"), "line 2: label is '1,000', whose comma"),
        (table([(f"text {n}", f"{900 + 10 * n:,}".replace(",", ".")) for n in range(20)]), "'1.000', whose point"),
        (table([(f"text {n}", n) for n in range(20)]) + "Total,190\n", "line 22 sums up"),
        (wide() + "1,2,3,oops,5,6,7\n", "line 22: t3 is 'oops'"),
        (wide(lambda x: f"({-x})" if x < 0 else x), r"line 2: t\d is '\(.*not a number"),
        (wide() + "Total,2,3,4,5,6,7\n", "line 22 sums up"),
    ],
    ids=range(6),
)
def test_a_number_that_is_in_doubt_is_named(content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load(tmp_path, "a.csv", content, Regress)


@given(st.lists(st.floats(-1e9, 1e9), min_size=1, max_size=5), st.sampled_from(["{:.2f}", "{:,.2f}"]), st.booleans())
def test_numbers_read_back_in_either_convention(numbers, form, is_german):
    cells = [form.format(number).translate(str.maketrans(",.", ".," if is_german else ",.")) for number in numbers]
    assert [to_number(cell, decimal_mark([cells])) for cell in cells] == pytest.approx(numbers, abs=0.0051)


@pytest.mark.parametrize(
    ("names", "splits"),
    [
        ("train.csv dev.csv test-00000-of-00001.parquet", "train validation test"),
        ("wiki.train.raw wiki.valid.raw wiki.test.raw", "train validation test"),
        ("Vowels_TRAIN.ts Vowels_TEST.ts", "train test"),
        ("reviews.csv reviewsTest.csv.gz", "None test"),
        ("trainset/a.fa testset/a.fa eval/a.fa", "train test validation"),
        ("rnatrain.csv rnatest.csv", "train test"),
        ("train.csv eval.csv", "train test"),
        ("contest.csv night_train.csv", "None None"),
    ],
)
def test_names_that_state_a_split(names, splits):
    stated, hints = stated_splits(names.split())
    assert (" ".join(map(str, stated.values())), hints) == (splits, [])


@pytest.mark.parametrize(
    ("column", "marks"), [("stage", ("training", "testing")), ("split", ("", "test")), ("is_test", (0, 1))]
)
def test_a_split_that_is_stated_late_in_a_file(column, marks, tmp_path):
    rows = [(f"text {n}", "ab"[n >= 500 and n % 2], marks[n >= 900]) for n in range(937)]
    options = {"split": column} if column == "stage" else {}
    assert len(load(tmp_path, "a.csv", table(rows, header=("text", "kind", column)), **options)[1][2][0]) == 37


def test_steps_that_only_some_records_have_are_kept(tmp_path):
    rows = [(n, 1, 2, 3, 4 if n == 2999 else "", n % 2, "ab"[n % 2]) for n in range(3000)]
    task, _ = load(
        tmp_path,
        "a.csv",
        table(rows, header=("t1", "t2", "t3", "t4", "t5", "label_number", "label")),
        ignore="label_number",
    )
    assert sorted(torch.cat([split.lengths for split in task.load(0).values()]).tolist())[-2:] == [4, 5]


def test_stray_quotes_in_a_tsv_swallow_no_records(tmp_path):
    texts = ['"It begins', *(f"text {n}" for n in range(20)), 'a screen of 5"']
    _, splits = load(tmp_path, "a.tsv", "text\tlabel\n" + "".join(f"{t}\t{n % 2}\n" for n, t in enumerate(texts)))
    assert sum(len(tensors[0]) for tensors in splits) == 22


@pytest.mark.parametrize("form", [str, json.dumps, "|".join, lambda labels: str(np.array(labels))])
def test_labels_however_their_list_was_printed(form, tmp_path):
    rows = [(f"[2024-01-{n}] a log line", form(["joy", "it's"][: 1 + n % 2])) for n in range(20)]
    assert load(tmp_path, "a.csv", table(rows))[0].labels == ["it's", "joy"]
