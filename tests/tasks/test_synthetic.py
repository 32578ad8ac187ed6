import re

import pytest
import torch
import yaml

import zoo
from tests.helpers import TINY, held_out, training_batches
from zoo.tasks.synthetic.compression import Compression
from zoo.tasks.synthetic.fuzzy_recall import FuzzyRecall
from zoo.tasks.synthetic.memorization import Memorization
from zoo.tasks.synthetic.mqar import MQAR
from zoo.tasks.synthetic.recall import NoisyRecall, Recall
from zoo.tasks.synthetic.selective_copy import SelectiveCopy
from zoo.training.api import evaluate_run


def test_recall_asks_for_the_value_of_a_key_that_appeared():
    inputs, targets = Recall(length=16).sample(300, torch.Generator().manual_seed(0))
    assert inputs.shape == (300, 18)
    for (*pairs, separator, question), target in zip(inputs.tolist(), targets.tolist(), strict=True):
        dictionary = dict(zip(pairs[::2], pairs[1::2], strict=True))
        assert [dictionary[key] for key in pairs[::2]] == pairs[1::2]
        assert (separator, dictionary[question]) == (18, target)
    assert inputs[:, :16:2].unique().tolist() == list(range(9))
    assert targets.unique().tolist() == list(range(9, 18))


def test_several_questions_are_each_scored_at_their_own_position():
    task = Recall(vocab=30, queries=16)
    inputs, targets = task.sample(1000, torch.Generator().manual_seed(0))
    for tokens, labels in zip(inputs.tolist(), targets.tolist(), strict=True):
        dictionary = dict(zip(tokens[:128:2], tokens[1:128:2], strict=True))
        assert (tokens[128], len(tokens)) == (28, 145)
        assert labels == [-100] * 129 + [dictionary[question] for question in tokens[129:]]
    assert task.guessing(inputs, targets) == pytest.approx(0.20, abs=0.02)
    assert task.head(4)(torch.randn(2, 145, 4)).shape == (2, 145, 30)


@pytest.mark.parametrize(("vocab", "score"), [(20, 0.29), (30, 0.20), (40, 0.16)])
def test_guessing_on_recall(vocab, score):
    task = Recall(vocab=vocab)
    assert task.guessing(*task.sample(8000, torch.Generator().manual_seed(0))) == pytest.approx(score, abs=0.02)


def test_mqar_asks_each_key_once_and_never_shows_the_answer():
    inputs, targets = MQAR(vocab=32, length=40, pairs=4).sample(300, torch.Generator().manual_seed(0))
    for tokens, labels in zip(inputs.tolist(), targets.tolist(), strict=True):
        dictionary = dict(zip(tokens[:8:2], tokens[1:8:2], strict=True))
        assert len(set(dictionary.values())) == 4
        assert all(1 <= key < 16 <= value < 32 for key, value in dictionary.items())
        assert sorted(filter(None, tokens[8::2])) == sorted(dictionary)
        assert not any(tokens[9::2])
        assert labels == [-100] * 8 + [dictionary.get(token, -100) for token in tokens[8:]]
    asked = (targets != -100).sum(0)
    assert asked[8] > 3 * asked[38] > 0


@pytest.mark.parametrize("gaps", ["even", "random"])
def test_selective_copy_asks_for_the_content_in_order(gaps):
    inputs, targets = SelectiveCopy(vocab=7, length=14, tokens=3, gaps=gaps).sample(
        200, torch.Generator().manual_seed(0)
    )
    for tokens, labels in zip(inputs.tolist(), targets.tolist(), strict=True):
        assert tokens[10:] == [6, 5, 5, 5]
        assert labels == [-100] * 11 + [token for token in tokens[:10] if token != 5]
    assert (inputs[:, :10] != 5).any(0).all()


