"""Decode images and audio of any file format into arrays.

With `crop`, only an image's centre square is kept, and a clip's loudest second.
"""

import io
import re
from typing import TYPE_CHECKING

import numpy as np

from zoo.utils.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

WRONG_KIND = "Replace or remove it, or check the task: cifar10 reads images, and speech reads audio."
BLOCK_FRAMES = 2**18
CANCELLED = 0.1  # channels cancel each other if their mean has less than this share of their energy
UNKNOWN_SIZE = 2**31 - 2**13  # a file that was written to a pipe states this size or more in its header


def is_audio(content: bytes) -> bool:
    import soundfile

    try:
        return bool(soundfile.info(io.BytesIO(content)))
    except soundfile.LibsndfileError:
        return False


def scale_image(image: "Picture", size: int, *, crop: bool) -> np.ndarray:
    """Return an image as (3, size, size) uint8.

    An image of more than 8 bits keeps its own values as float32, since only the whole data set shows their range.
    """
    from PIL import Image, ImageOps

    if image.mode == "F":
        return np.stack([np.asarray(image.resize((size, size), Image.Resampling.BILINEAR))] * 3)
    if image.size != (size, size):
        image = ImageOps.fit(image, (size, size)) if crop else image.resize((size, size))
    return np.asarray(image).transpose(2, 0, 1).copy()


def open_image(content: bytes, name: str, *, keep_deep: bool = False) -> "Picture":
    """Return an image upright, in RGB and on white. With `keep_deep`, an image of over 8 bits stays as floats."""
    from PIL import Image, ImageOps

    try:
        image = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
        if image.mode.startswith("I") or image.mode == "F":  # convert() would clip these at 255
            grey = np.nan_to_num(np.asarray(image, dtype=np.float64))
            if keep_deep:
                return Image.fromarray(grey.astype(np.float32))
            scale = 1 / 257 if image.mode != "F" else 255 if grey.max() <= 1 else 1
            image = Image.fromarray((grey * scale).round().clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except Image.UnidentifiedImageError:
        raise InputError(f"{name} is not an image that Pillow can read. {WRONG_KIND}") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{name} is a broken image ({error}). Replace or remove it.") from error


def to_wave(channels: np.ndarray, own_rate: int, rate: int, *, crop: bool) -> np.ndarray:
    """Convert the channels from `read_audio` to mono at `rate`, as (samples,) int16."""
    import soxr

    wave, energies = channels.mean(1), np.square(channels, dtype=np.float64).sum(0)
    if not crop and np.square(wave, dtype=np.float64).sum() < CANCELLED * energies.mean():
        wave = np.ascontiguousarray(channels[:, energies.argmax()])  # they are in opposite phase
    if own_rate != rate:
        wave = soxr.resample(wave, own_rate, rate)
    if crop and len(wave) > rate:
        energy = np.concatenate([[0], np.square(wave, dtype=np.float64).cumsum()])
        start = int((energy[rate:] - energy[:-rate]).argmax())
        wave = wave[start : start + rate]
    wave = wave / np.abs(wave).max(initial=1)  # float files may pass full scale
    return (wave * 2**15).round().clip(-(2**15), 2**15 - 1).astype(np.int16)


def read_audio(content: bytes, name: str, max_seconds: float, *, allow_cut: bool = False) -> tuple[np.ndarray, int]:
    """Return a clip as (frames, channels), and its rate. Reading stops at the first block past `max_seconds`."""
    import soundfile

    blocks: list[np.ndarray] = []
    try:
        with soundfile.SoundFile(io.BytesIO(content)) as file:
            while not blocks or len(blocks[-1]) == BLOCK_FRAMES:
                blocks.append(file.read(BLOCK_FRAMES, dtype="float32", always_2d=True))
                if len(blocks) * BLOCK_FRAMES > (max_seconds + 1) * file.samplerate:
                    break
            rate, sizes = file.samplerate, re.search(r"(?:data|SSND) : (\d+) \(should be (\d+)\)", file.extra_info)
    except soundfile.LibsndfileError as error:
        reason = error.error_string.rstrip(".")
        raise InputError(f"{name} is not audio that libsndfile can read ({reason}). {WRONG_KIND}") from error
    if sizes and int(sizes[2]) + 8 < int(sizes[1]) < UNKNOWN_SIZE and not allow_cut:
        raise InputError(f"{name} is cut short: it has {sizes[2]} of its {sizes[1]} bytes. Replace or remove it.")
    channels = np.concatenate(blocks)
    if not len(channels) or not np.isfinite(channels).all():
        raise InputError(f"{name} holds no samples, or some that are not finite. Replace or remove it.")
    return channels, rate
