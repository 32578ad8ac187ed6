import hashlib
import math
import random
import unicodedata
from collections import Counter
from itertools import pairwise

import pyarrow
import pyarrow.parquet
import pytest
import torch
import torch.nn.functional as F

import zoo
from tests.helpers import TINY, held_out, training_batches, write_text, write_tokenizer
from zoo.analysis.generate import continue_prompt
from zoo.data.batch import Batch
from zoo.data.codecs.tokenizers import Bytes
from zoo.data.sources import corpus
from zoo.data.splits import Split
from zoo.models.window import tokens_to_read
from zoo.tasks.text import LanguageModel, MaskedLanguageModel
from zoo.utils.errors import InputError
from zoo.utils.formatting import printable

SMALL = {"task.length": 24, "model.dim": 16, "trainer.max_steps": 60, "trainer.batch_size": 8, "trainer.lr": 2e-2}


def read_corpus(path):
    source = corpus.Corpus(path)
    return {split: "".join(source.chunks(split)) for split in ("train", "validation", "test")}


def recalled_by_hand(task, inputs, targets):
    training = task.training_tokens.windows(torch.tensor([0]), len(task.training_tokens))[0].tolist()
    counts, rows = Counter(pairwise(training)), []
    for row in zip(inputs.tolist(), targets.tolist(), strict=True):
        pairs = list(zip(*row, strict=True))
        rows.append([pair in pairs[:n] and counts[pair] <= task.rare for n, pair in enumerate(pairs)])
    return torch.tensor(rows)


@pytest.fixture
def text(in_tmp):
    return write_text(in_tmp / "story.txt")


def test_the_splits_are_separate_stretches_of_the_text(text):
    whole, parts = text.read_text(encoding="utf-8"), read_corpus(text)
    assert parts["train"] + parts["validation"] + parts["test"] == whole
    assert len(parts["validation"]) == len(parts["test"]) == len(whole) // 20
    task = LanguageModel(path=text, length=24)
    inputs, targets = held_out(task, "test")
    assert parts["test"].encode().startswith(bytes([*inputs.flatten(), targets[-1, -1]]))
    for row, following in zip(*training_batches(task, 20)[0][:2], strict=True):
        assert torch.equal(row[1:], following[:-1])
        assert bytes([*row, following[-1]]) in parts["train"].encode()


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: unicodedata.normalize("NFD", text).rstrip("\n").encode(),
    ],
)
def test_a_text_is_the_same_however_it_was_saved(saved, text):
    (other := text.with_name("other.TXT")).write_bytes(saved(text.read_text(encoding="utf-8")))
    assert read_corpus(other) == read_corpus(text)
    assert LanguageModel(path=other).fingerprint() == LanguageModel(path=text).fingerprint()


@pytest.mark.parametrize("ending", [b"\x81", "é".encode()[:1], "é\n".encode("cp1252"), "Утром".encode("cp1251")])
def test_another_encoding_or_a_stray_byte_is_named_with_its_line(tmp_path, ending):
    (file := tmp_path / "book.txt").write_bytes(("café\n" * 40).encode() + ending)
    with pytest.raises(InputError, match=r"book\.txt is not UTF-8 at line 41"):
        read_corpus(file)


@pytest.mark.parametrize("marks", ["", "'", '"', "'\"\\\t\x7f"])
def test_small_chunks_change_neither_the_fingerprint_nor_the_windows(text, marks, monkeypatch):
    text.write_text(unicodedata.normalize("NFD", marks + text.read_text("utf-8") + "é " * 200), "utf-8", newline="\r\n")
    whole = read_corpus(text)
    monkeypatch.setattr(corpus, "CHUNK_CHARACTERS", 50)
    monkeypatch.setattr("zoo.utils.io.CHUNK_BYTES", 7)
    assert read_corpus(text) == whole
    task = LanguageModel(path=text, length=120)
    assert task.fingerprint() == hashlib.sha256(repr((whole, None)).encode()).hexdigest()[:16]
    inputs, _ = held_out(task, "validation")
    assert whole["validation"].encode().startswith(bytes(inputs.flatten().tolist()))
    training = whole["train"].encode()
    bigrams, counts = zip(*sorted(Counter(256 * a + b for a, b in pairwise(training)).items()), strict=True)
    assert task.training_tokens.count_bigrams(torch.tensor(bigrams), 10**6).tolist() == list(counts)


