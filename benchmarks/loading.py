"""The time and the memory that `task=classify` takes to read a file, at ten times the records."""

import argparse
import json
import multiprocessing
import os
import resource
import tempfile
import time
from pathlib import Path

import numpy as np

from zoo.tasks.classify import Classify

LENGTH = 200
FORMS = {
    ".fasta": ("", ">s{n} c{label}\n{letters}\n"),
    ".csv": ("id,sequence,label\n", "s{n},{letters},c{label}\n"),
    ".jsonl": ("", '{{"id": "s{n}", "sequence": "{letters}", "label": "c{label}"}}\n'),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=30_000, help="the smaller count")
    records = parser.parse_args().records
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        for ending in FORMS:
            for count in (records, 10 * records):
                path = write(Path(folder, f"{count}{ending}"), count)
                with multiprocessing.get_context("spawn").Pool(1) as fresh:
                    print(json.dumps({"format": ending, "records": count} | fresh.apply(measure, (path,))), flush=True)


def write(path: Path, count: int) -> Path:
    (header, record), rng = FORMS[path.suffix], np.random.default_rng(0)
    with path.open("w") as stream:
        stream.write(header)
        for n in range(count):
            letters = np.frombuffer(b"ACGT", np.uint8)[rng.integers(4, size=LENGTH)].tobytes().decode()
            stream.write(record.format(n=n, letters=letters, label=n % 10))
    return path


def measure(path: Path) -> dict[str, float]:
    import pyarrow  # noqa: F401 (so that its import is not timed)
    import scipy.sparse.csgraph  # noqa: F401

    started = time.perf_counter()
    Classify(path=path).load(0)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {"seconds": round(time.perf_counter() - started, 2), "peak_mib": peak // 1024}


if __name__ == "__main__":
    main()
