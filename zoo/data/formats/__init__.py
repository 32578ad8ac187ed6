"""A reader for each format of records. It takes a path, and yields a `Row` for each record."""

from collections.abc import Callable, Iterator
from pathlib import Path

from zoo.data.formats import arrays, delimited, fasta, jsonl, parquet, ts
from zoo.data.rows import Row

READERS: dict[str, Callable[[Path], Iterator[Row]]] = {
    **dict.fromkeys((".csv", ".tsv", ".tab"), delimited.read),
    **dict.fromkeys((".fasta", ".fa", ".fna", ".faa", ".fas", ".ffn", ".frn"), fasta.read),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), jsonl.read),
    **dict.fromkeys((".npy", ".npz"), arrays.read),
    ".parquet": parquet.read,
    ".ts": ts.read,
}
