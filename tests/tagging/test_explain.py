"""`zoo explain` finds what was planted."""

import random
import re

import numpy as np
import pandas

import zoo
from tests.tagging.genes import SMALL, random_dna, write_fasta

MOTIF = "GATTACAG"
TRAINER = {"max_steps": 250, "eval_every": 250, "quiet": True}


def strongest(zoo_command, folder, *words):
    """Return the positions that the page ranks first for each record, and the page."""
    code, _, errors = zoo_command("explain", *words, "out=page.html")
    assert code == 0, errors
    page = (folder / "page.html").read_text(encoding="utf-8")
    assert not re.search(r"<script|<link|src=|https?:", page)
    return [list(map(int, re.findall(r'data-position="(\d+)"', part))) for part in page.split("<section>")[1:]], page


def planted(seed, start):
    letters = random_dna(40, seed)
    return letters[:start] + MOTIF + letters[start + len(MOTIF) :]


def test_a_planted_motif_is_ranked_first(zoo_command, in_tmp):
    rows = [f"{planted(n, n % 31) if n % 2 else random_dna(40, n)},{'yes' if n % 2 else 'no'}\n" for n in range(3000)]
    (in_tmp / "a.csv").write_text("sequence,label\n" + "".join(rows))
    run = zoo.train(task={"name": "classify", "path": "a.csv"}, model=SMALL, trainer=TRAINER)
    assert run.test["accuracy"] > 0.95
    starts = [0, 13, 32]
    write_fasta(in_tmp / "new.fa", {f"<b>{start}": planted(-start - 9000, start) for start in starts})
    ranked, page = strongest(zoo_command, in_tmp, run.path, "new.fa")
    for positions, start in zip(ranked, starts, strict=True):
        assert set(positions[:6]) <= set(range(start + 1, start + len(MOTIF) + 1))
        assert len(positions) == 8
    assert "&lt;b&gt;13" in page
    assert page.count("<use") == 3 * 40


def test_the_deciding_word_is_ranked_first(zoo_command, in_tmp):
    draw, words = random.Random(0), ["the", "film", "was", "very", "long", "and", "<i>"]
    rows = [
        " ".join(draw.sample([*draw.choices(words, k=5), ["and", "superb"][n % 2]], 6)) + f",{n % 2}\n"
        for n in range(600)
    ]
    (in_tmp / "a.csv").write_text("text,label\n" + "".join(rows))
    run = zoo.train(task={"name": "classify", "path": "a.csv"}, model=SMALL, trainer=TRAINER | {"max_steps": 100})
    (in_tmp / "new.txt").write_text("the <i> was superb and long\nsuperb film was very long and\n")
    ranked, page = strongest(zoo_command, in_tmp, run.path, "new.txt")
    assert [positions[0] for positions in ranked] == [4, 1]
    assert "<i>" not in page
    assert len(strongest(zoo_command, in_tmp, run.path, "new.txt", "records=1", "target=0")[0]) == 1


def test_the_step_that_sets_a_number_is_ranked_first(zoo_command, in_tmp):
    draw = np.random.default_rng(0)
    series, heights = draw.normal(0, 0.1, (500, 20)), draw.uniform(1, 3, 500)
    series[np.arange(500), np.arange(500) % 20] = heights
    table = pandas.DataFrame({"series": series.tolist(), "target": heights})
    table.to_parquet("a.parquet")
    run = zoo.train(task={"name": "regress", "path": "a.parquet"}, mixer="attention", model=SMALL, trainer=TRAINER)
    assert run.test["r2"] > 0.9
    ranked, page = strongest(zoo_command, in_tmp, run.path, "a.parquet", "records=5")
    assert [positions[0] for positions in ranked] == [1, 2, 3, 4, 5]
    assert page.count("<polyline") == 5


def test_one_tag_of_a_genome_is_explained_within_its_window(genome, gene_run, zoo_command, in_tmp, monkeypatch):
    monkeypatch.setattr("zoo.data.sources.formats.fasta.PART", 256)  # it then comes in parts, as a real one does
    _, start, _, strand = genome.genes[9]
    ranked, page = strongest(zoo_command, in_tmp, gene_run.path, genome.fasta, f"position={start + 1}", "records=1")
    assert ranked[0][0] == start + 1
    assert f"Explained: <b>CDS({strand})</b>" in page
    assert re.search(rf"largest effect either way is \+[\d.]+, at position {start + 1}\.", page)
    assert page.count("<use") == 128
