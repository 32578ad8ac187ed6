"""Read a genome and its annotation as records: long stretches of letters, with a tag for each letter."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from zoo.data.sources.files import warn_of
from zoo.data.sources.formats.genomes.features import GFF_ENDINGS, read_features
from zoo.data.sources.formats.genomes.reference import Reference
from zoo.data.sources.rows import Coded, Origin, ReadOptions, Row
from zoo.data.splitting.spans import stretch_size
from zoo.utils.errors import InputError, MissingOptionError
from zoo.utils.formatting import some_of
from zoo.utils.io import ending

NO_FEATURE, ANY_FEATURE = "none", "feature"  # ANY_FEATURE is the tag if a BED file's names are not classes


def read(path: Path, options: ReadOptions) -> Iterator[Row]:
    """Yield each stretch with `id`, `sequence` and `label`. The unknown base N has no tag."""
    assert options.annotation is not None
    reference, origin = Reference(path, options.encoding), Origin(str(path))
    names, features = _placed_features(reference, options.annotation, options)
    size = stretch_size(sum(reference.sizes[name] for name in features))
    for name, own in features.items():
        for start in range(0, reference.sizes[name], size):
            letters = reference.fetch(name, start, start + size)
            end, codes = start + len(letters), np.zeros(len(letters), np.int32)
            for first, last, code in own[(own[:, 0] < end) & (own[:, 1] > start)].tolist():
                codes[max(first - start, 0) : last - start] = code
            codes[unknown_bases(letters)] = -1
            if codes.max() >= 0:
                cells = {"id": (place := f"{name}:{start}-{end}"), "sequence": letters, "label": Coded(names, codes)}
                yield Row(cells, origin, place, span=reference.span(name, start, end))


def unknown_bases(letters: str) -> np.ndarray:
    """Return the positions of the unknown base N."""
    return np.flatnonzero(np.frombuffer(letters.encode(), np.uint8) == ord("N"))


def with_strand(kind: str, strand: str) -> str:
    """Return the tag of a feature, such as `CDS(+)`."""
    return f"{kind}({strand})" if strand else kind


def kind_and_strand(tag: str) -> tuple[str, str]:
    return (tag[:-3], tag[-2]) if tag.endswith(("(+)", "(-)")) else (tag, "")


def check_chromosomes(paths: Sequence[Path], options: ReadOptions) -> None:
    """Refuse a genome and an annotation that each have chromosome names which the other lacks, such as chr1 and 1.

    One side may cover more chromosomes than the other.
    """
    assert options.annotation is not None
    names = dict.fromkeys(name for path in paths for name in Reference(path, options.encoding).sizes)
    annotated = _overview(options.annotation, options).first_lines
    bare, strays = [name for name in names if name not in annotated], [name for name in annotated if name not in names]
    if bare and strays:
        cause = f"{annotated[strays[0]]} is on a chromosome that the genome does not have."
        both = f"Only the annotation has {some_of(strays)}, and only the genome has {some_of(bare)}."
        raise InputError(f"{cause} {both} Rename them in one file, or leave them out of one.")


class _Overview(NamedTuple):
    counts: Counter[str]  # of the lines of each kind
    first_lines: dict[str, str]  # by chromosome
    circular: set[str]


def _overview(path: Path, options: ReadOptions) -> _Overview:
    found = _Overview(Counter(), {}, set())
    for where, (feature, *_) in groupby(read_features(path, options.encoding), key=lambda feature: feature.where):
        found.counts[feature.kind] += 1
        found.first_lines.setdefault(feature.chromosome, where)
        if "Is_circular=true" in feature.fields[-1]:
            found.circular.add(feature.chromosome)
    if not found.counts:
        raise InputError(f"{path} has no features.")
    return found


def _placed_features(reference: Reference, path: Path, options: ReadOptions) -> tuple[list[str], dict[str, np.ndarray]]:
    """Return the tags, and for each annotated chromosome the start, end and tag of its features.

    Where features overlap, the last one wins: that of the kind which the user named first, and then the longest.
    """
    counts, annotated, circular = _overview(path, options)
    warn_of(f"sequences that {path} does not mention", [name for name in reference.sizes if name not in annotated])
    kinds, numbers = _kinds(counts, path, options), {NO_FEATURE: 0}
    placed: dict[str, list[tuple[int, ...]]] = {name: [] for name in reference.sizes if name in annotated}
    for name, start, end, kind, strand, _, where in read_features(path, options.encoding):
        if name not in placed or (kinds and kind not in kinds):
            continue
        code = numbers.setdefault(with_strand(kind if kinds else ANY_FEATURE, strand), len(numbers))
        order, size = (-kinds.get(kind, 0), end - start), reference.sizes[name]
        if name in circular and start < size < end <= start + size:  # GFF3 lets the end run on past the origin
            placed[name].append((*order, 0, end - size, code))
            end = size
        reference.check_has(name, end, where)
        placed[name].append((*order, start, end, code))
    return list(numbers), {name: np.array(sorted(own), np.int64).reshape(-1, 5)[:, 2:] for name, own in placed.items()}


def _kinds(counts: Counter[str], path: Path, options: ReadOptions) -> dict[str, int]:
    """Return the rank of each kind of feature that is tagged. An empty result means that all are one class."""
    for kind in options.features:
        if kind not in counts:
            present = some_of([name for name, _ in counts.most_common() if name], 30) or "none"
            raise InputError(f"{path} has no feature of the type {kind!r}. Its types are: {present}.")
    if options.features:
        return {kind: rank for rank, kind in enumerate(dict.fromkeys(options.features))}
    common = [kind for kind, _ in counts.most_common()]
    if ending(path.name) not in GFF_ENDINGS:
        are_classes = len(counts) <= max(counts.total() / 2, 1) and "" not in counts  # unlike the names of genes
        return dict.fromkeys(common if are_classes else (), 0)
    if len(counts) > 1:
        cause = f"{path} has these types of feature: {some_of(common, 20)}. Name those to tag."
        raise MissingOptionError(cause, {"task.features": ["CDS" if "CDS" in counts else common[0]]})
    return {common[0]: 0}
