"""Detection of class directories, image files and splits."""

import re

import pytest

from commem.errors import InputError
from harness import data
from harness.data.__main__ import main
from tests.support.data_files import (
    encode_gray_image,
    load_shades_and_classes,
    write_file,
    write_image_tree,
    write_shard,
)


def make_image_paths(parents, children=("cat", "dog")):
    return [f"{parent}/{child}/1.png" for parent in parents for child in children]


@pytest.mark.parametrize(
    ("names", "class_parent"),
    [
        (make_image_paths(["art", "photo", "sketch"]), "art"),
        (make_image_paths(["mnist", "svhn"], "01"), "mnist"),
        (make_image_paths(["art/train", "art/test", "photo/train", "photo/test"]), "art"),
        (make_image_paths(["test/art", "test/photo", "val/art", "val/photo"]), "test/art"),
        (make_image_paths(["seg_train", "seg_test"]), "seg_test"),
        (
            [*make_image_paths(["seg_train/seg_train", "seg_test/seg_test"]), "seg_pred/seg_pred/1.png"],
            "seg_test/seg_test",
        ),
        (make_image_paths(["train/train", "test/test"]), "test/test"),
        (make_image_paths(["wrapped"]), "wrapped"),
    ],
)
def test_domains_and_splits_are_not_classes(tmp_path, names, class_parent):
    with pytest.raises(InputError, match=re.escape(f"{tmp_path / class_parent}") + "[.,] "):
        load_shades_and_classes(write_image_tree(tmp_path, *names))
    assert len(data.load_dataset(str(tmp_path / class_parent), "test").classes) == 2


@pytest.mark.parametrize("names", [["train/1.png", "test/1.png"], [*make_image_paths(["TrainSet"]), "TestSet/1.png"]])
def test_splits_without_class_directories_are_not_classes(tmp_path, names):
    with pytest.raises(InputError, match="look like splits"):
        load_shades_and_classes(write_image_tree(tmp_path, *names))


def test_directory_named_images_is_not_a_class(tmp_path):
    write_image_tree(tmp_path, *make_image_paths(["val"]), "test/images/1.png")
    assert data.load_dataset(str(tmp_path), "val").classes == ("cat", "dog")
    with pytest.raises(InputError, match="have no label"):
        load_shades_and_classes(tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        [*make_image_paths(["cat"], ["video_a1", "video_a2"]), *make_image_paths(["dog"], ["video_b1", "video_b2"])],
        ["cat/cat/1.png", "dog/dog/1.png"],
        make_image_paths(["cat", "dog"], ["images"]),
        make_image_paths(["cat", "dog"], ["2023-05", "2024-01"]),
        make_image_paths(["cat", "dog"], ["batch1", "batch2"]),
        ["cat/1.png", "cat/2.png", "dog/1.png", "dog/2.png", *make_image_paths(["cat", "dog"], ["old", "new"])],
        ["bullet train/1.png", "test tube/1.png"],
    ],
)
def test_class_directories_may_have_subdirectories(tmp_path, names):
    assert sorted(load_shades_and_classes(write_image_tree(tmp_path, *names))) == [
        (shade, name.split("/")[0]) for shade, name in enumerate(names)
    ]


def test_class_file_selects_the_class_level(tmp_path):
    directory = write_image_tree(tmp_path / "x", *make_image_paths(["cat", "dog"], ["day", "night"]))
    samples = load_shades_and_classes(directory, classes=write_file(tmp_path / "c.txt", "dog\ncat"))
    assert [name for _, name in samples] == ["cat"] * 2 + ["dog"] * 2
    with pytest.raises(InputError, match="look like domains"):
        load_shades_and_classes(directory, classes=write_file(tmp_path / "c.txt", "day\nnight"))


@pytest.mark.parametrize(
    "splits",
    [
        {"test": ["data/test-00000-of-00001"], "contrast": ["data/contrast-00000-of-00001-9f3a"]},
        {"test": ["test-00000-of-00002", "test-00001-of-00002"], "extra": ["extra-00000-of-00001"]},
        {"test": ["test"], "test_hard": ["test_hard"]},
        {"val": ["mnist_validation"], "test": ["mnist_test_1", "mnist_test_2"]},
        {"test": ["default/test/0000", "default/test/part-1"], "extra": ["default/extra/0000", "default/extra/1"]},
        {"test1": ["test1-00000-of-00001"], "test2": ["test2-00000-of-00001"]},
        {"photo": ["photo-00000-of-00001"], "sketch": ["sketch-00000-of-00001"]},
        {"test": ["cats", "dogs", "part-0"]},
        {"test": ["test", "test2", "test_part3"]},
    ],
)
def test_shard_splits_are_inferred_from_paths(tmp_path, splits):
    for shade, names in enumerate(splits.values()):
        for name in names:
            write_shard(tmp_path / f"{name}.parquet", [shade], [1])
    assert data.list_splits(str(tmp_path)) == tuple(splits)
    for shade, (split, names) in enumerate(splits.items()):
        assert load_shades_and_classes(tmp_path, split) == [(shade, "dog")] * len(names)


