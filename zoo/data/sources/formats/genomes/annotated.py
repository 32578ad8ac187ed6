"""A genome and its annotation as records: long stretches of letters, with a tag for each."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from zoo.data.sources.files import warn_of
from zoo.data.sources.formats.genomes.features import GFF_ENDINGS, Feature, read_features
from zoo.data.sources.formats.genomes.reference import Reference
from zoo.data.sources.rows import Coded, Origin, ReadOptions, Row
from zoo.data.splitting.spans import stretch_size
from zoo.utils.errors import InputError, MissingOptionError, unknown
from zoo.utils.formatting import some_of
from zoo.utils.io import ending

NO_FEATURE, ANY_FEATURE = "none", "feature"  # the second for a BED file whose names are no classes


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
            codes[np.frombuffer(letters.encode(), np.uint8) == ord("N")] = -1
            if codes.max() >= 0:
                cells = {"id": (place := f"{name}:{start}-{end}"), "sequence": letters, "label": Coded(names, codes)}
                yield Row(cells, origin, place, span=reference.span(name, start, end))


def with_strand(kind: str, strand: str) -> str:
    """Return the tag of a feature, such as `CDS(+)`."""
    return f"{kind}({strand})" if strand else kind


def kind_and_strand(tag: str) -> tuple[str, str]:
    return (tag[:-3], tag[-2]) if tag.endswith(("(+)", "(-)")) else (tag, "")


def _placed_features(reference: Reference, path: Path, options: ReadOptions) -> tuple[list[str], dict[str, np.ndarray]]:
    """Return the tags, and for each annotated chromosome the start, end and tag of its features.

    Where features overlap, the last one wins: that of the kind which the user named first, and then the longest.
    """
    counts, annotated, circular = Counter[str](), dict[str, Feature](), set()
    for feature in read_features(path, options.encoding):
        counts[feature.kind] += 1
        annotated.setdefault(feature.chromosome, feature)
        if "Is_circular=true" in feature.fields[-1]:
            circular.add(feature.chromosome)
    _check_chromosomes(reference, annotated, path)
    kinds, numbers = _kinds(counts, path, options), {NO_FEATURE: 0}
    placed = defaultdict[str, list[tuple[int, ...]]](list)
    for name, start, end, kind, strand, _, where in read_features(path, options.encoding):
        if name in reference.sizes and (kind in kinds or not kinds):
            size, code = (
                reference.sizes[name],
                numbers.setdefault(with_strand((kinds and kind) or ANY_FEATURE, strand), len(numbers)),
            )
            wraps = name in circular and start < size < end <= start + size  # GFF3 lets the end run on past the origin
            reference.check_has(name, size if wraps else end, where)
            order = -kinds.get(kind, 0), end - start
            placed[name] += [(*order, start, end, code), *[(*order, 0, end - size, code)] * wraps]
    names = [name for name in reference.sizes if name in annotated]
    return list(numbers), {name: np.array(sorted(placed[name]), np.int64).reshape(-1, 5)[:, 2:] for name in names}


def _check_chromosomes(reference: Reference, annotated: dict[str, Feature], path: Path) -> None:
    """Refuse names that each file has alone, as chr1 and 1. One file may cover more of the genome than the other."""
    if not annotated:
        raise InputError(f"{path} has no features.")
    bare = [name for name in reference.sizes if name not in annotated]
    strays = [name for name in annotated if name not in reference.sizes]
    if bare and strays:
        cause = f"{annotated[strays[0]].where} is on a chromosome that {reference.path} does not have."
        both = f"Only the annotation has {some_of(strays)}, and only the genome has {some_of(bare)}."
        raise InputError(f"{cause} {both} Rename them in one file, or leave them out of one.")
    warn_of(f"sequences that {path} does not mention", bare)


def _kinds(counts: Counter[str], path: Path, options: ReadOptions) -> dict[str, int]:
    """Return the rank of each kind of feature that is tagged. With none, all features are one class."""
    for kind in options.features:
        if kind not in counts:
            raise unknown(f"feature of {path}", kind, [name for name, _ in counts.most_common(30) if name])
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
