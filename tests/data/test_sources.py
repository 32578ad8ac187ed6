import os
import shutil
from unittest.mock import Mock

import huggingface_hub.constants
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from huggingface_hub.errors import GatedRepoError
from PIL import Image

from tests.helpers import write_clips, write_images
from zoo.data import cache
from zoo.data.codecs import media
from zoo.data.sources import hub
from zoo.runs.run import Run
from zoo.tasks.cifar10 import CIFAR10
from zoo.tasks.speech import SC10, Speech
from zoo.utils.errors import InputError


def sizes(splits):
    return [len(splits[split]) for split in ("train", "validation", "test")]


def contents(splits):
    return [split.whole()[:2] for split in splits.values()]


def write_parquet(path, column, files, labels, names):
    """As the Hub's own library writes it."""
    import datasets

    files_kind = (
        datasets.Image() if column == "img" else {"bytes": datasets.Value("binary"), "path": datasets.Value("string")}
    )
    features = datasets.Features({column: files_kind, "label": datasets.ClassLabel(names=names)})
    cells = [{"bytes": file.read_bytes(), "path": file.name} for file in files]
    path.parent.mkdir(parents=True, exist_ok=True)
    datasets.Dataset.from_dict({column: cells, "label": labels}, features).to_parquet(path)


@pytest.fixture
def hub_snapshot(tmp_path, monkeypatch):
    """A stand-in for the Hub: its client's own cache, offline."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def folder(repository, commit):
        root = tmp_path / "hub" / f"datasets--{repository.replace('/', '--')}"
        (root / "refs").mkdir(parents=True)
        (root / "refs/main").write_text(commit)
        return root / "snapshots" / commit

    return folder


def test_cifar10_from_the_hub(hub_snapshot, tmp_path):
    files = sorted(write_images(tmp_path / "images", 12).glob("*/*.png"))
    root = hub_snapshot("uoft-cs/cifar10", "a" * 40) / "plain_text"
    write_parquet(root / "train-00000-of-00001.parquet", "img", files[2:-2], [1] * 10 + [0] * 10, ["red", "green"])
    write_parquet(root / "test-00000-of-00001.parquet", "img", files[:2] + files[-2:], [1, 1, 0, 0], ["red", "green"])
    task = CIFAR10()
    splits = task.load(0)
    assert (task.labels, sizes(splits)) == (["red", "green"], [18, 2, 4])
    assert all(torch.equal(images.float().mean((2, 3)).argmax(1), labels) for images, labels in contents(splits))


def test_speech_from_the_hub_keeps_the_ten_commands(hub_snapshot, tmp_path):
    files = sorted(write_clips(tmp_path / "clips", 54).glob("*/*.wav"))
    names = [*SC10, *(f"word{n}" for n in range(25)), "_silence_"]
    root = hub_snapshot("google/speech_commands", "a751309c0fd613e8a5d30d77900f30e8b42bc2da") / "v0.02"
    for n, split in enumerate(("train", "validation", "test")):
        write_parquet(root / f"{split}-00000.parquet", "audio", files[n::3], list(range(36)), names)
    write_parquet(root.parent / "v0.01/train-00000.parquet", "audio", files[:2], [0, 1], names)
    task = Speech()
    assert (sizes(task.load(0)), task.labels) == ([10, 10, 10], SC10)
    assert sizes(Speech(path=root, classes="all").load(0)) == [35, 35, 35]


def test_a_failure_of_the_hub_says_how_to_use_a_local_copy(hub_snapshot):
    with pytest.raises(InputError, match=r"uoft-cs/cifar10 .* task\.path=DIR"):
        CIFAR10().load(0)


def test_an_untidy_folder_loads_as_a_clean_one(tmp_path):
    clean, untidy = write_images(tmp_path / "clean"), write_images(tmp_path / "mes données, [1]")
    for file in untidy.glob("red/*.png"):
        file.rename(file.with_suffix(".PNG"))
    for stray in (".DS_Store", "red/.DS_Store", "red/._0.png", "red/Thumbs.db", "__MACOSX/red/0.png", "README.md"):
        (untidy / stray).parent.mkdir(parents=True, exist_ok=True)
        (untidy / stray).write_bytes(b"junk")
    expected = CIFAR10(path=clean).load(0)
    assert sizes(expected) == [16, 2, 2]
    torch.testing.assert_close(contents(CIFAR10(path=untidy).load(1)), contents(expected))


def test_files_of_other_types_are_not_skipped_in_silence(tmp_path):
    (write_images(tmp_path) / "red/photo.heic").write_bytes(b"")
    with pytest.warns(UserWarning, match=r"photo\.heic"):
        CIFAR10(path=tmp_path).load(0)


def test_split_folders_and_a_copy_of_a_test_image(tmp_path):
    write_images(tmp_path / "Train")
    for colour in ("red", "green"):
        (tmp_path / "test" / colour).mkdir(parents=True)
        (tmp_path / "Train" / colour / "0.png").rename(tmp_path / "test" / colour / "0.png")
    assert sizes(CIFAR10(path=tmp_path).load(0)) == [16, 2, 2]
    shutil.copy(tmp_path / "test/red/0.png", tmp_path / "Train/red/copy.png")
    with pytest.warns(UserWarning, match=r"1 copies of held-out records, such as .*copy\.png"):
        assert sizes(CIFAR10(path=tmp_path).load(0)) == [16, 2, 2]


def test_split_folders_are_never_taken_for_classes(tmp_path):
    write_images(tmp_path / "seg_train")
    (tmp_path / "test").mkdir()
    (tmp_path / "seg_train/red/0.png").rename(tmp_path / "test/unlabelled.png")
    task = CIFAR10(path=tmp_path)
    with pytest.warns(UserWarning, match=r"in no class folder.*unlabelled\.png"):
        assert sizes(task.load(0)) == [15, 2, 2]
    assert task.labels == ["green", "red"]


def test_a_class_may_be_called_train(tmp_path):
    (write_images(tmp_path) / "red").rename(tmp_path / "train")
    task = CIFAR10(path=tmp_path)
    assert (sizes(task.load(0)), task.labels) == ([16, 2, 2], ["green", "train"])


def test_lines_of_a_split_list_that_name_no_file_are_mentioned(tmp_path):
    (write_images(tmp_path) / "testing_list.txt").write_text("red/0.png\ndata/red/1.png\n")
    with pytest.warns(UserWarning, match="name no file: 1, such as data/red/1"):
        assert sizes(CIFAR10(path=tmp_path).load(0))[2] == 1


@pytest.mark.parametrize("speakers", [3, 30])
def test_no_speaker_is_in_two_splits(tmp_path, speakers):
    heard = []
    for clips, labels in contents(Speech(path=write_clips(tmp_path, speakers)).load(0)):
        pitches = torch.fft.rfft(clips.float()).abs().argmax(1)
        heard += set(((pitches - torch.tensor([2000, 300])[labels]) // 7).tolist())
    assert sorted(heard) == list(range(speakers))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("newline", "slash"), [("\n", "/"), ("\r\n", "\\")])
def test_split_lists_however_they_were_saved(tmp_path, encoding, newline, slash):
    write_clips(tmp_path, 6)
    for name, speakers in (("validation_list.txt", [0]), ("testing_list.txt", [1, 2])):
        lines = [f"{word}{slash}s{n}_nohash_0.wav{newline}" for word in ("low", "high") for n in speakers]
        (tmp_path / name).write_bytes("".join([*lines, newline]).encode(encoding))
    assert sizes(Speech(path=tmp_path).load(0)) == [6, 2, 4]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: shutil.rmtree(root), "does not exist"),
        (lambda root: shutil.rmtree(root / "red"), "two or more class folders"),
        (
            lambda root: [file.unlink() for file in root.glob("*/*")],
            "no file in a format that is read, and no folder per class",
        ),
        (lambda root: [file.unlink() for file in root.glob("*/[2-9].png")], "leaves no validation examples"),
        (lambda root: (root / "red/3.png").write_bytes(b"junk"), r"3\.png is not an image"),
        (lambda root: (root / "train.parquet").write_bytes(b"junk"), r"train\.parquet is not a readable Parquet"),
        (lambda root: (root / "testing_list.txt").write_text("blue/1.png"), "names none of the files"),
    ],
)
def test_unusable_data_is_named(tmp_path, damage, message):
    damage(write_images(tmp_path / "data"))
    with pytest.raises(InputError, match=message):
        CIFAR10(path=tmp_path / "data").load(0)


def test_augmentation_only_shifts_and_flips():
    images = torch.randint(256, (1, 3, 32, 32), dtype=torch.uint8).expand(400, -1, -1, -1)
    seen = CIFAR10(shift=1).augment(images, torch.Generator().manual_seed(0))[..., 1:-1, 1:-1].unique(dim=0)
    crops = [
        side[0, :, i : i + 30, j : j + 30] for side in (images, images.flip(-1)) for i in range(3) for j in range(3)
    ]
    assert torch.equal(seen, torch.stack(crops).unique(dim=0))


def test_cutout_greys_out_one_square_anywhere():
    task, images = CIFAR10(shift=0, cutout=8), torch.zeros(400, 3, 32, 32, dtype=torch.uint8)
    grey = task.augment(images, torch.Generator().manual_seed(0)) == 128
    assert grey.any(0).all()
    assert torch.equal(grey.any(1), grey.all(1))
    heights, widths = grey[:, 0].any(2).sum(1), grey[:, 0].any(1).sum(1)
    assert torch.equal(grey[:, 0].sum((1, 2)), heights * widths)
    assert (heights.min(), heights.max(), widths.min(), widths.max()) == (4, 8, 4, 8)  # an edge cuts off up to half


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stem": True, "patch": 1}, "power of two"),
        ({"stem": True, "size": 36, "patch": 6}, "power of two"),
        ({"cutout": 32}, "cutout must be from 0 to 31"),
    ],
)
def test_a_stem_or_a_cutout_that_does_not_fit_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        CIFAR10(**options)


@pytest.mark.slow
def test_the_real_data_sets(real_data):
    cifar, speech = CIFAR10(path=real_data / "cifar10"), Speech(path=real_data / "speech_commands")
    assert sizes(cifar.load(0)) == [45_000, 5000, 10_000]
    assert cifar.labels[:2] == ["airplane", "automobile"]
    assert sizes(speech.load(0)) == [3520, 440, 440]
    assert sizes(Speech(path=real_data / "speech_commands_wav").load(0)) == [24, 8, 8]  # the official speaker rule


def test_some_shards_of_a_hub_data_set_are_not_taken_for_all(hub_snapshot, tmp_path):
    files = sorted(write_images(tmp_path / "images").glob("*/*.png"))
    shard = hub_snapshot("uoft-cs/cifar10", "a" * 40) / "plain_text/train-00000-of-00006.parquet"
    write_parquet(shard, "img", files, [1] * 10 + [0] * 10, ["red", "green"])
    with pytest.raises(InputError, match="Only 1 of 6 files"):
        CIFAR10().load(0)


def test_a_folder_that_cannot_be_read_is_named(tmp_path, monkeypatch):
    def scandir(path, scan=os.scandir):
        if str(path).endswith("red"):
            raise PermissionError(13, "Permission denied", path)
        return scan(path)

    monkeypatch.setattr(os, "scandir", scandir)
    with pytest.raises(InputError, match=r"Cannot read .*red: Permission denied"):
        CIFAR10(path=write_images(tmp_path)).load(0)


def test_a_column_of_lists_of_files_is_named(tmp_path):
    pyarrow.parquet.write_table(
        pyarrow.table({"views": [[b"\xff"], [b"\xfe"]], "label": [0, 1]}), tmp_path / "a.parquet"
    )
    with pytest.raises(InputError, match="'views' holds a list of files"):
        CIFAR10(path=tmp_path).load(0)


def test_files_are_read_once_until_one_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "SETTLED_SECONDS", 0)
    task = CIFAR10(path=write_images(tmp_path))
    first = task.fingerprint(), contents(task.load(0))
    with monkeypatch.context() as patch:
        patch.setattr(cache, "content_digest", None)
        patch.setattr(media, "open_image", None)
        again = CIFAR10(path=tmp_path)
        assert again.fingerprint() == first[0]
        torch.testing.assert_close(contents(again.load(1)), first[1])
    shutil.copy(tmp_path / "red/0.png", tmp_path / "green/0.png")
    changed = CIFAR10(path=tmp_path)
    assert changed.fingerprint() != first[0]
    greens = torch.cat([images[labels == 0] for images, labels in contents(changed.load(0))])
    assert greens.float().mean((2, 3)).argmax(1).tolist().count(0) == 1


def test_a_failed_decoding_leaves_nothing_half_done_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "BATCH_ROWS", 2)
    (write_images(tmp_path / "data") / "red/9.png").write_bytes(b"junk")
    with pytest.raises(InputError, match="not an image"):
        CIFAR10(path=tmp_path / "data").load(0)
    assert list(tmp_path.glob("cache/**/*.arrow*")) == []


def write_marked(root, names, suffix=".png"):
    """Images whose brightness is the number that goes with their name."""
    for name, number in names.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        noise = np.random.default_rng(len(name) + number).integers(-2, 3, (32, 32, 3))
        Image.fromarray((5 + 6 * number + noise).astype(np.uint8)).save(root / f"{name}{suffix}")


def marks(root):
    splits = contents(CIFAR10(path=root).load(0))
    return [set(((images.float().mean((1, 2, 3)) - 5) / 6).round().int().tolist()) for images, _ in splits]


def test_twins_and_a_folder_inside_a_class_stay_in_one_split(tmp_path):
    for suffix in (".png", ".jpg"):
        write_marked(tmp_path / "twins", {f"{'ab'[n % 2]}/{n}": n for n in range(40)}, suffix)
    write_marked(tmp_path / "groups", {f"{c}/s{n}/{'x' * k}": n for c in "ab" for n in range(40) for k in (1, 2)})
    for root in ("twins", "groups"):
        assert [len(numbers) for numbers in marks(tmp_path / root)] == [32, 4, 4]


@pytest.mark.parametrize("layout", ["{s}/{c}", "{c}/{s}", "seg_{s}/seg_{s}/{c}", "{s}set/{c}/images"])
def test_the_users_own_test_folder(layout, tmp_path):
    folders = {n: layout.format(s="test" if n < 6 else "train", c=("Cat", "Dog")[n % 2]) for n in range(30)}
    write_marked(tmp_path, {f"{folder}/{n}": n for n, folder in folders.items()})
    assert marks(tmp_path)[2] == set(range(6))


def test_classes_are_one_set_across_files_and_spellings(tmp_path):
    write_marked(
        tmp_path / "a", {f"{('train/Cat', 'train/Dog', 'test/cat', 'test/dog')[n % 4]}/{n}": n for n in range(20)}
    )
    files = [file.read_bytes() for file in sorted((tmp_path / "a").rglob("*.png"))]
    (tmp_path / "b").mkdir()
    for name, rows, labels in (("train", files[:16], [0, 1] * 8), ("test", files[16:], [0.0, 1.0, 1.0, np.nan])):
        pyarrow.parquet.write_table(pyarrow.table({"image": rows, "label": labels}), tmp_path / f"b/{name}.parquet")
    for root, labels, said in (("a", ["Cat", "Dog"], "is taken for"), ("b", ["0", "1"], "without a target")):
        with pytest.warns(UserWarning, match=said):
            (task := CIFAR10(path=tmp_path / root)).load(0)
        assert task.labels == labels


def test_images_of_twelve_bits_share_one_scale(tmp_path):
    for n in range(20):
        (tmp_path / "ab"[n % 2]).mkdir(exist_ok=True)
        Image.fromarray(np.full((32, 32), (1000, 4000)[n % 2] + n, np.uint16)).save(tmp_path / f"{'ab'[n % 2]}/{n}.tif")
    images, labels = contents(CIFAR10(path=tmp_path).load(0))[0]
    assert images[:, 0, 0, 0].tolist() == pytest.approx([(64, 255)[label] for label in labels], abs=2)


def test_only_the_hubs_data_is_cropped_flipped_and_shifted_by_default(tmp_path):
    images, clips = write_images(tmp_path / "images"), write_clips(tmp_path / "clips")
    for name, path, on in (("cifar10", images, {"flip": True, "shift": 2}), ("speech", clips, {"shift": 1600})):
        from_hub, own = (Run.create({"task": name, "task.path": where}).config.task for where in (None, path))
        assert (on | {"crop": True}).items() < dict(from_hub).items()
        assert not any(own[option] for option in ("crop", *on))


def test_the_parts_of_a_hub_data_set_are_listed_before_any_download(monkeypatch):
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda *a, **k: ["one/train.csv", "two/train.csv"])
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *a, **k: pytest.fail("It downloads."))
    for dataset, message in (("a/b", "several parts: one, two"), ("a/b/tow", r"task\.dataset: .* parts are one, two")):
        with pytest.raises(InputError, match=message):
            hub.download(dataset)


def test_a_gated_data_set_says_what_to_do(hub_snapshot, monkeypatch):
    def refuse(*given, **options):
        raise GatedRepoError("401", response=Mock(headers={}))

    monkeypatch.setattr("huggingface_hub.snapshot_download", refuse)
    with pytest.raises(InputError, match=r"Accept its terms.*log in"):
        hub.download("a/b")
