"""Tags in tables and in CoNLL: how they are read, where they stand among the tokens, and their scores."""

import json
import random

import pandas
import pytest
import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

import zoo
from tests.tagging.genes import BRIEFLY, SMALL, random_dna
from zoo.data.batch import Batch
from zoo.data.codecs.tags import Tags
from zoo.data.codecs.text import ModelText, Text
from zoo.data.sources.rows import Origin, Row
from zoo.runs.run import Run
from zoo.training.cuda_graph import pad_to_few_lengths
from zoo.utils.errors import InputError

SEQUENCES = [random_dna(6 + n % 5, n) for n in range(40)]
TAG_OF = {"A": "H", "C": "E", "G": "C", "T": "C"}


def examples(**task):
    """Return each record's tokens with their tags, with ? for one that is not scored."""
    run = Run.create({"task": {"name": "tag", **task}})
    batches = [batch for split in run.splits.values() for batch in split.batches(1)]
    return [(b.inputs[0], ["?" if n < 0 else run.task.labels[n] for n in b.targets[0].tolist()]) for b in batches]


def as_text(**task):
    return sorted((bytes(tokens.tolist()).decode(), "".join(tags)) for tokens, tags in examples(**task))


@pytest.mark.parametrize("write", ["".join, " ".join, ", ".join, "|".join, str, json.dumps, list])
def test_a_column_of_tags_is_read_however_it_is_written(in_tmp, write):
    table = pandas.DataFrame({"sequence": SEQUENCES, "labels": [write([TAG_OF[c] for c in s]) for s in SEQUENCES]})
    table.to_parquet("a.parquet") if write is list else table.to_csv("a.csv", index=False)
    assert as_text(path=in_tmp) == sorted((s, "".join(map(TAG_OF.get, s))) for s in SEQUENCES)


def test_a_mask_must_be_given_its_role_and_then_decides_what_is_scored(in_tmp):
    rows = [f"{s},{''.join(map(TAG_OF.get, s))},00{'1' * (len(s) - 2)}\n" for s in SEQUENCES]
    (in_tmp / "a.csv").write_text("sequence,labels,mask\n" + "".join(rows))
    with pytest.raises(InputError, match=r"mask may say which positions are scored.* Add task.scored=mask"):
        examples(path="a.csv")
    assert as_text(path="a.csv", scored="mask") == sorted(
        (s, "??" + "".join(map(TAG_OF.get, s[2:]))) for s in SEQUENCES
    )
    run = zoo.train(task={"name": "tag", "path": "a.csv", "scored": "mask"}, model=SMALL, trainer=BRIEFLY)
    test = Run.open(run.path).splits["test"].whole()
    is_right = zoo.load(run.path)(test.inputs, test.mask).argmax(-1) == test.targets
    assert run.test["accuracy"] == pytest.approx(float(is_right.sum() / (test.targets >= 0).sum()))
    with pytest.warns(UserWarning, match="Left blank"):
        predicted = zoo.predict(run.path, ["ACGTA", "", "GG"]).prediction
    assert [len(predicted[0]), pandas.isna(predicted[1]), len(predicted[2])] == [5, True, 2]


def test_a_wrong_number_of_tags_is_named(in_tmp):
    rows = [f"{s},{'H' * (len(s) - 1 - (n == 7))}E\n" for n, s in enumerate(SEQUENCES)]
    (in_tmp / "a.csv").write_text("sequence,label\n" + "".join(rows))
    with pytest.raises(InputError, match="line 9 has 8 positions, and 7 values in label"):
        examples(path="a.csv")


def test_the_tags_of_words_are_never_split_into_characters_or_lose_a_comma(in_tmp):
    rows = "".join(f'"w{n} , sat","NN , VB"\n' for n in range(10, 50))
    (in_tmp / "a.csv").write_text("text,labels\n" + rows)
    assert as_text(path="a.csv")[0] == ("w10 , sat", "NN???,?VB??")
    (in_tmp / "a.csv").write_text("text,labels\n" + rows + "John sat on a mat today,B-PER O\n")
    with pytest.raises(InputError, match="line 42 has 6 words, and 2 values"):
        examples(path="a.csv")


CONLL = {
    "a.conll": "#\tO\nZoë\tB-P\nn{n}\tI-P\n \t\n",
    "a.txt": "-DOCSTART- -X- O\n\n# SYM O\nZoë NNP B-P\nn{n} CD I-P\n\n",
    "a.tsv": "#\tO\r\nZoë\tB-P\r\nn{n}\tI-P\r\n\r\n",
    "a.iob2": "# sent_id = {n}\n#  O\nZoë  B-P\nn{n} I-P\n\n\n",
    "a.bio": "1\t#\tO\n2\tZoë\tB-P\n3\tn{n}\tI-P\n\n",
    "a.conllu": "# checked by hand\n"
    "1\t#\t_\tO{rest}\n2-3\tjoined\t_\t_{rest}\n2\tZoë\t_\tB-P{rest}\n3\tn{n}\t_\tI-P{rest}\n\n",
}


@pytest.mark.parametrize("name", CONLL)
def test_conll_gives_a_tag_to_the_first_byte_of_each_word(in_tmp, name):
    (in_tmp / name).write_bytes("".join(CONLL[name].format(n=n, rest="\t_" * 6) for n in range(10, 50)).encode())
    assert as_text(path=name) == [(f"# Zoë n{n}", "O?B-P????I-P??") for n in range(10, 50)]


def test_a_word_without_its_tag_is_named(in_tmp):
    (in_tmp / "a.conll").write_text("a O\nb B-X\n\nc O\nd\n")
    with pytest.raises(InputError, match="line 5 has 1 columns, and the first word has 2"):
        examples(path="a.conll")


