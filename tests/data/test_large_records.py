"""Chromosomes are read in parts, and records past the limit are refused before they fill the memory."""

import gzip
import random
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from zoo.data.sources.formats import fasta
from zoo.data.sources.rows import ReadOptions
from zoo.tasks.classify import Classify
from zoo.utils.errors import InputError


@given(st.lists(st.integers(0, 70), min_size=1, max_size=5), st.integers(1, 80), st.integers(1, 30))
def test_fasta_is_the_same_in_any_chunks_and_parts(tmp_path_factory, lengths, width, chunk):
    sequences = ["".join(random.Random(n).choices("ACGT", k=length)) for n, length in enumerate(lengths)]
    lines = [
        line
        for n, own in enumerate(sequences)
        for line in (f">r{n} a > b", "; a comment", *(own[at : at + width] for at in range(0, len(own), width)))
    ]
    (path := tmp_path_factory.mktemp("fasta") / "a.fa").write_text("\n".join(lines))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("zoo.utils.io.CHUNK_BYTES", chunk)
        patch.setattr(fasta, "PART", 16)
        rows = list(fasta.read(path, ReadOptions()))
    assert ["".join(row["sequence"] for row in rows if row["id"] == f"r{n}") for n in range(len(lengths))] == sequences
    starts = [f"line {number}" for number, line in enumerate(lines, 1) if line[0] == ">"]
    assert [row.place for row in rows if not row.is_continuation] == starts
    assert max(len(row["sequence"]) for row in rows) <= 16


@pytest.mark.parametrize(("name", "record"), [("a.fa.gz", ">{0} {0}\n{1}\n"), ("a.csv.gz", "{},{}\n")])
def test_a_small_archive_of_huge_records_is_refused_within_a_cap_on_memory(name, record, tmp_path):
    member = gzip.compress("".join(record.format(label, "ACGT" * 10**6) for label in "ab").encode())
    (tmp_path / name).write_bytes(gzip.compress(b"label,sequence\n" * ("csv" in name)) + 250 * member)
    tracemalloc.start()
    with pytest.raises(InputError, match=r"line [12] is longer than the limit"):
        Classify(path=tmp_path / name).load(0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200e6
