import gzip
import json
import random

import numpy as np
import pandas
import pytest

import zoo
from zoo.data.splits import SPLITS
from zoo.tasks.text import LanguageModel, MaskedLanguageModel

DRAW = random.Random(0)
SEQUENCES = ["".join(DRAW.choices("ACGT", k=DRAW.randint(30, 60))) for _ in range(60)]


def lines(task):
    return {split: "".join(task.text.chunks(split)).splitlines() for split in SPLITS}


def write_fasta(path, sequences):
    path.write_text("".join(f">r{n} family\n{own[:25]}\n{own[25:]}\n" for n, own in enumerate(sequences)))
    return path


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.jsonl", "a.parquet", "a.fa.gz", "a.npz", "folder"])
def test_every_format_gives_the_same_text(name, in_tmp):
    expected, path = lines(LanguageModel(path=write_fasta(in_tmp / "clean.fasta", SEQUENCES))), in_tmp / name
    rna = [sequence.lower().replace("t", "u") for sequence in SEQUENCES]
    table = pandas.DataFrame({"id": range(60), "dna": rna, "label": ["a b c", "d e f"] * 30})
    writers = {
        "a.csv": lambda: table.to_csv(path, index=False, sep=";", encoding="utf-8-sig"),
        "a.tsv": lambda: table.to_csv(path, index=False, sep="\t"),
        "a.jsonl": lambda: path.write_text("".join(json.dumps({"dna": own}) + "\n" for own in rna)),
        "a.parquet": lambda: table.to_parquet(path),
        "a.fa.gz": lambda: path.write_bytes(gzip.compress((in_tmp / "clean.fasta").read_bytes())),
        "a.npz": lambda: np.savez(path, x=np.array(rna)),
        "folder": lambda: (path.mkdir(), write_fasta(path / "a.fa", rna[:9]), write_fasta(path / "b.fa", rna[9:])),
    }
    writers[name]()
    assert lines(MaskedLanguageModel(path=path)) == expected
    assert sorted(line for own in expected.values() for line in own) == sorted(SEQUENCES)
    assert [len(expected[split]) for split in SPLITS] == [48, 6, 6]


def test_held_out_records_and_their_copies_are_not_trained_on(in_tmp):
    train, test = write_fasta(in_tmp / "a.fa", SEQUENCES[:50] * 2), write_fasta(in_tmp / "b.fa", SEQUENCES[45:])
    with pytest.warns(UserWarning, match="Not trained on: 10 copies"):
        splits = lines(LanguageModel(path=train, test_path=test))
    assert splits["test"] == SEQUENCES[45:]
    assert sorted(splits["train"] + splits["validation"]) == sorted(SEQUENCES[:45] * 2)
    assert not set(splits["train"]) & set(splits["validation"])
    pandas.DataFrame({"seq": SEQUENCES, "split": ["train", "val", "test"] * 20}).to_csv("c.csv")
    assert lines(LanguageModel(path=in_tmp / "c.csv")) == {s: SEQUENCES[n::3] for n, s in enumerate(SPLITS)}


def test_a_single_genome_has_every_split(in_tmp):
    genome = "".join(DRAW.choices("ACGT", k=300_000))
    splits = lines(LanguageModel(path=write_fasta(in_tmp / "genome.fa", [genome])))
    sizes = [sum(map(len, splits[split])) for split in SPLITS]
    assert sum(sizes) == len(genome)
    assert min(sizes) > 20_000


def test_as_text_reads_a_table_as_it_is(in_tmp):
    path = write_fasta(in_tmp / "a.fa", SEQUENCES)
    assert lines(LanguageModel(path=path, as_text=True))["train"][0] == ">r0 family"


def test_a_pretrained_run_embeds_records_and_predicts_none(in_tmp):
    path = write_fasta(in_tmp / "a.fa", SEQUENCES)
    run = zoo.train(task={"name": "mlm", "path": path, "length": 16}, model={"dim": 8}, trainer={"max_steps": 2}).path
    vectors = zoo.embed(run, path)
    alone = zoo.embed(run, write_fasta(in_tmp / "b.fa", [SEQUENCES[7].lower()]))
    assert vectors.shape == (60, 8)
    assert alone[0] == pytest.approx(vectors[7], abs=1e-4)
    assert vectors.std(0).min() > 0
    with pytest.raises(ValueError, match="no labels to predict"):
        zoo.predict(run, path)


def test_a_series_is_refused(in_tmp, zoo_command):
    np.save("series.npy", np.ones((20, 30)))
    assert "needs text or letters" in zoo_command("train", "task=mlm", "task.path=series.npy")[2]


def test_a_column_of_splits_beside_a_parquet_text_is_honoured(in_tmp):
    pandas.DataFrame({"text": SEQUENCES, "split": ["train", "val", "test"] * 20}).to_parquet("a.parquet")
    assert lines(LanguageModel(path=in_tmp / "a.parquet"))["train"] == SEQUENCES[::3]


def test_a_stray_text_does_not_stand_in_for_the_records(in_tmp):
    (in_tmp / "data").mkdir()
    write_fasta(in_tmp / "data/a.fa", SEQUENCES)
    (in_tmp / "data/families.txt").write_text("tRNA\n")
    with pytest.raises(ValueError, match="as_text=false for the records"):
        lines(LanguageModel(path=in_tmp / "data"))
