"""`zoo score`, against sums that are written out token by token."""

import pandas
import pytest
import torch

import zoo
from tests.tagging.genes import SMALL, random_dna, write_fasta

WINDOW = 16


@pytest.fixture(scope="module")
def runs(genome, tmp_path_factory):
    trainer = {"max_steps": 30, "eval_every": 30, "eval_examples": 8, "quiet": True}
    return {
        name: zoo.train(
            mixer="hyena",
            task={"name": name, "path": genome.fasta, "length": WINDOW, "test_path": None},
            model=SMALL,
            trainer=trainer,
            out=tmp_path_factory.mktemp(name) / "run",
        ).path
        for name in ("lm", "mlm")
    }


def after(model, context, letter):
    return model(torch.tensor([list(context.encode())]))[0, -1].log_softmax(-1)[ord(letter)].item()


def between(model, left, letter, right):
    tokens = torch.tensor([[*left.encode(), 256, *right.encode()]])
    return model(tokens)[0, len(left)].log_softmax(-1)[ord(letter)].item()


def scores(zoo_command, *words):
    code, _, errors = zoo_command("score", *words, "out=scores.csv")
    assert code == 0, errors
    return pandas.read_csv("scores.csv")


def test_a_record_gets_the_sum_over_its_known_bases(runs, zoo_command, in_tmp):
    records = {"a": "ACGGTNAC", "b": "T", "empty": "", "long": random_dna(20)}
    file, lm, mlm = write_fasta(in_tmp / "new.fa", records), zoo.load(runs["lm"]), zoo.load(runs["mlm"])
    causal, masked = (scores(zoo_command, runs[name], file).set_index("id").log_likelihood for name in ("lm", "mlm"))
    for name in "ab":
        known = [(records[name][:n], c, records[name][n + 1 :]) for n, c in enumerate(records[name]) if c != "N"]
        assert causal[name] == pytest.approx(sum(after(lm, "\n" + left, c) for left, c, _ in known), abs=1e-4)
        assert masked[name] == pytest.approx(sum(between(mlm, *parts) for parts in known), abs=1e-4)
    assert pandas.isna(causal["empty"])
    assert pandas.read_csv("scores.csv").tokens.tolist() == [7, 1, 0, 20]
    text = "\n" + records["long"]  # its last four letters are read in a second window
    expected = sum(after(lm, text[0 if n <= WINDOW else 4 : n], text[n]) for n in range(1, 21))
    assert causal["long"] == pytest.approx(expected, abs=1e-4)


def test_a_variant_gets_alt_minus_ref(runs, zoo_command, in_tmp):
    left, right = "GATTACA", "TTGACCA"
    write_fasta(in_tmp / "ref.fa", {"x": f"CCC{left}G{right}CCC"})
    (in_tmp / "a.vcf").write_text("#CHROM\tPOS\tID\tREF\tALT\nx\t11\trs1\tG\tC,GA,<DUP>\n")
    lm, mlm = zoo.load(runs["lm"]), zoo.load(runs["mlm"])

    def total(allele):
        text = left + allele + right
        return sum(after(lm, text[:n], text[n]) for n in range(1, len(text)))

    causal, masked = (scores(zoo_command, runs[name], "a.vcf", "reference=ref.fa") for name in ("lm", "mlm"))
    assert causal[["id", "pos", "alt"]].values.tolist() == [["rs1", 11, alt] for alt in ("C", "GA", "<DUP>")]
    assert causal.log_likelihood[:2].tolist() == pytest.approx(
        [total("C") - total("G"), total("GA") - total("G")], abs=1e-4
    )
    assert masked.log_likelihood[0] == pytest.approx(
        between(mlm, left, "C", right) - between(mlm, left, "G", right), abs=1e-4
    )
    assert pandas.isna(causal.log_likelihood[2])


def test_a_variant_with_an_unknown_base_gets_no_score(runs, zoo_command, in_tmp):
    write_fasta(in_tmp / "ref.fa", {"x": "GATTACANGATTACA"})
    (in_tmp / "a.vcf").write_text("#CHROM\nx\t3\t.\tT\tN,TN,C\nx\t8\t.\tN\tA\n")
    values = scores(zoo_command, runs["lm"], "a.vcf", "reference=ref.fa").log_likelihood
    assert values.isna().tolist() == [True, True, False, True]


def test_what_cannot_be_scored_is_named_and_leaves_no_file(runs, gene_run, genome, zoo_command, in_tmp):
    (in_tmp / "a.vcf").write_text("#CHROM\nchr1\t1\t.\tG\tC\n")
    assert "line 2: REF is G" in zoo_command("score", runs["lm"], "a.vcf", f"reference={genome.fasta}", "out=a.csv")[2]
    assert "reference=genome.fa" in zoo_command("score", runs["lm"], "a.vcf", "out=a.csv")[2]
    assert "needs a run of lm or mlm" in zoo_command("score", gene_run.path, genome.fasta, "out=a.csv")[2]
    assert [file.name for file in in_tmp.iterdir()] == ["a.vcf"]
