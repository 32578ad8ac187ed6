"""Coordinates and strands, as each format's specification has them."""

import gzip
import re

import pytest

from tests.tagging.genes import random_dna, write_fasta
from zoo.data.sources import formats
from zoo.data.sources.formats import fasta
from zoo.data.sources.formats.genomes.reference import Reference
from zoo.data.sources.formats.genomes.vcf import read_variants
from zoo.data.sources.rows import ReadOptions
from zoo.data.sources.source import sources_at
from zoo.utils.errors import InputError

LETTERS = "AACCGGTTACGNATG"
SHORT = {
    "none": ".",
    "CDS(+)": "+",
    "CDS(-)": "-",
    "CDS": "c",
    "tRNA(+)": "t",
    "feature(+)": ">",
    "feature(-)": "<",
    "feature": "f",
}


def gff(*features, name="chr1"):
    return "".join(
        f"{name}\tsource\t{kind}\t{a}\t{b}\t.\t{strand}\t.\t{notes or 'ID=1'}\n"
        for kind, a, b, strand, *more in features
        for notes in ["".join(more)]
    )


def tags_of(folder, ending, annotation, features=(), sequences=None):
    genome, path = write_fasta(folder / "genome.fa", sequences or {"chr1": LETTERS}), folder / f"genes{ending}"
    path.write_text(annotation)
    (source,) = sources_at(genome, {}, ReadOptions(annotation=path, features=features), ())
    rows = source.tables()[0].rows()
    return "".join("?" if code < 0 else SHORT[row["label"].names[code]] for row in rows for code in row["label"].codes)


@pytest.mark.parametrize(
    ("ending", "annotation", "features", "expected"),
    [
        (".gff", gff(("CDS", 1, 3, "+"), ("CDS", 6, 6, "-"), ("CDS", 14, 15, ".")), (), "+++..-.....?.cc"),
        (".gtf", gff(("CDS", 2, 3, "+"), ("gene", 1, 9, "+")), ("CDS",), ".++........?..."),
        (".gff3", "##gff-version 3\n" + gff(("CDS", 2, 3, "?")) + "##FASTA\n>chr1\nAC\n", (), ".cc........?..."),
        (".gff", gff(("CDS", 2, 3, "+"), name="ch%721"), (), ".++........?..."),
        (".gff", gff(("CDS", 3, 8, "+"), ("CDS", 7, 10, "-")), (), "..++++++--.?..."),
        (".gff", gff(("CDS", 1, 8, "+"), ("tRNA", 3, 4, "+")), ("tRNA", "CDS"), "++tt++++...?..."),
        (".gff", gff(("region", 1, 15, "+", "Is_circular=true"), ("CDS", 14, 17, "-")), ("CDS",), "--.........?.--"),
        (".bed", "chr1\t0\t3\tCDS\t0\t+\nchr1\t5\t6\tCDS\t0\t-\nchr1\t13\t15\tCDS\t0\t.\n", (), "+++..-.....?.cc"),
        (".bed", "track name=x\n#notes\nchr1 1 3\nchr1 5 5\n", (), ".ff........?..."),
        (
            ".bed",
            "chrom\tstart\tend\tname\n" + "chr1\t0\t2\tthrL\t0\t+\nchr1\t4\t6\tthrA\t0\t-\n",
            (),
            ">>..<<.....?...",
        ),
        (".bed", "chr1\t1\t9\tCDS\t0\t+\t1\t9\t0\t2\t2,3,\t0,5,\n", (), ".++...+++..?..."),
        (
            ".bed",
            "".join(f"chr1\t{n}\t{n + 5}\tNM_{n}\t0\t+\t0\t0\t0\t3\t1,1,1\t0,2,4\n" for n in (0, 6)),
            (),
            ">.>.>.>.>.>?...",
        ),
    ],
)
def test_an_annotation_gives_each_base_its_tag(tmp_path, ending, annotation, features, expected):
    assert tags_of(tmp_path, ending, annotation, features) == expected