def test_selective_copy_has_mads_nearly_even_gaps():
    inputs, _ = SelectiveCopy().sample(500, torch.Generator().manual_seed(0))
    places = (inputs < 14).nonzero()[:, 1].view(500, 16)
    blanks = places.diff().float() - 1  # binomial: each of the 223 goes before one of 16 tokens
    assert (blanks.mean(), blanks.var()) == pytest.approx((223 / 16, 223 / 16 * 15 / 16), rel=0.05)
    assert places[:, -1].unique().tolist() == [238]


def test_compression_scores_the_marker():
    task = Compression(vocab=5, length=6)
    inputs, targets = task.sample(50, torch.Generator().manual_seed(0))
    assert torch.equal(inputs, targets)
    assert task.guessing(inputs[:1], torch.tensor([[2, 0, 2, 1, 2, 4]])) == pytest.approx(4 / 6)


def test_compression_rebuilds_every_token_from_the_last_position_alone():
    task = Compression(vocab=5, length=6, score_marker=False)
    inputs, targets = task.sample(50, torch.Generator().manual_seed(0))
    assert torch.equal(targets[:, :-1], inputs[:, :-1])
    assert (inputs[:, -1].unique().item(), targets[:, -1].unique().item(), targets.max()) == (4, -100, 3)
    x = torch.randn(1, 6, 8, requires_grad=True)
    scores = task.head(8)(x)
    assert len(scores[0].unique(dim=0)) == 6
    assert torch.autograd.grad(scores.square().sum(), x)[0][0].any(1).tolist() == [False] * 5 + [True]
    assert task.guessing(inputs[:1], torch.tensor([[2, 0, 2, 1, 2, -100]])) == 3 / 5


@pytest.mark.parametrize(
    "task", [Recall(), MQAR(), Recall(train_examples=50), SelectiveCopy(), Compression(), NoisyRecall(), FuzzyRecall()]
)
def test_data_depends_on_the_seed_and_the_step_alone(task):
    first = training_batches(task, 8, 1)[3][0]
    torch.manual_seed(123)
    data = training_batches(task, 8, 1)
    assert not torch.equal(data[2][0], first)
    assert torch.equal(data[3][0], first)
    assert not torch.equal(training_batches(task, 8, 2)[3][0], first)


