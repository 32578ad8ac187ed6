"""Images and audio, however they were saved, as arrays of one shape."""

import io

import numpy as np

from zoo.utils.errors import InputError

IMAGE_ENDINGS = (".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
AUDIO_ENDINGS = (".aif", ".aiff", ".au", ".caf", ".flac", ".mp3", ".oga", ".ogg", ".opus", ".wav")
WRONG_KIND = "Replace or remove it, or check the task: cifar10 reads images, and speech reads audio."


def decode_image(content: bytes, name: str, size: int) -> np.ndarray:
    """(3, size, size) uint8: upright, on white where transparent, and cropped to the centre square."""
    from PIL import Image, ImageOps

    try:
        image = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
        if image.mode.startswith("I") or image.mode == "F":  # convert() would clip these at 255
            grey = np.asarray(image, dtype=np.float64)
            scale = 1 / 257 if image.mode != "F" else 255 if grey.max() <= 1 else 1
            image = Image.fromarray((grey * scale).round().clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("RGB")
    except Image.UnidentifiedImageError:
        raise InputError(f"{name} is not an image that Pillow can read. {WRONG_KIND}") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{name} is a broken image ({error}). Replace or remove it.") from error
    if image.size != (size, size):
        image = ImageOps.fit(image, (size, size))
    return np.asarray(image).transpose(2, 0, 1).copy()


def decode_audio(content: bytes, name: str, rate: int, samples: int) -> np.ndarray:
    """(samples,) int16, mono at `rate`. A short clip is padded; a long one gives its loudest stretch."""
    import soundfile
    import soxr

    try:
        channels, own_rate = soundfile.read(io.BytesIO(content), dtype="float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        reason = error.error_string.rstrip(".")
        raise InputError(f"{name} is not audio that libsndfile can read ({reason}). {WRONG_KIND}") from error
    if not len(channels) or not np.isfinite(channels).all():
        raise InputError(f"{name} holds no samples, or some that are not finite. Replace or remove it.")
    wave = channels.mean(1)
    if own_rate != rate:
        wave = soxr.resample(wave, own_rate, rate)
    if len(wave) > samples:
        energy = np.concatenate([[0], np.square(wave, dtype=np.float64).cumsum()])
        start = int((energy[samples:] - energy[:-samples]).argmax())
        wave = wave[start : start + samples]
    wave = np.pad(wave, (0, samples - len(wave)))
    wave = wave / max(1, np.abs(wave).max())  # float files may pass full scale
    return (wave * 2**15).round().clip(-(2**15), 2**15 - 1).astype(np.int16)
