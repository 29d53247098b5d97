"""ImageNet-C and CIFAR-10/100-C, tested on small files in their published layouts."""

import pickle

import numpy as np
import pyarrow.parquet as pq
import pytest

from commem import InputError
from harness import data
from harness.data.__main__ import main
from harness.data.corruptions import STANDARD_CORRUPTIONS
from harness.data.layouts import _read_synsets
from tests.support.commands import read_runs
from tests.support.data_files import encode_gray_image, write_file


def write_cifar_c(directory, labels=(3, 8, 0, 9), corruption_names=STANDARD_CORRUPTIONS):
    """Writes arrays whose red channel is the corruption index, green the array row, and blue the pixel column."""
    directory.mkdir(parents=True)
    np.save(directory / "labels.npy", np.tile(np.uint8(labels), 5))
    for index, name in enumerate(corruption_names):
        pixels = np.full((5 * len(labels), 32, 32, 3), index, np.uint8)
        pixels[..., 1], pixels[..., 2] = np.arange(len(pixels))[:, None, None], np.arange(32)
        np.save(directory / f"{name}.npy", pixels)
    return directory


def write_imagenet_tree(directory, shade):
    for synset in _read_synsets("imagenet"):
        (directory / synset).mkdir(parents=True)
    for index, synset in enumerate(["n01440764", "n15075141"]):
        write_file(directory / synset / f"ILSVRC2012_val_0000000{index}.JPEG", encode_gray_image(shade + index))


def test_cifar_10_c_images_labels_and_hashes(tmp_path):
    directory = write_cifar_c(tmp_path / "CIFAR-10-C")
    for spec, data_root in [("CIFAR-10-C@shot_noise:4", tmp_path), (f"{directory}@shot_noise:4", None)]:
        dataset = data.load_dataset(spec, "test", data_root)
        images = pickle.loads(pickle.dumps(dataset.images))
        assert [image.open_image().getpixel((7, 2)) for image in images] == [(1, row, 7) for row in (12, 13, 14, 15)]
        assert [dataset.classes[label] for label in dataset.labels] == ["cat", "ship", "airplane", "truck"]
    continual_stream = data.load_dataset("cifar10_c@all:5", "test", tmp_path)
    assert (continual_stream.name, continual_stream.part_names) == ("cifar10_c@all:5", STANDARD_CORRUPTIONS)
    assert data.list_splits("cifar10_c@all:5") == ("test",)
    assert [image.open_image().getpixel((0, 0))[:2] for image in continual_stream.images[::4]] == [
        (i, 16) for i in range(15)
    ]
    assert len(set(data.hash_images(continual_stream.images))) == 60
    assert data.hash_original_images(continual_stream.images) == data.hash_original_images(dataset.images) * 15
    assert len(set(data.hash_original_images(continual_stream.images))) == 4


def test_cifar_100_c_class_names_and_distinct_originals(tmp_path):
    write_cifar_c(tmp_path / "cifar100_c", (49, 33, 72, 51), ["spatter"])
    dataset = data.load_dataset("cifar100c@spatter:1", "test", tmp_path)
    assert [dataset.classes[label] for label in dataset.labels] == ["mountain", "forest", "seal", "mushroom"]
    assert list(dataset.classes) == sorted(set(dataset.classes)) and len(dataset.classes) == 100
    write_cifar_c(tmp_path / "CIFAR-10-C", corruption_names=["spatter"])
    cifar_10_dataset = data.load_dataset("cifar10_c@spatter:1", "test", tmp_path)
    assert not set(data.hash_original_images(dataset.images)) & set(data.hash_original_images(cifar_10_dataset.images))


