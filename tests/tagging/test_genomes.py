"""Training on a genome, its splits, both strands, and BED."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import zoo
from tests.tagging.genes import BRIEFLY, SMALL, other_strand, random_dna, read_bed, write_fasta
from zoo.analysis.tagging import Tokens, probabilities, window_starts
from zoo.data.sources.formats.genomes.reference import Reference
from zoo.data.splitting import spans
from zoo.runs.run import Run
from zoo.utils.errors import InputError

FLIPPED = {"+": "-", "-": "+"}


def test_known_genes_on_both_strands_come_back_with_their_own_coordinates(genome, gene_run, zoo_command, in_tmp):
    assert zoo.load(gene_run.path).labels == ["CDS(+)", "CDS(-)", "none"]
    code, out, errors = zoo_command("predict", gene_run.path, genome.fasta, "out=genes.bed")
    assert (code, out) == (0, f"Wrote {len(genome.genes)} intervals to genes.bed\n"), errors
    found = read_bed(in_tmp / "genes.bed")
    assert [(name, start, end, strand) for name, start, end, _, _, strand in found] == genome.genes
    assert {kind for _, _, _, kind, _, _ in found} == {"CDS"}
    assert all(900 < int(score) <= 1000 for *_, score, _ in found)
    code, out, errors = zoo_command("eval", gene_run.path, genome.fasta, "task.annotation=genes.bed")
    assert "accuracy 100.0%" in out, errors


@pytest.mark.parametrize("size", [1, 127, 128, 129, 225, 226, 1001])
def test_the_other_strand_gets_mirrored_tags(gene_run, zoo_command, in_tmp, size):
    letters = random_dna(size, size) + "NN" * (size > 200)  # unlike training, so that many bases are in doubt
    beds = []
    for name, text in (("one", letters), ("other", other_strand(letters))):
        assert (
            zoo_command("predict", gene_run.path, write_fasta(in_tmp / f"{name}.fa", {"x": text}), f"out={name}.bed")[0]
            == 0
        )
        beds.append(read_bed(in_tmp / f"{name}.bed"))
    mirrored = [
        ("x", len(letters) - b, len(letters) - a, kind, score, FLIPPED[strand])
        for _, a, b, kind, score, strand in beds[1]
    ]
    assert beds[0] == mirrored[::-1]
    assert size == 1 or beds[0]
    assert all(end <= size for _, _, end, *_ in beds[0])


def test_an_unknown_base_is_in_no_feature(genome, gene_run, zoo_command, in_tmp):
    name, start, end, _ = genome.genes[9]
    letters = Reference(genome.fasta).fetch(name, start - 20, end + 20)
    file = write_fasta(in_tmp / "gap.fa", {"gap": letters[:24] + "n" + letters[25:]})
    tags = zoo.predict(gene_run.path, file).prediction[0].split()
    assert [tag == "none" for tag in tags[23:26]] == [False, True, False]
    assert zoo_command("predict", gene_run.path, file, "out=gap.bed")[0] == 0
    assert not any(first <= 24 < last for _, first, last, *_ in read_bed(in_tmp / "gap.bed"))


def test_a_table_may_teach_a_tag_for_the_unknown_base(in_tmp):
    rows = [random_dna(12, seed) + "N" + random_dna(12, -seed) for seed in range(60)]
    lines = [f"{row},{' '.join('gap' if base == 'N' else 'none' for base in row)}" for row in rows]
    (in_tmp / "a.csv").write_text("\n".join(["sequence,label", *lines]))
    trainer = BRIEFLY | {"max_steps": 60, "eval_every": 60, "lr": 0.03}
    run = zoo.train(mixer="identity", task={"name": "tag", "path": "a.csv"}, model=SMALL, trainer=trainer)
    assert zoo.predict(run.path, ["ACNGT"]).prediction[0] == "none none gap none none"


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["eval", "new.fa"], "task.annotation=FILE"),
        (["predict", "new.fa", "out=x.gff"], "a .bed file"),
        (["predict", "a.vcf"], "use zoo score"),
    ],
)
def test_a_usual_mistake_gets_advice_for_genomes(gene_run, zoo_command, in_tmp, words, advice):
    write_fasta(in_tmp / "new.fa", {"new": random_dna(300)})
    (in_tmp / "a.vcf").write_text("##fileformat=VCFv4.3\n#CHROM\nnew\t3\t.\tT\tC\n")
    code, _, errors = zoo_command(words[0], gene_run.path, *words[1:])
    assert code == 2
    assert advice in " ".join(errors.split())


def test_overlapping_windows_are_blended_by_the_distance_from_their_ends(gene_run):
    model, tokens = zoo.load(gene_run.path), np.frombuffer(random_dna(300).encode(), np.uint8)
    sums = np.zeros((300, 3))
    for start in window_starts(300, 128):
        probs = model(torch.tensor(tokens[None, start : start + 128]).long()).softmax(-1)[0].detach().numpy()
        sums[start : start + 128] += probs * np.array([min(n + 1, 128 - n) for n in range(128)])[:, None]
    parts = probabilities(model, model.task.data_schema().inputs, 128, [Tokens("x", 300, tokens.__getitem__)])
    assert np.concatenate([part for *_, part in parts]) == pytest.approx(sums / sums.sum(1, keepdims=True), abs=1e-5)


@given(st.integers(1, 3000), st.integers(1, 200))
def test_windows_cover_a_record_and_lie_the_same_from_either_end(size, window):
    starts = list(window_starts(size, window))
    assert starts == [max(size - window, 0) - start for start in reversed(starts)]
    assert starts[0] == 0
    assert all(0 < step <= window for step in np.diff(starts))


@pytest.mark.parametrize("mixer", ["orchid", "mamba"])
def test_a_classifier_gives_both_strands_exactly_the_same(in_tmp, mixer):
    rows = [f"{random_dna(20 + n % 7, n)},{n % 2}\n" for n in range(60)]
    (in_tmp / "a.csv").write_text("sequence,label\n" + "".join(rows))
    records, model = [random_dna(size, 99) for size in (31, 18, 25)], {}
    for both in (True, False):
        task = {"name": "classify", "path": "a.csv", "reverse_complement": both}
        model[both] = zoo.load(zoo.train(mixer=mixer, task=task, model=SMALL, trainer=BRIEFLY).path)
    others = list(map(other_strand, records))
    assert zoo.predict(model[True], records).equals(zoo.predict(model[True], others))
    assert np.array_equal(zoo.embed(model[True], records), zoo.embed(model[True], others))
    assert not zoo.predict(model[False], records).equals(zoo.predict(model[False], others))


def test_the_other_strand_is_a_copy_also_after_init(in_tmp, zoo_command):
    halves = [[f"{turn(random_dna(20, n))},{n % 2}\n" for n in range(100)] for turn in (str, other_strand)]
    for name, rows in (("one.csv", halves[0]), ("other.csv", halves[1]), ("both.csv", halves[0] + halves[1])):
        (in_tmp / name).write_text("sequence,label\n" + "".join(rows))
    task = {"name": "classify", "reverse_complement": True}
    splits = Run.create({"task": task | {"path": "both.csv"}}).task.data_history().splits
    assert splits[:100].tolist() == splits[100:].tolist()
    base = zoo.train(task=task | {"path": "one.csv"}, model=SMALL, trainer=BRIEFLY).path
    assert "(20 examples" in zoo_command("eval", base, "other.csv")[1]
    assert Run.create({"init": base, "task.path": "both.csv"}).task.both_strands() is not None


def test_windows_are_those_of_training_unless_eval_names_others(gene_run, zoo_command):
    letters = random_dna(200)
    halves = zoo.embed(gene_run.path, [letters[:128], letters[-128:]])
    assert zoo.embed(gene_run.path, [letters])[0] == pytest.approx(halves.mean(0), abs=1e-5)
    size = gene_run.test["examples"]
    assert f"({(size + 1) // 2} examples" in zoo_command("eval", gene_run.path, "task.length=256")[1]


@pytest.mark.filterwarnings("ignore:Skipped")
def test_a_genome_may_be_a_folder_with_an_unannotated_file_and_a_bed_file(genome, in_tmp):
    for name, letters in (genome.letters | {"chrM": random_dna(300)}).items():
        write_fasta(in_tmp / f"{name}.fa", {name: letters})
    (in_tmp / "genes.bed").write_text("".join(f"{name}\t{start}\t{end}\n" for name, start, end, _ in genome.genes))
    run = Run.create({"task": {"name": "tag", "path": in_tmp, "annotation": in_tmp / "genes.bed"}})
    assert run.task.records.lengths.sum() == sum(map(len, genome.letters.values()))
    assert Run.create({"task": {"name": "mlm", "path": in_tmp}}).task.inputs.letters == "dna"


def test_both_strands_are_only_for_dna(in_tmp):
    (in_tmp / "a.csv").write_text("text,label\n" + "".join(f"word {n},{n % 2}\n" for n in range(60)))
    with pytest.raises(InputError, match="for one column of DNA, and the input is bytes of text"):
        Run.create({"task": {"name": "classify", "path": "a.csv", "reverse_complement": True}})


def places_by_split(run):
    """Return the chromosome and the bases of each record, by split."""
    records, splits = run.task.records, run.task.data_history().splits
    places = [set(), set(), set()]
    for (start, end), split in zip(records.keys.spans.tolist(), splits.tolist(), strict=True):
        if split >= 0:
            places[split].update(range(start, end))
    return places


def test_splits_go_by_chromosome(genome):
    run = Run.create({"task": {"name": "tag", "path": genome.fasta, "annotation": genome.gff, "features": "CDS"}})
    chromosomes = [{place // spans.RANGE for place in own} for own in places_by_split(run)]
    assert list(map(len, chromosomes)) == [3, 1, 1]
    assert len(set.union(*chromosomes)) == 5


def test_no_training_window_overlaps_a_held_out_one_on_a_single_chromosome(in_tmp):
    letters = random_dna(40_000)
    write_fasta(in_tmp / "one.fa", {"chr": letters})
    (in_tmp / "genes.bed").write_text("".join(f"chr\t{start}\t{start + 90}\n" for start in range(0, 39_000, 200)))
    run = Run.create({"task": {"name": "tag", "path": "one.fa", "annotation": "genes.bed", "length": 100}})

    def bases(batch):
        masks = torch.ones_like(batch.inputs).bool() if batch.mask is None else batch.mask
        texts = [bytes(row[mask].tolist()).decode() for row, mask in zip(batch.inputs, masks, strict=True)]
        places = [place for text in texts for place in range(letters.index(text), letters.index(text) + len(text))]
        assert batch.targets[masks].tolist() == [int(not (place % 200 < 90 and place < 39_000)) for place in places]
        return places

    validation, test = (bases(run.splits[name].whole()) for name in ("validation", "test"))
    train = set(bases(run.splits["train"](4000, torch.Generator().manual_seed(0))))
    assert len(train) + len(validation) + len(test) == len({*train, *validation, *test}) > 39_900
    assert 3000 < len(test) < 5000


@pytest.mark.filterwarnings("ignore:Not trained on", "ignore:Skipped")
@pytest.mark.parametrize("is_stated", [False, True])
def test_overlapping_intervals_are_never_on_both_sides(in_tmp, is_stated, zoo_command):
    write_fasta(in_tmp / "one.fa", {"chr": random_dna(30_000)})
    starts = random.Random(0).sample(range(29_000), 500)
    lines = [f"chr\t{start}\t{start + 50}\t{'ab'[start % 2]}\t0\t+\n" for start in starts]
    (in_tmp / "peaks.bed").write_text("".join(lines[60 * is_stated :]))
    (in_tmp / "other.bed").write_text("".join(lines[:60]))
    task = {
        "name": "classify",
        "path": "peaks.bed",
        "reference": "one.fa",
        "test_path": "other.bed" if is_stated else None,
    }
    train, validation, test = places_by_split(Run.create({"task": task}))
    assert not train & (validation | test)
    assert len(train) > 3 * len(test) > 0
    run = zoo.train(task=task, model=SMALL, trainer=BRIEFLY).path
    assert zoo.predict(run, "other.bed").id[0] == f"chr:{starts[0]}-{starts[0] + 50}(+)"
    trained_on = min(train) % spans.RANGE
    (in_tmp / "shifted.bed").write_text(f"chr\t{trained_on + 3}\t{trained_on + 40}\ta\n")
    assert "only records that were trained on" in zoo_command("eval", run, "shifted.bed")[2]


def test_a_run_is_known_by_its_genome_and_annotation(in_tmp):
    write_fasta(in_tmp / "one.fa", {"chr": random_dna(5000)})
    names = []
    for file, size in (("a.bed", 20), ("b.bed", 20), ("b.bed", 21)):
        (in_tmp / file).write_text("".join(f"chr\t{start}\t{start + size}\n" for start in range(0, 4900, 50)))
        names.append(Run.create({"task": {"name": "tag", "path": "one.fa", "annotation": file}}).config.name)
    assert names[0] == names[1] != names[2]


def test_tagging_holds_out_only_what_pretraining_on_the_genome_did_not_read(in_tmp):
    letters = random_dna(300_000)
    write_fasta(in_tmp / "one.fa", {"chr": letters})
    (in_tmp / "genes.bed").write_text("".join(f"chr\t{start}\t{start + 90}\n" for start in range(0, 299_000, 200)))
    base = zoo.train(task={"name": "mlm", "path": "one.fa"}, model=SMALL, trainer=BRIEFLY | {"eval_examples": 4})
    read = "".join(Run.open(base.path).task.text.chunks("train"))
    run = Run.create({"init": base.path, "task": {"name": "tag", "path": "one.fa", "annotation": "genes.bed"}})
    for name in ("validation", "test"):
        texts = [bytes(row[:40].tolist()).decode() for row in run.splits[name].whole().inputs]
        assert len(texts) > 8
        assert not any(text in read for text in texts)


@given(st.lists(st.tuples(st.integers(1, 40), st.integers(1, 9)), max_size=12), st.integers(0, 6))
def test_spans_overlap_if_they_share_a_base(drawn, count):
    both = np.array([(start, start + size) for start, size in drawn], np.int64).reshape(-1, 2)
    covered = {base for start, end in both[count:] for base in range(start, end)}
    assert spans.overlap(both[:count], both[count:]).tolist() == [
        bool(covered & set(range(*own))) for own in both[:count]
    ]


@pytest.mark.parametrize("format", ["transformers", pytest.param("onnx", marks=pytest.mark.slow)])
def test_an_export_reads_both_strands_too(gene_run, in_tmp, format):
    zoo.export(gene_run.path, out="exported", format=format)
    model, texts = zoo.load(gene_run.path), [random_dna(40), random_dna(23, 1)]
    inputs, mask = model.preprocess(texts, with_mask=True)
    if format == "onnx":
        import onnxruntime

        session = onnxruntime.InferenceSession("exported/model.onnx")
        got = torch.from_numpy(session.run(None, {"inputs": inputs.numpy(), "mask": mask.numpy()})[0])
    else:
        from transformers import AutoModelForTokenClassification, AutoTokenizer

        tokens = AutoTokenizer.from_pretrained("exported")(texts, padding=True, return_tensors="pt")
        got = AutoModelForTokenClassification.from_pretrained("exported")(**tokens).logits
    torch.testing.assert_close(got[mask], model(inputs, mask)[mask], atol=1e-4, rtol=0)


def test_a_run_on_a_genome_is_audited_and_ranked(genome, gene_run, zoo_command, in_tmp):
    assert gene_run.ess["forward"]["entropy"] > 1
    assert zoo_command("audit", gene_run.path, "inputs=2", "untrained=false")[0] == 0
    entry = (
        f"task: tag, task.path: {genome.fasta}, task.annotation: {genome.gff}, task.features: [CDS], task.length: 64"
    )
    settings = "{model.dim: 8, model.depth: 1, trainer.max_steps: 4, trainer.eval_every: 4}"
    (in_tmp / "genes.yaml").write_text(
        f"budget: fixed\nmixers: [hyena]\ntasks:\n  genes: {{{entry}}}\nsettings: {settings}\n"
    )
    code, _, errors = zoo_command("leaderboard", "suite=genes.yaml", "seeds=[0]", "lrs=0.01", "out=board")
    assert code == 0, errors
    assert 0 < zoo.results("board").accuracy[0] < 1