@pytest.mark.parametrize(
    ("ending", "annotation", "message"),
    [
        (
            ".gff",
            gff(("CDS", 1, 3, "+"), name="1"),
            "line 1 .* Only the annotation has 1, and only the genome has chr1",
        ),
        (".gff", gff(("CDS", 1, 3, "+"), ("CDS", 0, 3, "+")), "line 2 runs from 0 to 3. GFF counts from 1"),
        (".gff", gff(("CDS", 9, 16, "+")), "line 1 reaches base 16 of chr1, which has 15"),
        (".gff", gff(("CDS", 1, 3, "+"), ("gene", 1, 3, "+")), r"CDS, gene.* task.features=\[CDS\]"),
        (".gff", gff(("CDS", 1, 3, "1")), "line 1: the strand is '1'"),
        (".gff", "chr1\t0\t3\n", "line 1 is not GFF"),
        (".bed", "chr1\t5\t3\n", "line 1 ends before it starts"),
        (".bed", "chr1\t0\t1e+01\n", "line 1: the end is '1e"),
        (".bed", "# nothing\n", "has no features"),
        (".txt", "chr1\t0\t3\n", "GFF counts its bases from 1 and BED from 0"),
    ],
)
def test_a_broken_annotation_is_named(tmp_path, ending, annotation, message):
    with pytest.raises(InputError, match=message):
        tags_of(tmp_path, ending, annotation)


def test_either_file_may_cover_more_chromosomes(tmp_path):
    annotation = gff(("CDS", 1, 2, "+"))
    with pytest.warns(UserWarning, match="does not mention: 1, such as chr2"):
        assert tags_of(tmp_path, ".gff", annotation, sequences={"chr1": "ACG", "chr2": "TTTT"}) == "++."
    assert (
        tags_of(tmp_path, ".gff", annotation + gff(("CDS", 1, 9, "+"), name="chr2"), sequences={"chr1": "ACG"}) == "++."
    )


def test_an_interval_has_the_letters_of_its_strand(tmp_path):
    options = ReadOptions(reference=write_fasta(tmp_path / "genome.fa", {"chr1": LETTERS.lower()}))
    (bed := tmp_path / "peaks.bed").write_text("chr1\t1\t5\tup\t7\t+\nchr1\t1\t5\tdown\t.\t-\t2.5\nchr1\t12\t15\n")
    assert [row.cells for row in formats.read(bed, "bed", options)] == [
        {"id": "chr1:1-5(+)", "sequence": "ACCG", "label": "up", "score": "7"},
        {"id": "chr1:1-5(-)", "sequence": "CGGT", "label": "down", "column7": "2.5"},
        {"id": "chr1:12-15", "sequence": "ATG"},
    ]
    bed.write_text("chr1\t1\t5\n1\t1\t5\n")
    with pytest.raises(InputError, match=r"line 2 is on the chromosome '1', which .* It has chr1"):
        list(formats.read(bed, "bed", options))


def test_any_stretch_is_fetched_from_a_gzipped_genome_with_uneven_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(fasta, "PART", 16)
    one, two = random_dna(70), random_dna(32, 1)
    (path := tmp_path / "genome.fa.gz").write_bytes(
        gzip.compress(f">a\n{one[:9]}\r\n{one[9:].lower()}\n>b\n{two}".encode())
    )
    reference = Reference(path)
    assert reference.sizes == {"a": 70, "b": 32}
    for start in range(0, 70, 3):
        assert [reference.fetch(name, start, start + 37) for name in "ab"] == [
            one[start : start + 37],
            two[start : start + 37],
        ]
    assert [file.name for file in tmp_path.iterdir()] == ["genome.fa.gz"]


def test_variants_count_from_one_and_are_checked(tmp_path):
    reference, vcf = Reference(write_fasta(tmp_path / "genome.fa", {"chr1": LETTERS})), tmp_path / "calls.vcf"
    header = "##fileformat=VCFv4.3\n#CHROM\tPOS\tID\tREF\tALT\n"
    vcf.write_text(header + "chr1\t2\trs1\tAC\tA,<DEL>\nchr1\t15\t.\tg\tt\n")
    expected = [("rs1", "chr1", 1, "AC", "A"), ("rs1", "chr1", 1, "AC", "<DEL>"), ("chr1:15:g:t", "chr1", 14, "G", "T")]
    assert list(read_variants(vcf, reference, None)) == expected
    vcf.write_text(header + "chr1\t2\t.\tC\tA\n")
    with pytest.raises(InputError, match=re.escape("line 3: REF is C, and ") + ".* has A at chr1:2"):
        list(read_variants(vcf, reference, None))