@pytest.mark.parametrize(
    ("corrupt_files", "message"),
    [
        (lambda directory: (directory / "fog.npy").unlink(), r"fog\.npy is missing; extract CIFAR-10-C\.tar"),
        (lambda directory: (directory / "labels.npy").unlink(), r"labels\.npy is missing"),
        (
            lambda directory: write_file(directory / "fog.npy", (directory / "fog.npy").read_bytes()[:999]),
            "not a valid",
        ),
        (lambda directory: write_file(directory / "fog.npy", b""), "not a valid"),
        (lambda directory: np.save(directory / "labels.npy", np.array([{}] * 20)), "not a valid"),
        (lambda directory: np.save(directory / "fog.npy", np.zeros((20, 32, 32, 3))), "got float64"),
        (lambda directory: np.save(directory / "fog.npy", np.zeros((20, 3, 32, 32), np.uint8)), "five severities"),
        (lambda directory: np.save(directory / "labels.npy", np.arange(20)), "from 0 to 9"),
        (lambda directory: np.save(directory / "labels.npy", np.arange(4)), "each of the 20 images"),
    ],
)
def test_invalid_arrays_are_rejected(tmp_path, corrupt_files, message):
    corrupt_files(write_cifar_c(tmp_path / "CIFAR-10-C", corruption_names=["fog"]))
    with pytest.raises(InputError, match=message):
        data.load_dataset("cifar10_c@fog:1", "test", tmp_path)


def test_imagenet_c_layouts_labels_and_originals(tmp_path):
    write_imagenet_tree(tmp_path / "ImageNet-C/fog/2", 20)
    write_imagenet_tree(tmp_path / "ImageNet-C/blur/zoom_blur/5", 50)
    stream = data.load_dataset("imagenet_c@fog:2+imagenet-c@zoom_blur:5", "test", tmp_path)
    assert [image.open_image().getpixel((0, 0))[0] for image in stream.images] == [20, 21, 50, 51]
    assert stream.labels.tolist() == [0, 999] * 2 and stream.classes[0] == "tench"
    first_hash, second_hash, *remaining_hashes = data.hash_original_images(stream.images)
    assert first_hash != second_hash and remaining_hashes == [first_hash, second_hash]

    write_imagenet_tree(tmp_path / "imagenet/images/val", 0)
    clean_dataset = data.load_dataset("imagenet", "test", tmp_path)
    assert (stream.base_name, stream.classes, stream.templates) == (
        "imagenet",
        clean_dataset.classes,
        clean_dataset.templates,
    )
    assert data.hash_original_images(stream.images) == data.hash_image_bytes(clean_dataset.images) * 2
    with pytest.raises(InputError, match=r"ImageNet-C/fog/3 is missing; extract weather\.tar"):
        data.load_dataset("imagenet_c@fog:3", "test", tmp_path)
    (tmp_path / "ImageNet-C/fog/2/n01443537").rmdir()
    with pytest.raises(InputError, match="lacks 1 of its 1000 class directories"):
        data.load_dataset("imagenet_c@fog:2", "test", tmp_path)


def test_data_command_handles_corrupted_benchmarks(tmp_path, capsys):
    write_cifar_c(tmp_path / "CIFAR-10-C", corruption_names=["fog"])
    for arguments, exit_code, expected_output in [
        (["list"], 0, "10,000  found"),
        (["check", "cifar10_c"], 2, "as in cifar10_c@gaussian_noise:5 or cifar10_c@all:5"),
        (["check", "cifar10_c@fog:1"], 2, "has 4 images, expected 10,000"),
        (["fetch", "imagenet_c"], 2, "download imagenet_c manually"),
    ]:
        assert main([*arguments, "--data-root", str(tmp_path)]) == exit_code
        assert expected_output in "".join(capsys.readouterr())


def test_evaluate_runs_on_cifar_10_c(run_in_process, tmp_path, disable_report):
    write_cifar_c(tmp_path / "CIFAR-10-C")
    output_directory = run_in_process(
        "evaluate", "--methods tda --datasets cifar10_c@all:5 --limit-each 1 --data-root", tmp_path
    )
    assert read_runs(output_directory)[["status", "n_samples"]].values.tolist() == [["ok", 15]]
    assert tuple(pq.read_table(output_directory / "samples.parquet")["part"].to_pylist()) == STANDARD_CORRUPTIONS
