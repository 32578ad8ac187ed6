"""One table, saved in every format and dialect, gives the same records and the same splits."""

import csv
import gzip
import random
import tempfile
from pathlib import Path

import numpy as np
import pandas
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from zoo.tasks.classify import Classify

WORDS = ["café", 'a 5" screen', "yes, no", "x;y", "a|b", "1+1=2", "naïve", "it's", "7", "€"]


def as_csv(name="a.csv", title="", **dialect):
    def save(table, folder):
        encoding = dialect.get("encoding", "utf-8")
        text = title + table.to_csv(**{"index": False} | {k: v for k, v in dialect.items() if k != "encoding"})
        (folder / name).write_bytes((gzip.compress if name.endswith(".gz") else bytes)(text.encode(encoding)))
        return {"path": folder / name} | ({"encoding": encoding} if encoding == "cp1252" else {})

    return save


def by_pandas(name, method, **options):
    def save(table, folder):
        getattr(table, method)(folder / name, **options)
        return {"path": folder / name}

    return save


def as_files(table, folder):
    for split, part in table.groupby("split"):
        part.drop(columns="split").to_csv(folder / f"{split}.csv", index=False)
    return {"path": folder}


def as_npz(table, folder):
    np.savez(folder / "a.npz", **{name: np.array(column.tolist()) for name, column in table.items()})
    return {"path": folder / "a.npz"}


def as_reads(name, record):
    def save(table, folder):
        rows = (record.format(**row, quality="F" * len(row["sequence"])) for row in table.to_dict("records"))
        (folder / name).write_text("".join(rows))
        return {"path": folder / name}

    return save


def without_header(table, folder):
    table.to_csv(folder / "a.csv", index=False, header=False)
    places = dict(zip(("input", "target", "group", "split"), (f"column{n}" for n in range(1, 5)), strict=True))
    return {"path": folder / "a.csv", "header": False} | places


TABLES = [
    as_csv(sep=";", lineterminator="\r\n", encoding="utf-8-sig"),
    as_csv(title="Export of May\n\n", quoting=csv.QUOTE_ALL),
    as_csv(index=True),
    as_csv(encoding="cp1252"),
    as_csv("a.csv.gz"),
    as_csv("a.tsv", sep="\t"),
    as_csv("a.txt", sep="\t", encoding="utf-16"),
    by_pandas("a.jsonl", "to_json", orient="records", lines=True),
    by_pandas("a.json", "to_json", orient="records"),
    by_pandas("a.parquet", "to_parquet"),
    by_pandas("parts", "to_parquet", partition_cols=["split", "label"]),
    by_pandas("a.xlsx", "to_excel", index=False, startrow=1),
    as_files,
    as_npz,
    without_header,
]
READS = [
    as_reads("a.fasta", ">{sequence} [label={label}] [speaker_id={speaker_id}] [split={split}]\n{sequence}\n"),
    as_reads("a.fastq", "@{sequence} label={label} speaker_id={speaker_id} split={split}\n{sequence}\n+\n{quality}\n"),
]


def records_by_split(save, table):
    with tempfile.TemporaryDirectory() as folder:
        task = Classify(**save(table, Path(folder)))
        splits = {name: split.batches(1) for name, split in task.load(0).items()}
        return {
            name: sorted((bytes(batch.inputs[0].tolist()).decode(), task.labels[batch.targets]) for batch in batches)
            for name, batches in splits.items()
        }


@pytest.mark.parametrize("column", ["text", "sequence"])
@settings(max_examples=4, phases=[Phase.generate])
@given(seed=st.integers(0, 10**6), groups=st.integers(12, 30))
def test_every_form_of_a_table_gives_its_records_and_splits(column, seed, groups):
    draw, rows = random.Random(seed), []
    for n in range(60):
        text = " ".join(draw.choices(WORDS, k=5)) if column == "text" else "".join(draw.choices("ACGT", k=20 + n % 5))
        rows.append((text, draw.choice(["hot", "cold"]), f"s{n % groups}", "test" if n % groups < 3 else "train"))
    table = pandas.DataFrame(rows, columns=[column, "label", "speaker_id", "split"])
    expected = records_by_split(as_csv(), table)
    assert expected["test"] == sorted(row[:2] for row in rows if row[3] == "test")
    assert sorted(expected["train"] + expected["validation"]) == sorted(row[:2] for row in rows if row[3] == "train")
    for save in TABLES + READS * (column == "sequence"):
        assert records_by_split(save, table) == expected