@pytest.mark.parametrize("preview_name", ["preview.png", "data/preview.png", "assets/preview.png"])
def test_preview_image_next_to_shards_is_skipped(tmp_path, caplog, preview_name):
    write_shard(tmp_path / "data/test-00000-of-00001.parquet", [5, 6], [1, 0])
    assert load_shades_and_classes(write_image_tree(tmp_path, preview_name)) == [(5, "dog"), (6, "sea lion")]
    assert [image.read_bytes() for image in data.load_unlabeled_images(tmp_path)] == [
        encode_gray_image(5),
        encode_gray_image(6),
    ]
    assert preview_name in caplog.text


def test_nonstandard_split_directory_adds_no_class_to_test(tmp_path):
    write_image_tree(tmp_path, *make_image_paths(["test"]), "Extra/fox/1.png", "figures/1.png")
    assert data.list_splits(str(tmp_path)) == ("test", "extra")
    assert data.load_dataset(str(tmp_path), "test").classes == ("cat", "dog")
    assert load_shades_and_classes(tmp_path, "Extra") == [(2, "fox")]


def test_missing_test_split_error_suggests_another_split(tmp_path):
    with pytest.raises(InputError, match=r"no test split; it has train, val\. .*--split val"):
        load_shades_and_classes(write_image_tree(tmp_path, *make_image_paths(["train", "val"])))


def test_image_list_accepts_nonstandard_splits_and_rejects_typos(tmp_path):
    def list_csv_splits(*names):
        rows = "".join(f"a.png,{index % 2},{name}\n" for index, name in enumerate(names))
        return data.list_splits(str(write_file(tmp_path / "l.csv", "path,label,split\n" + rows)))

    assert list_csv_splits("ood_test", "Test", "eval", "test2", "dev") == ("val", "test", "eval", "ood_test", "test2")
    for typo in ("tset", "trian", "vaild", "extar"):
        with pytest.raises(InputError, match=f"the split is '{typo}'"):
            list_csv_splits("test", *["extra"] * 5, typo)


def test_images_are_detected_by_header_and_skipped_files_are_logged_once(tmp_path, caplog):
    write_image_tree(tmp_path, "cat/bare", "cat/b.jpg_large", "dog/raw.NEF", "dog/a.png.bak")
    write_file(tmp_path / "dog/c.hif", encode_gray_image(200, "HEIF"))
    for name in (
        "dog/raw.cr3",
        "dog/notes",
        "dog/Thumbs.db",
        "dog/desktop.ini",
        "dog/.hidden",
        "cat/bare:Zone.Identifier",
    ):
        write_file(tmp_path / name, "no image")
    assert data.list_splits(str(tmp_path)) == ("test",)
    assert (
        load_shades_and_classes(tmp_path)
        == load_shades_and_classes(tmp_path)
        == [(1, "cat"), (0, "cat"), (pytest.approx(200, abs=2), "dog")]
    )
    assert [image.name for image in data.load_unlabeled_images(tmp_path)] == [
        "cat/b.jpg_large",
        "cat/bare",
        "dog/c.hif",
    ]
    (message,) = caplog.messages
    assert "4 files are skipped: dog/raw.cr3, dog/raw.NEF, dog/a.png.bak, dog/notes. Export" in message
    assert [image.name for image in data.load_unlabeled_images(tmp_path / "cat/bare")] == ["bare"]
    assert len(data.load_unlabeled_images(write_file(tmp_path / "list.txt", "cat/bare\ndog/c.hif"))) == 2
    with pytest.raises(InputError, match="camera raw"):
        data.load_unlabeled_images(tmp_path / "dog/raw.NEF")


def test_check_prints_classes_views_and_split_overlap(tmp_path, capsys):
    write_shard(tmp_path / "validation.parquet", [1, 2], [0, 1])
    write_shard(tmp_path / "test.parquet", [2, 3], [1, 0])
    write_shard(tmp_path / "unlabeled.parquet", [4], [-1])
    assert main(["check", str(tmp_path)]) == 0
    stdout = capsys.readouterr().out
    assert "2 classes: 0 = sea lion, 1 = dog" in stdout
    assert "zeroshot 1" in stdout and "tpt 64" in stdout
    assert "also in test (1): validation.parquet#1." in stdout
    assert "the unlabeled split cannot be used" in stdout