def test_a_folder_of_books_is_read_once_whatever_their_titles(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"year": [1950]}), tmp_path / "catalogue.parquet")
    for title in ("Emma", "Night Train", "The Turing Test", "README"):
        (tmp_path / f"{title}.txt").write_text(f"{title}\n" * 40)
    (tmp_path / "Emma (1).txt").write_text("Emma\n" * 40)
    with pytest.warns(UserWarning, match="copies, and files of other types: 2"):
        parts = read_corpus(tmp_path)
    assert "".join(parts.values()) == "Emma\n" * 40 + "Night Train\n" * 40 + "The Turing Test\n" * 40
    assert len(parts["test"]) < 100


def test_the_text_that_the_splits_were_cut_from_is_not_trained_on(text):
    whole = text.read_text(encoding="utf-8")
    for name, part in (("train", whole[:3000]), ("test", whole[3000:])):
        text.with_name(f"{name}.txt").write_text(part, encoding="utf-8")
    with pytest.raises(InputError, match=r"story\.txt holds the text of .*test\.txt"):
        read_corpus(text.parent)


def test_a_hub_data_set_keeps_its_own_splits(tmp_path, monkeypatch):
    (tmp_path / "raw").mkdir()
    for split in ("train", "validation", "test"):
        rows = pyarrow.table({"text": [f" = {split} = \n", "", None, "and more"]})
        pyarrow.parquet.write_table(rows, tmp_path / "raw" / f"{split}-00000-of-00001.parquet")
    asked = []
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *a, **k: asked.append((a, k)) or str(tmp_path))
    inputs, _ = held_out(LanguageModel(dataset="owner/name/raw", length=9), "test")
    assert asked[0][0] == ("owner/name",)
    assert {"raw/*.parquet", "raw/*.jsonl"} < set(asked[0][1]["allow_patterns"])
    assert bytes(inputs.flatten().tolist()) == b" = test = \nand mor"


def test_bigram_recall_takes_rare_bigrams_that_came_earlier(text):
    task = LanguageModel(path=text, length=40, rare=20)
    inputs, targets = held_out(task, "validation")
    inputs[0], targets[0] = torch.tensor(random.Random(0).choices(b"XY", k=41)).unfold(0, 40, 1)
    expected, asked = recalled_by_hand(task, inputs, targets), []
    scores = task.more_scores(Split.in_memory(Batch(inputs, targets)), 1, lambda part: asked.append(part.whole()) or 1)
    assert torch.equal(asked[0].targets != -100, expected[expected.any(1)])
    assert (scores["recall_tokens"], expected[0].sum()) == (expected.sum(), 36)


def test_a_language_model_reports_its_perplexities_and_opens_without_its_tokenizer(text, zoo_command):
    tokenizer = write_tokenizer(text.with_name("tokenizer.json"))
    settings = {"task.path": text, "task.tokenizer": str(tokenizer), "task.rare": 1000}
    result = zoo.train(mixer="gla", task="lm", **SMALL | settings)
    model = zoo.load(result.path)
    inputs, targets = held_out(model.task, "test")
    losses = F.cross_entropy(model(inputs).mT, targets, reduction="none").detach()
    recalled = recalled_by_hand(model.task, inputs, targets)
    assert result.test["perplexity"] == pytest.approx(math.exp(losses.mean()), rel=1e-4)
    assert result.test["recall_perplexity"] == pytest.approx(math.exp(losses[recalled].mean()), rel=1e-4)
    assert result.test["recall_tokens"] == recalled.sum() > 0
    tokenizer.rename("moved.json")
    assert torch.equal(zoo.load(result.path)(inputs), model(inputs))
    assert "repeat a rare bigram" in zoo_command("eval", result.path)[1]
    assert zoo_command("generate", result.path, "prompt=hyena", "tokens=2")[1].startswith("hyena ")


def test_mlm_hides_exactly_the_tokens_that_it_scores(text):
    task = MaskedLanguageModel(path=text, length=20)
    inputs, targets = held_out(task, "test")
    assert torch.equal(inputs == 256, targets != -100)
    assert (inputs == 256).sum(1).unique().item() == 6
    restored = inputs.where(targets == -100, targets)
    assert read_corpus(text)["test"].encode().startswith(bytes(restored.flatten().tolist()))


@pytest.mark.parametrize(("task", "mixer"), [("lm", "mamba"), ("mlm", "hyena")])
def test_text_is_learned(task, mixer, text):
    test = zoo.train(mixer=mixer, task=task, **SMALL | {"task.path": text, "trainer.max_steps": 150}).test
    assert test["accuracy"] > test["guessing"] + 0.2


