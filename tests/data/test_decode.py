import io

import numpy as np
import pytest
import soundfile
from PIL import Image

from tests.helpers import tone
from zoo.data.codecs.decode import open_image, read_audio, scale_image, to_wave
from zoo.utils.errors import InputError

GREY = (np.add.outer(np.arange(32), 3 * np.arange(32)) * 2).astype(np.uint8)


def decode_image(content, name, size, *, crop):
    return scale_image(open_image(content, name, keep_deep=not crop), size, crop=crop)


def decode_audio(content, name, rate, max_seconds, *, crop):
    return to_wave(*read_audio(content, name, max_seconds, allow_cut=crop), rate, crop=crop)


def wav(wave, rate=16_000, **options):
    stream = io.BytesIO()
    soundfile.write(stream, wave, rate, **{"format": "WAV"} | options)
    return stream.getvalue()


def heard(content, crop=False):
    return decode_audio(content, "clip.wav", 16_000, 60, crop=crop) / 2**15


def seen(content, crop=True):
    return decode_image(content, "bad.png", 32, crop=crop)


def saved(image, kind="PNG", **options):
    stream = io.BytesIO()
    image.save(stream, kind, **options)
    return stream.getvalue()


AUDIO = {
    "clean": wav(tone(440)),
    "stereo": wav(np.stack([1.5 * tone(440), 0.5 * tone(440)], axis=1)),
    "opposite phase": wav(np.stack([tone(440), -tone(440)], axis=1)),
    "44.1 kHz": wav(tone(440, rate=44_100), 44_100),
    "8 kHz": wav(tone(440, rate=8000), 8000),
    "8-bit": wav(tone(440), subtype="PCM_U8"),
    "24-bit": wav(tone(440), subtype="PCM_24"),
    "float": wav(tone(440), subtype="FLOAT"),
    "flac": wav(tone(440), format="FLAC"),
}


@pytest.mark.parametrize("form", AUDIO)
def test_audio_loads_as_the_clean_clip_would(form):
    assert np.abs(heard(AUDIO[form]) - tone(440)).max() < 0.01


def test_short_long_silent_and_overdriven_clips():
    assert np.abs(heard(wav(tone(440, 0.5))) - tone(440, 0.5)).max() < 1e-4
    word = np.random.default_rng(0).uniform(0.1, 0.5, 16_000)
    assert np.abs(heard(wav(np.pad(word, (30_000, 9000))), crop=True) - word).max() < 1e-4
    assert heard(wav(np.zeros(100))).tolist() == [0] * 100
    assert np.abs(heard(wav(100 * tone(440), subtype="FLOAT")) - 2 * tone(440)).max() < 1e-3


def rotated():
    exif = Image.Exif()
    exif[0x0112] = 6  # "turn right to view"
    return saved(Image.fromarray(np.rot90(GREY)), exif=exif)


IMAGES = {
    **{mode: saved(Image.fromarray(GREY).convert(mode)) for mode in ("RGB", "L", "P", "RGBA", "LA")},
    "16-bit": saved(Image.fromarray(GREY.astype(np.uint16) * 257)),
    "float": saved(Image.fromarray(GREY.astype(np.float32) / 255), "TIFF"),
    "cmyk": saved(Image.fromarray(GREY).convert("CMYK"), "TIFF"),
    "larger": saved(Image.fromarray(GREY).resize((97, 97))),
    "wide": saved(Image.fromarray(np.pad(GREY, [(0, 0), (9, 9)]))),
    "rotated": rotated(),
}


@pytest.mark.parametrize("form", IMAGES)
def test_an_image_loads_as_the_clean_one_would(form):
    pixels = seen(IMAGES[form])
    assert pixels.shape == (3, 32, 32)
    assert np.abs(pixels.astype(int) - GREY).max() <= (2 if form == "larger" else 0)


def test_transparency_shows_white():
    assert seen(saved(Image.new("RGBA", (32, 32), (9, 9, 9, 0)))).min() == 255


@pytest.mark.parametrize("content", [b"", b"hello", IMAGES["RGB"][:60], wav(np.zeros(0))], ids=range(4))
def test_a_broken_file_is_named(content):
    with pytest.raises(InputError, match=r"^bad\.png"):
        seen(content)
    with pytest.raises(InputError, match=r"^clip\.wav"):
        heard(content)


def test_nothing_is_cropped_unless_asked():
    edges = np.pad(np.zeros((32, 32), np.uint8), [(0, 0), (32, 32)], constant_values=255)
    assert [seen(saved(Image.fromarray(edges)), crop)[0, 0, 0] for crop in (False, True)] == [255, 0]
    assert len(heard(wav(tone(440, 20)))) == 320_000


def test_a_clip_that_is_cut_short_is_named():
    with pytest.raises(InputError, match="cut short"):
        heard(AUDIO["clean"][:3200])