def test_with_subwords_each_tag_stays_on_its_word():
    names = ["[UNK]", "[CLS]", "[SEP]", "un", "##do", "##ne", "it", "new", "york"]
    tokenizer = Tokenizer(models.WordPiece({name: number for number, name in enumerate(names)}, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    row = Row({"text": ["Undone", "\u200b", "New York", "it", "\u200b"], "sequence": "ACGT"}, Origin("a"))
    (tokens, _), firsts = ModelText(tokenizer=tokenizer.to_str()).positions(row, ["text"], by_word=True)
    assert [names[token] for token in tokens] == [
        "[CLS]",
        "un",
        "##do",
        "##ne",
        "[UNK]",
        "new",
        "york",
        "it",
        "[UNK]",
        "[SEP]",
    ]
    assert firsts.tolist() == [1, 4, 5, 7, 8]
    with pytest.raises(InputError, match="joins several letters into one token"):
        Text(tokenizer=tokenizer.to_str(), letters="dna").positions(row, ["sequence"], by_word=False)


def test_a_long_table_has_a_tag_in_each_row(in_tmp):
    rows = [f"s{n},{t},{n + t / 10},{'' if t == 1 else 'ab'[t > 2]}\n" for n in range(30) for t in range(5)]
    random.Random(0).shuffle(rows)
    (in_tmp / "a.csv").write_text("id,t,x,label\n" + "".join(rows))
    found = examples(path="a.csv", time="t")
    assert len(found) == 30
    assert all(tags == list("a?abb") and (steps.diff(dim=0) > 0).all() for steps, tags in found)
    run = zoo.train(task={"name": "tag", "path": "a.csv", "time": "t", "length": 3}, model=SMALL, trainer=BRIEFLY)
    assert list(map(len, zoo.predict(run.path, "a.csv").prediction)) == [5] * 30


def test_spans_and_classes_are_scored_beside_their_baselines():
    tags = Tags(names=("B-X", "I-X", "O"), by_word=True)
    true = torch.tensor([[0, -100, 1, 2, 0], [1, 2, 2, 0, 1], [2, 2, -100, -100, -100]])  # a span ends with its record
    predicted = torch.tensor([[0, 2, 1, 2, 0], [2, 2, 2, 0, 2], [2, 2, 0, 0, 0]])
    scores = tags.report(*tags.kept_for_report(torch.nn.functional.one_hot(predicted).float(), true))
    assert (scores["span_f1"], scores["baseline_span_f1"]) == pytest.approx((2 * 2 / (4 + 3), 0))
    assert scores["details"]["I-X"] == pytest.approx(
        {"precision": 1, "recall": 1 / 3, "f1": 0.5, "examples": 3, "baseline_f1": 6 / 14}
    )


def test_a_pretrained_encoder_is_fine_tuned_on_words_and_exported(pretrained, in_tmp):
    from transformers import AutoModelForTokenClassification, AutoTokenizer

    draw = random.Random(0)
    sentences = ([draw.randrange(12) for _ in range(draw.randint(3, 8))] for _ in range(200))
    lines = ("".join(f"w{word}\t{'O' if word > 2 else 'B-low'}\n" for word in own) + "\n" for own in sentences)
    (in_tmp / "a.conll").write_text("".join(lines))
    trainer = {"max_steps": 100, "eval_every": 100, "lr": 3e-3, "precision": "fp32", "quiet": True}
    run = zoo.train(init=pretrained("bert"), task={"name": "tag", "path": "a.conll"}, trainer=trainer)
    assert run.test["span_f1"] > 0.9
    assert zoo.predict(run.path, ["w1 w7 w9 w0"]).prediction[0] == "B-low O O B-low"
    zoo.export(run.path, out="exported")
    model, tokens = (
        AutoModelForTokenClassification.from_pretrained("exported"),
        AutoTokenizer.from_pretrained("exported")("w1 w7", return_tensors="pt"),
    )
    assert [model.config.id2label[n] for n in model(**tokens).logits[0, 1:3].argmax(-1).tolist()] == ["B-low", "O"]


def test_padding_for_a_cuda_graph_pads_the_tags_too():
    batch = pad_to_few_lengths(Batch(torch.ones(1, 30), torch.ones(1, 30).long()), 30, 100, has_tags=True)
    assert batch.targets.tolist() == [[1] * 30 + [-100] * 2]


@pytest.mark.parametrize("out", ["out.csv", "out.bed"])
def test_a_run_on_proteins_refuses_dna_but_not_a_peptide_of_the_same_letters(in_tmp, zoo_command, out):
    (in_tmp / "a.csv").write_text("sequence,labels\n" + "".join(f"M{s}E,{'H' * len(s)}CC\n" for s in SEQUENCES))
    run = zoo.train(mixer="identity", task={"name": "tag", "path": "a.csv"}, model=SMALL, trainer=BRIEFLY)
    (in_tmp / "rna.fa").write_text(f">one\n{random_dna(60).replace('T', 'U').lower()}\n")
    code, _, errors = zoo_command("predict", run.path, "rna.fa", f"out={out}")
    assert code == 2
    assert "rna.fa holds DNA or RNA, and this run reads proteins" in " ".join(errors.split())
    assert not (in_tmp / out).exists()
    (in_tmp / "peptides.fa").write_text(f">silk\n{'GA' * 20}\n>short\nGAT\n")
    assert zoo_command("predict", run.path, "peptides.fa", f"out={out}")[0] == 0
    assert "silk" in (in_tmp / out).read_text()
