"""Label files and nested directories take precedence over top directory names; ambiguous inputs log a warning."""

import json
import re
import subprocess

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from commem.errors import InputError
from harness import data
from tests.support.data_files import load_shades_and_classes, write_file, write_image_tree

PART_IMAGES = ["part0/a.png", "part0/b.png", "part1/c.png", "part1/d.png"]
CLASS_IMAGES = ["cat/a.png", "cat/b.png", "dog/c.png", "dog/d.png"]
LABELS = ["cat", "dog", "dog", "cat"]
EXPECTED_SAMPLES = list(enumerate(LABELS))


def write_table(path, file_names, labels, **columns):
    table = pa.table({"file_name": file_names, "label": labels, **columns})
    if path.suffix == ".parquet":
        pq.write_table(table, path)
    elif path.suffix == ".jsonl":
        write_file(path, "\ufeff" + "".join(json.dumps(row) + "\r\n\r\n" for row in table.to_pylist()))
    else:
        rows = [table.column_names, *(map(str, row.values()) for row in table.to_pylist())]
        write_file(path, "\n".join(map(",".join, rows)))
    return path


def get_identity(path, class_file=None):
    """Returns the properties of a dataset that a run id depends on."""
    dataset = data.load_dataset(str(path), "test", None, class_file)
    return dataset.name, dataset.classes, dataset.images, dataset.labels.tolist(), dataset.class_labels


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl", "metadata.parquet", "Metadata.CSV"])
@pytest.mark.parametrize("prefixes", [[""], ["val/", "test/"], ["data/validation/", "data/test/"]])
@pytest.mark.parametrize("location", ["root", "split", "part"])
def test_metadata_labels_are_used(tmp_path, name, prefixes, location):
    for prefix in prefixes:
        write_image_tree(tmp_path / prefix, *PART_IMAGES)
        if location == "split":
            write_table(tmp_path / prefix / name, PART_IMAGES, LABELS)
        elif location == "part":
            write_table(tmp_path / prefix / "part0" / name, ["a.png", "b.png"], LABELS[:2])
            write_table(tmp_path / prefix / "part1" / name, ["c.png", "d.png"], LABELS[2:])
    if location == "root":
        file_names = [prefix + image for prefix in prefixes for image in PART_IMAGES]
        write_table(tmp_path / name, file_names, LABELS * len(prefixes))
    assert data.list_splits(str(tmp_path)) == ("val", "test")[-len(prefixes) :]
    assert load_shades_and_classes(tmp_path) == EXPECTED_SAMPLES
    assert [image.name for image in data.load_dataset(str(tmp_path), "test").images] == [
        prefixes[-1] + image for image in PART_IMAGES
    ]


@pytest.mark.parametrize("images", [PART_IMAGES, CLASS_IMAGES, ["a.png", "b.png", "c.png", "d.png"]])
def test_metadata_with_basenames_overrides_directories(tmp_path, images):
    write_table(write_image_tree(tmp_path, *images) / "metadata.csv", ["a.png", "b.png", "c.png", "d.png"], LABELS)
    assert load_shades_and_classes(tmp_path) == EXPECTED_SAMPLES


@pytest.mark.parametrize("labels", [["cat", "dog"], [0, 1]])
def test_metadata_that_matches_parts_is_used(tmp_path, labels):
    write_table(write_image_tree(tmp_path, *PART_IMAGES) / "metadata.jsonl", PART_IMAGES, sorted(labels * 2))
    assert data.load_dataset(str(tmp_path), "test").classes == tuple(map(str, labels))


def test_metadata_split_column_is_used(tmp_path):
    write_image_tree(tmp_path, *CLASS_IMAGES)
    write_table(tmp_path / "metadata.csv", CLASS_IMAGES, sorted(LABELS), split=["train", "test"] * 2)
    assert load_shades_and_classes(tmp_path) == [(1, "cat"), (3, "dog")]