@pytest.mark.parametrize(("mixer", "has_residual"), [("orchid", True), ("attention", False)])
def test_the_encoder_preset_learns(mixer, has_residual, text):
    settings = SMALL | {"task.path": text, "trainer.max_steps": 150}
    result = zoo.train(mixer=mixer, task="mlm", model="encoder", **settings)
    block = zoo.load(result.path).backbone.blocks[0]
    assert ("residual" in block.mixer.realize(torch.randn(1, 4, 16)).branches, block.mlp.blocks) == (has_residual, 4)
    assert result.test["accuracy"] > result.test["guessing"] + 0.1


def test_generation_continues_as_the_whole_model_would(text, zoo_command):
    run = zoo.train(mixer=["hyena", "mamba"], task="lm", **SMALL | {"task.path": text}).path
    model, tokens = zoo.load(run), list("café, or".encode())
    for _ in range(40):
        tokens.append(
            int(model(torch.tensor([tokens[-tokens_to_read(len(tokens), model.task.seq_len) :]]))[0, -1].argmax())
        )
    expected = printable(bytes(tokens).decode(errors="replace")) + "\n"
    for greedy in ("temperature=0", "top_k=1"):
        assert zoo_command("generate", run, "prompt=café, or", "tokens=40", greedy)[:2] == (0, expected)
    first, again, other = (zoo_command("generate", run, "prompt=7", "tokens=30", f"seed={s}")[1] for s in (1, 1, 2))
    assert first == again != other
    long_prompt = zoo_command("generate", run, "prompt=\x1b[2J\t" + "to be " * 60, "tokens=1")[1]
    assert long_prompt.startswith("\\x1b[2J\tto be")
    assert "Add prompt=" in zoo_command("generate", run)[2]
    assert "task=lm" in zoo_command("generate", zoo.train(**TINY).path, "prompt=a")[2]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["mixer=orchid"], "cannot be causal"),
        (["mixer=m2", "mixer.causal=false"], "needs a causal mixer"),
        (["mixer=gla", "task.length=5000"], "lower task.length"),
        (["mixer=gla", "task.tokenizer=story.txt"], "is not a tokenizer.json"),
        (["mixer=gla", "task.path=nowhere.txt"], "does not exist"),
    ],
)
def test_bad_input_is_named(words, message, text, zoo_command):
    code, _, errors = zoo_command("train", "task=lm", f"task.path={text}", *words)
    assert code == 2
    assert message in errors


def test_a_file_that_changes_while_it_is_read_is_not_cached(text):
    task = LanguageModel(path=text, length=8)
    task.fingerprint()
    text.write_text("other " * 2000)
    with pytest.raises(InputError, match="changed while it was read"):
        task.load(0)


@pytest.mark.parametrize(
    ("letters", "prompt", "expected"),
    [("ACGT", "acgt", "ACGT"), ("ACGU", "ACGU", "ACGU"), ("ACDEFGHIKLMNPQRSTVWY", "MK", "ACDEFGHIKLMNPQRSTVWY")],
)
def test_a_run_on_letters_generates_only_its_alphabet(letters, prompt, expected, in_tmp, zoo_command):
    records = ("".join(random.Random(n).choices(letters, k=200)) for n in range(60))
    (in_tmp / "reads.fa").write_text("".join(f">r{n}\n{record}\n" for n, record in enumerate(records)))
    run = zoo.train(mixer="hyena", task="lm", **SMALL | {"task.path": "reads.fa", "trainer.max_steps": 2}).path
    out = zoo_command("generate", run, f"prompt={prompt}", "tokens=300", "temperature=5", "samples=3")[1]
    assert set(out) == {*expected, "\n"}
    assert (len(out), out.count(f"\n\n{prompt.upper()}") >= 2) == (3 * (300 + len(prompt)) + 5, True)
    with pytest.raises(InputError, match="letters, and the prompt has '7'"):
        next(continue_prompt(run, {"prompt": "ACG7"}))


def test_generation_streams_its_text_and_holds_back_half_a_character(text):
    run = zoo.train(mixer="gla", task="lm", **SMALL | {"task.path": text, "trainer.max_steps": 2}).path
    assert next(continue_prompt(run, {"prompt": "café", "tokens": 10**6})) == "café"
    assert list(map(Bytes().decoder(), [*"é!".encode(), 0xC3, None])) == ["", "é", "!", "", "\ufffd"]
