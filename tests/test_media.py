"""Folders of images and sound, and data that stays on disk."""

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image
from safetensors.numpy import load_file
from support import InMemory, save_blobs

from fedsieve.api.predicting import Predictor
from fedsieve.common.data import Schema, read_dataset, rows
from fedsieve.common.errors import InputError
from fedsieve.common.task.building import build_model, task_for


def stripes(across, seed, size=20):
    rng = np.random.default_rng(seed)
    wave = 100 + 80 * np.sin(np.linspace(0, 9, size) + rng.uniform(0, 6))
    pixels = np.tile(wave, (size, 1)) + rng.uniform(0, 5, (size, size))
    return Image.fromarray((pixels.T if across else pixels).astype(np.uint8))


@pytest.fixture
def images(tmp_path):
    for across, name in enumerate(["Down", "across "]):
        (tmp_path / "images" / name).mkdir(parents=True)
        for seed in range(60):
            stripes(across, seed).save(tmp_path / "images" / name / f"{seed}.png")
    return tmp_path / "images"


def features(folder):
    data = read_dataset(folder)
    return Schema.fit(data, data.labels).encode(data).x


def test_modes_sizes_and_stray_files_make_no_difference(images):
    clean = features(images)
    for seed, change in enumerate(
        [
            lambda image: image.convert("RGB"),
            lambda image: image.convert("RGBA"),
            lambda image: image.convert("P"),
            lambda image: image.resize((60, 50)),
            lambda image: Image.fromarray(np.asarray(image).astype(np.uint16) * 257),
        ]
    ):
        change(stripes(0, seed)).save(images / "Down" / f"{seed}.png")
    exif = Image.Exif()
    exif[0x0112] = 6  # it is stored on its side
    stripes(0, 5).rotate(90).save(images / "Down" / "5.png", exif=exif)
    for stray in (".DS_Store", "README.txt", "Down/Thumbs.db", "Down/._1.png"):
        (images / stray).write_text("not an image")
    np.testing.assert_allclose(features(images), clean, atol=0.1)


@pytest.mark.parametrize(
    ("name", "named"),
    [
        ("Down/broken.jpg", "cannot read the image .*broken.jpg"),
        ("Down/phone.heic", "phone.heic is not a kind of file"),
        ("loose.png", "loose.png has no class"),
        ("Down/voice.wav", "holds both"),
    ],
)
def test_a_file_that_does_not_fit_is_named(images, name, named):
    (images / name).write_text("?")
    with pytest.raises(InputError, match=named):
        features(images)


def test_images_train_and_are_predicted_by_file(images, tmp_path):
    run = InMemory(tmp_path, data=images, rounds=30, audit={"enabled": False})
    assert (run.run().accuracy, run.parties.settings.model) == (1, "convnet")
    (tmp_path / "new").mkdir()
    stripes(1, 99, size=47).convert("RGB").save(tmp_path / "new" / "photo.JPG")
    Predictor(run.out).write(tmp_path / "new", tmp_path / "p.csv")
    assert "photo.JPG,across," in (tmp_path / "p.csv").read_text()


def test_rate_channels_volume_and_pauses_make_no_difference(tmp_path):
    def chirp(rate, pause=0.0):
        time = np.arange(rate // 2) / rate
        sound = np.hanning(len(time)) * np.sin(2 * np.pi * (300 + 900 * time) * time)
        return np.pad(sound, (int(pause * rate), 0))

    soundfile.write(tmp_path / "up_1.wav", 0.9 * chirp(8000), 8000)
    soundfile.write(tmp_path / "up_2.wav", 0.2 * np.tile(chirp(44_100, 2), (2, 1)).T, 44_100)
    soundfile.write(tmp_path / "down_1.wav", 0.9 * chirp(8000)[::-1], 8000)
    down, up, variant = features(tmp_path)
    assert np.linalg.norm(up - variant) < 0.05 * np.linalg.norm(up - down)


def test_data_on_disk_gives_the_same_model_as_data_in_memory(
    tmp_path, monkeypatch, fewer_resamples
):
    def trained(name):
        (tmp_path / name).mkdir()
        data = save_blobs(tmp_path / name / "data.npz", 1500, noise=0.6)
        audit = {"cycles": 2, "references": 2, "threshold": 0.001, "folds": False}
        run = InMemory(tmp_path / name, data=data, rounds=150, audit=audit)
        assert len(run.run().audits) == 2
        return run.parties.holdings.test.x, load_file(run.out / "unreleased.safetensors")

    _, expected = trained("memory")
    monkeypatch.setattr(rows, "MAX_IN_MEMORY", 1000)
    monkeypatch.setattr(rows, "_CHUNK_BYTES", 10_000)
    x, weights = trained("disk")
    assert isinstance(x.parts[0], np.memmap)
    np.testing.assert_equal(weights, expected)


@pytest.mark.parametrize(
    ("top", "kind", "suffix"),
    [
        (4095, np.uint16, "png"),
        (255, np.uint16, "png"),
        (10**6, np.int32, "tiff"),
        (1, np.float32, "tiff"),
    ],
)
def test_deep_images_keep_their_contrast(tmp_path, top, kind, suffix):
    levels = np.random.default_rng(0).random((6, 16, 16))
    for index, level in enumerate(levels):
        Image.fromarray((level * top).astype(kind)).save(tmp_path / f"{index}_a.{suffix}")
    data = read_dataset(tmp_path)
    x = Schema.fit(data, data.labels).features(data)
    np.testing.assert_allclose(x[:, 0], (levels - levels.mean()) / levels.std(), atol=0.02)


def test_a_folder_of_splits_is_not_taken_for_classes(tmp_path):
    for folder in ("Training/cat", "Testing/cat"):
        (tmp_path / folder).mkdir(parents=True)
        Image.new("L", (16, 16)).save(tmp_path / folder / "1.png")
    with pytest.raises(InputError, match="split already: give its subfolder Training"):
        read_dataset(tmp_path)


def test_channels_may_come_last(tmp_path):
    x, outputs = np.random.default_rng(0).integers(256, size=(4, 16, 20, 3)), []
    for images in (x, x.transpose(0, 3, 1, 2)):
        np.savez(tmp_path / "x.npz", x=images, y=[0, 1, 0, 1])
        schema = Schema.fit(data := read_dataset(tmp_path / "x.npz"), data.labels)
        assert schema.kind == "image"
        outputs.append(build_model(task_for(schema, "cnn"))(torch.tensor(schema.features(data))))
    torch.testing.assert_close(*outputs)