def test_class_named_train_is_not_a_split(tmp_path):
    images = ["bus/a.png", "train/b.png", "test tube/c.png"]
    write_table(write_image_tree(tmp_path, *images) / "metadata.csv", images, ["coach", "locomotive", "vial"])
    assert load_shades_and_classes(tmp_path) == [(0, "coach"), (1, "locomotive"), (2, "vial")]


@pytest.mark.parametrize("name", ["metadata.csv", "labels.csv"])
@pytest.mark.parametrize("labels", [["dog", "Cat"], [0, 1]])
def test_consistent_label_file_keeps_dataset_identity(tmp_path, name, labels):
    expected = get_identity(write_image_tree(tmp_path, *CLASS_IMAGES))
    write_table(tmp_path / name, ["dog/d.png", "cat/a.png"], labels)
    write_file(tmp_path / "labels.txt", "cat\ndog")
    write_file(tmp_path / "metadata.json", '{"license": "CC0"}')
    write_table(tmp_path / "predictions.csv", CLASS_IMAGES, LABELS)
    assert get_identity(tmp_path) == expected


def test_class_file_can_name_metadata_ids(tmp_path):
    write_table(write_image_tree(tmp_path, *CLASS_IMAGES) / "metadata.csv", CLASS_IMAGES, [1, 1, 0, 0])
    class_file = write_file(tmp_path / "classes.txt", "hound\nkitten")
    samples = load_shades_and_classes(tmp_path, classes=class_file)
    assert [name for _, name in samples] == ["kitten", "kitten", "hound", "hound"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.csv", "file_name,species\ncat/a.png,lynx"),
        ("metadata.csv", "file_name,label\nelsewhere/z.png,lynx"),
        ("metadata.csv", "file_name,label\ncat/a.png,lynx\ncat/a.png,puma"),
        ("metadata.csv", "file_name,label".encode("utf-16")),
        ("metadata.csv", ""),
        ("cat/metadata.jsonl", '{"file_name": "a.png", "text": "a lynx"}'),
        ("metadata.jsonl", '{"file_name": "cat/a.png", "label": ["lynx", "puma"]}'),
        ("metadata.jsonl", '{"file_name": '),
        ("metadata.parquet", "truncated"),
        ("metadata.json", '{"cat/a.png": "lynx"}'),
        ("labels.txt", "cat/a.png 3\ncat/b.png 4"),
        ("annotations/labels.csv", "photo,species\na.png,lynx"),
        ("labels.csv", "path,label\ncat/a.png,lynx\ndog/c.png,wolf"),
        ("cat/data.csv", "path,label\na.png,lynx\nb.png,puma"),
        ("list.csv", "path,label\ncat/a.png,lynx\ncat/b.png,puma"),
    ],
)
def test_unusable_label_file_is_named_in_error(tmp_path, name, content):
    dataset_directory = write_image_tree(tmp_path / "photos", *CLASS_IMAGES)
    expected = get_identity(dataset_directory)
    write_file(dataset_directory / name, content)
    with pytest.raises(InputError, match=re.escape(str(dataset_directory / name))):
        load_shades_and_classes(dataset_directory)
    if not name.startswith("annotations/"):  # an extra directory is an empty class
        assert get_identity(dataset_directory, write_file(tmp_path / "classes.txt", "cat\ndog")) == expected


def test_images_without_metadata_are_reported(tmp_path, caplog):
    write_image_tree(tmp_path, *PART_IMAGES)
    path = write_table(tmp_path / "part0/metadata.csv", ["a.png", "b.png"], LABELS[:2])
    with pytest.raises(InputError, match=r"2 images of the test split have no label \(part1/c.png"):
        load_shades_and_classes(tmp_path)
    path.unlink()
    write_table(tmp_path / "metadata.csv", PART_IMAGES[:3], LABELS[:3])
    assert load_shades_and_classes(tmp_path) == EXPECTED_SAMPLES[:3]
    assert "1 images have no row in metadata.csv and are skipped: part1/d.png" in caplog.text


