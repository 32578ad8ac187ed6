"""A small genome whose genes can be told by their letters, on both strands, and runs on it."""

import random
from typing import NamedTuple

import pytest

import zoo
from tests.pretrained.conftest import pretrained  # noqa: F401 (a fixture)
from tests.tagging.genes import SMALL, other_strand, write_fasta


class Genome(NamedTuple):
    fasta: object
    gff: object
    letters: dict
    genes: list  # (chromosome, start from 0, end, strand)


@pytest.fixture(scope="session")
def genome(tmp_path_factory):
    """Between genes are A and T. A gene is a random mix of G and A that has G at both ends and never AA."""
    folder, draw, letters, genes = tmp_path_factory.mktemp("genome"), random.Random(0), {}, []
    for name in ("chr1", "chr2", "chr3", "chr4", "chr5"):
        text = "".join(draw.choices("AT", k=30))
        while len(text) < 2500:
            gene, strand = "G" + "".join(draw.choices(["G", "AG"], k=draw.randint(15, 40))), draw.choice("+-")
            genes.append((name, len(text), len(text) + len(gene), strand))
            text += (gene if strand == "+" else other_strand(gene)) + "".join(
                draw.choices("AT", k=draw.randint(20, 60))
            )
        letters[name] = text
    lines = [
        f"{name}\t.\t{kind}\t{a + 1}\t{b}\t.\t{strand}\t0\tID=x\n"
        for name, a, b, strand in genes
        for kind in ("gene", "CDS")
    ]
    (folder / "genes.gff").write_text("##gff-version 3\n" + "".join(lines))
    return Genome(write_fasta(folder / "genome.fa", letters), folder / "genes.gff", letters, genes)


@pytest.fixture(scope="session")
def gene_run(genome, tmp_path_factory):
    task = {"name": "tag", "path": genome.fasta, "annotation": genome.gff, "features": ["CDS"], "length": 128}
    trainer = {"max_steps": 400, "eval_every": 400, "batch_size": 8, "lr": 0.01, "quiet": True}
    return zoo.train(
        task=task | {"token_dropout": 0}, model=SMALL, trainer=trainer, out=tmp_path_factory.mktemp("run") / "genes"
    )