def test_a_fixed_set_is_seen_once_per_epoch():
    task = Recall(train_examples=10)
    for size in (4, 25):
        stream = torch.cat([training_batches(task, size)[step][0] for step in range(100 // size)])
        assert all(
            torch.equal(epoch.unique(dim=0), held_out(task, "train")[0].unique(dim=0)) for epoch in stream.split(10)
        )


def test_the_splits_share_no_example_even_where_chance_would_repeat_them():
    task = Recall(vocab=8, length=6, validation_examples=100, test_examples=100)
    inputs = training_batches(task, 2000)[0][0], held_out(task, "validation")[0], held_out(task, "test")[0]
    train, validation, test = ({tuple(row) for row in rows.tolist()} for rows in inputs)
    assert min(map(len, (train, validation, test))) > 50
    assert len(train | validation | test) == len(train) + len(validation) + len(test)


def test_a_task_with_too_few_examples_is_refused():
    with pytest.raises(ValueError, match="too few distinct examples"):
        Recall(vocab=6, length=2).load(0)


@pytest.mark.parametrize(
    ("task", "options"),
    [("recall", {}), ("mqar", {"pairs": 4}), ("selective_copy", {"tokens": 4}), ("compression", {})],
)
def test_identity_does_no_better_than_guessing(task, options, tmp_path):
    task = {"name": task, "length": 16, **options}
    result = zoo.train(mixer="identity", task=task, model={"dim": 16}, trainer={"max_steps": 100}, out=tmp_path)
    assert 0 < result.test["accuracy"] < result.test["guessing"]


def test_noisy_recall_asks_only_for_pairs_that_the_noise_left():
    task = NoisyRecall(length=12, noise=0.7, queries=3)
    inputs, targets = task.sample(2000, torch.Generator().manual_seed(0))
    for tokens, labels in zip(inputs.tolist(), targets.tolist(), strict=True):
        pairs = list(zip(tokens[:12:2], tokens[1:12:2], strict=True))
        assert all(key < 8 <= value < 16 or min(key, value) >= 18 for key, value in pairs)
        assert (tokens[12], labels) == (16, [-100] * 13 + [dict(pairs)[key] for key in tokens[13:]])
    assert (inputs[:, :12] >= 18).float().mean() == pytest.approx(0.7 - 0.7**6 / 6, abs=0.02)
    assert inputs.max() == task.vocab - 1 == 33
    assert task.guessing(torch.tensor([[20, 20, 20, 20, 0, 9, 16, 0, 0, 0]]), torch.tensor([[9, 9, 9]])) == 1


def test_fuzzy_recall_asks_for_the_whole_value_of_a_whole_key():
    task = FuzzyRecall(vocab=8, length=40, queries=4)
    inputs, targets = task.sample(300, torch.Generator().manual_seed(0))
    sizes = set()
    for tokens, labels in zip(inputs.tolist(), targets.tolist(), strict=True):
        text, answers = ("".join("abcXYZ|_"[t] if t >= 0 else "." for t in row) for row in (tokens, labels))
        assert re.fullmatch(r"_{0,5}([abc]{1,3}[XYZ]{1,3})+\|[abc_]{24}", text)
        pairs = re.findall("([abc]+)([XYZ]+)", text)
        dictionary = dict(pairs)
        assert all(dictionary[key] == value for key, value in pairs)
        keys = [text[start : start + 3].lstrip("_") for start in range(41, 65, 6)]
        assert answers == "." * 41 + "".join(f"...{dictionary[key]:.<3}" for key in keys)
        sizes |= {(len(key), len(dictionary[key])) for key in keys}
    assert len(sizes) == 9
    assert 1 / 3 < task.guessing(inputs, targets) < 0.55


@pytest.mark.parametrize(("test_keys", "held_out_sizes"), [("longest", {3}), ("any", {1, 2, 3})])
def test_fuzzy_recall_trains_on_all_keys_and_tests_on_mads(test_keys, held_out_sizes):
    def key_sizes(inputs):
        return set((inputs[:, 129:].unflatten(1, (8, 6)) < 7).sum(2).flatten().tolist())

    task = FuzzyRecall(test_keys=test_keys, validation_examples=20, test_examples=20)
    assert key_sizes(training_batches(task, 20)[0][0]) == {1, 2, 3}
    assert key_sizes(held_out(task, "validation")[0]) == key_sizes(held_out(task, "test")[0]) == held_out_sizes


@pytest.mark.parametrize(
    ("task", "option", "then"),
    [
        ("fuzzy_recall", "test_keys", "any"),
        ("selective_copy", "gaps", "random"),
        ("compression", "score_marker", False),
    ],
)
def test_a_run_that_was_stored_without_an_option_scores_as_it_did(task, option, then, tmp_path):
    settings = TINY | {"task.length": 40, f"task.{option}": then}
    result, file = zoo.train(mixer="gla", task=task, out=tmp_path, **settings), tmp_path / "config.yaml"
    config = yaml.safe_load(file.read_text())
    del config["task"][option]
    file.write_text(yaml.safe_dump(config))
    assert evaluate_run(tmp_path, {})["test"] == result.test


def test_memorization_has_one_dictionary_for_every_split_and_seed():
    task = Memorization(vocab=21, length=16)
    splits = [task.load(seed)[name] for seed in (0, 1) for name in ("train", "test")]
    inputs, targets = (torch.cat(parts) for parts in zip(*splits, strict=True))
    pairs = set(zip(inputs[:, ::2].flatten().tolist(), targets[:, 1::2].flatten().tolist(), strict=True))
    assert [sorted(side) for side in zip(*pairs, strict=True)] == [list(range(10)), list(range(10, 20))]
    assert (inputs[:, 1::2].unique().item(), targets[:, ::2].unique().item(), len(splits[0][0])) == (20, -100, 256)