@pytest.mark.parametrize("prefix", ["", "test/"])
@pytest.mark.parametrize(
    "directories",
    [
        ["animals/cat", "animals/sea lion", "vehicles/bus", "vehicles/car"],
        ["a/abbey", "a/airport", "b/bakery"],
        ["cat/siamese", "cat/other", "dog/pug", "dog/other"],
        ["part0/cat", "part0/dog", "part1/cat", "part1/dog"],
        ["g2/0", "g2/1", "g10/2", "g10/3"],
        ["x/n01440764", "x/n01443537", "y/n01484850"],
        ["life/pets/cat", "life/pets/dog", "life/trees/oak", "things/tools/saw"],
    ],
)
def test_grouped_classes_error_gives_a_command_per_level(tmp_path, prefix, directories):
    dataset_directory = write_image_tree(
        tmp_path / "photos", *(f"{prefix}{directory}/1.png" for directory in directories)
    )
    with pytest.raises(InputError, match="may group the images") as error:
        load_shades_and_classes(dataset_directory)
    commands = re.findall(r"`(printf .*)`", str(error.value))
    assert len(commands) == directories[0].count("/") + 1
    for depth, command in enumerate(commands):
        subprocess.run(["sh", "-c", command], cwd=tmp_path, check=True)
        expected = list(enumerate(directory.split("/")[depth] for directory in directories))
        assert sorted(load_shades_and_classes(dataset_directory, classes=tmp_path / "classes.txt")) == expected


def test_parts_without_labels_are_not_classes(tmp_path):
    with pytest.raises(InputError, match="part0, part1 may group the images"):
        load_shades_and_classes(write_image_tree(tmp_path, *PART_IMAGES))


@pytest.mark.parametrize("name", ["list.csv", "list.jsonl", "list.parquet", "metadata.csv"])
@pytest.mark.parametrize("split", ["test1", "eval", "val"])
def test_nonstandard_split_logs_row_counts(tmp_path, caplog, name, split):
    path = write_table(
        write_image_tree(tmp_path, *PART_IMAGES) / name, PART_IMAGES, LABELS, split=["test"] * 3 + [split]
    )
    assert load_shades_and_classes(tmp_path if name == "metadata.csv" else path) == EXPECTED_SAMPLES[:3]
    assert (f"rows per split: test 3, {split} 1." in caplog.text) == (split != "val")


@pytest.mark.parametrize(
    ("first_line", "has_warning"), [("Fruit list", True), ("fruit", True), ("# Fruit list", False)]
)
def test_heading_warning_is_the_same_without_labels(tmp_path, caplog, first_line, has_warning):
    dataset_directory = write_image_tree(tmp_path / "photos", "apple/1.png", "pear/1.png")
    labeled_file, unlabeled_file = (
        write_file(tmp_path / name, f"{first_line}\napple\npear") for name in ("a.txt", "b.txt")
    )
    assert list(data.load_dataset(str(dataset_directory), "test", None, labeled_file).classes) == data.read_classes(
        unlabeled_file, data.load_unlabeled_images(dataset_directory)
    )
    suffix = f": '{first_line}' is taken as a class with no images. If it is a heading, remove it."
    assert caplog.messages == [f"{labeled_file}{suffix}", f"{unlabeled_file}{suffix}"] * has_warning


@pytest.mark.parametrize(
    ("sentences", "expected"),
    [
        (["has whiskers, located on its face", "has flippers"], "2 of 2 classes (cat, sea lion)"),
        (["a cat", "has flippers"], "1 of 2 classes (sea lion)"),
        (["Cats have whiskers.", ["has flippers", "A sea-lion's flippers."]], None),
    ],
)
def test_descriptor_prompts_log_warning(tmp_path, caplog, sentences, expected):
    dataset = data.load_dataset(str(write_image_tree(tmp_path / "photos", "cat/1.png", "sea_lion/1.png")), "test")
    prompt_file = write_file(tmp_path / "prompts.json", json.dumps(dict(zip(dataset.classes, sentences, strict=True))))
    assert data.build_class_prompts(dataset, str(prompt_file))[0] == [sentences[0]]
    assert expected in caplog.text if expected else not caplog.messages
