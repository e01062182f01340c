"""Folders of images or sound, and their decoding to arrays of one shape."""

import math
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from fedsieve.common.data.dataset import Dataset, Media, canonical_all
from fedsieve.common.data.rows import filled
from fedsieve.common.errors import InputError

_KINDS: dict[str, Media] = {
    **dict.fromkeys((".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp"), "image"),
    **dict.fromkeys((".wav", ".flac"), "audio"),
}
_STRAY = {"thumbs.db", "desktop.ini", "__macosx"}
_STRAY_SUFFIXES = {"", ".txt", ".md", ".csv", ".json", ".xml", ".pdf"}
_SPLIT = re.compile(
    r"([a-z]+[_ -])?(train|test|val|valid|validation|dev|eval|pred)(ing)?([_ -]?(set|data|images))?"
)
_MAX_SIDE = 64
_SURVEYED = 200

# One second of speech as 32 mel bands by 32 moments. Telephone quality suits every sample rate.
_RATE, _WINDOW, _BANDS, _MOMENTS = 8000, 512, 32, 32
_MAX_SECONDS = 600

Shape = tuple[int, ...]


def read_folder(folder: Path, labelled: bool) -> Dataset:
    """A file's class is its subfolder, or else the start of its name, up to an underscore."""
    paths = []
    for path in sorted(folder.rglob("*")):
        parts = path.relative_to(folder).parts
        if path.is_dir() or any(p.startswith(".") or p.lower() in _STRAY for p in parts):
            continue
        if path.suffix.lower() in _KINDS:
            paths.append(path)
        elif path.suffix.lower() not in _STRAY_SUFFIXES:  # it may be a sample, so do not skip it
            raise InputError(f"{path} is not a kind of file that can be read: {', '.join(_KINDS)}")
    kinds = {_KINDS[path.suffix.lower()]: path for path in paths}
    if len(kinds) != 1:
        found = " and ".join(map(str, kinds.values()))
        raise InputError(f"{folder} holds {f'both {found}' if kinds else 'no images or sound'}")
    labels = _labels(folder, paths) if labelled else None
    count, files = len(paths), np.array(list(map(str, paths)))
    return Dataset(
        str(folder),
        np.empty((count, 0)),
        labels,
        np.arange(count),
        media=next(iter(kinds)),
        files=files,
    )


def _labels(folder: Path, paths: list[Path]) -> NDArray[np.str_]:
    places = [path.relative_to(folder).parts for path in paths]
    if all(len(place) == 1 and "_" in place[0] for place in places):
        return canonical_all(np.array([place[0].partition("_")[0] for place in places]))
    for path, place in zip(paths, places, strict=True):
        if len(place) == 1:
            raise InputError(f"{path} has no class: put it in a subfolder that is named for one")
    names = canonical_all(np.array([place[0] for place in places]))
    if all(map(_SPLIT.fullmatch, names)) and (
        train := [p[0] for p in places if "train" in p[0].lower()]
    ):
        raise InputError(f"{folder} is split already: give its subfolder {train[0]} as the data")
    return names


def usual_shape(data: Dataset, side: int | None) -> Shape:
    """The most common size, made small enough to train on; in colour if any image has colour."""
    if data.x.shape[1:] != (0,):
        return data.x.shape[1:]
    if data.media == "audio":
        return _BANDS, _MOMENTS
    assert data.files is not None
    sizes: Counter[tuple[int, int]] = Counter()
    channels = 1
    for file in data.files[:: max(1, len(data) // _SURVEYED)]:
        image = _open(file)
        sizes[image.size] += 1
        channels = 3 if np.ptp(np.asarray(image.convert("RGB")), axis=2).max() > 8 else channels
    (width, height), _ = sizes.most_common(1)[0]
    shrink = min(1, _MAX_SIDE / max(width, height))
    return channels, side or math.ceil(height * shrink), side or math.ceil(width * shrink)


def decoded(data: Dataset, shape: Shape, *, keep_depth: bool = True) -> Dataset:
    """With its files' content in `x`. Other data is given back as it is.

    Grey images of over 8 bits keep their levels, as fractions of the 8-bit ones, if `keep_depth`.
    """
    files = data.files
    if files is None or data.x.shape[1:] != (0,):
        return data
    is_image, some = data.media == "image", files[:: max(1, len(files) // _SURVEYED)]
    is_deep = is_image and keep_depth and any(_open(file).mode == "F" for file in some)
    decode = partial(_pixels, shape=shape, is_deep=is_deep) if is_image else _spectrogram
    with ThreadPoolExecutor() as pool:
        x = filled(
            (len(data), *shape),
            np.uint8 if is_image and not is_deep else np.float32,
            lambda chunk: np.stack(list(pool.map(decode, files[chunk]))),
        )
    return replace(data, x=x)


def _open(file: str) -> Image.Image:
    """Upright, with white at 255, and on white where it is transparent."""
    try:
        with Image.open(file) as stored:
            image = ImageOps.exif_transpose(stored)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {file}: {error}") from error
    if image.mode.startswith("I"):
        return Image.fromarray((np.asarray(image) / 257).astype(np.float32))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def _pixels(file: str, shape: Shape, is_deep: bool) -> NDArray[Any]:
    channels, height, width = (1, *shape)[-3:]
    if (image := _open(file)).mode == "F" and is_deep:
        return np.broadcast_to(np.asarray(image.resize((width, height))), shape)
    image = image.convert("L" if channels == 1 else "RGB").resize((width, height))
    return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1).reshape(shape)


def _spectrogram(file: str) -> NDArray[Any]:
    """Of the loudest second, centred, and relative to its peak: volume and pauses do not count."""
    import soundfile
    from scipy.signal import resample_poly

    try:
        with soundfile.SoundFile(file) as stored:
            if not 0 < stored.frames <= _MAX_SECONDS * stored.samplerate:
                raise ValueError(f"it must last more than 0 and at most {_MAX_SECONDS} seconds")
            sound, rate = stored.read(always_2d=True).mean(axis=1), stored.samplerate
    except (soundfile.SoundFileError, ValueError) as error:
        raise InputError(f"cannot read the sound {file}: {error}") from error
    if rate != _RATE:
        sound = resample_poly(sound, _RATE, rate)
    sound = np.pad(sound - sound.mean(), _RATE)
    energy = np.cumsum(sound**2)
    loudest = np.argmax(energy[_RATE:] - energy[:-_RATE])
    middle = np.searchsorted(energy, (energy[loudest] + energy[loudest + _RATE]) / 2)
    starts = middle + np.linspace(-_RATE / 2, _RATE / 2 - _WINDOW, _MOMENTS).astype(int)
    frames = sound.take(starts[:, None] + np.arange(_WINDOW), mode="clip") * np.hanning(_WINDOW)
    power = _mel_bands() @ np.abs(np.fft.rfft(frames)).T ** 2
    return np.asarray(np.log(power / (power.max() or 1) + 1e-5))


@cache
def _mel_bands() -> NDArray[np.float64]:
    mels = np.log1p(np.fft.rfftfreq(_WINDOW, 1 / _RATE) / 700)
    centres, width = np.linspace(0, mels[-1], _BANDS + 2, retstep=True)
    return np.asarray(np.maximum(0, 1 - np.abs(mels - centres[1:-1, None]) / width))
