"""Custom datasets: image directories, image lists, shards, class files and prompt files."""

import hashlib
import os
import pickle
import shutil
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from commem.errors import InputError
from commem.images import conversion
from harness import data
from harness.data import digests
from tests.support.data_files import (
    encode_gray_image,
    load_shades_and_classes,
    write_file,
    write_image_tree,
    write_shard,
)

PATHS_AND_LABELS = [("café au lait/a 1.png", "café au lait"), ("dog/2.png", "dog"), ("dog/10.png", "dog")]
EXPECTED_SAMPLES = [(0, "café au lait"), (1, "dog"), (2, "dog")]


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("COMMEM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def image_directory(tmp_path):
    return write_image_tree(tmp_path / "my photos", *(name for name, _ in PATHS_AND_LABELS))


def test_hidden_and_system_files_are_ignored(image_directory):
    for name in [".DS_Store", "dog/._2.png", "dog/Thumbs.db", "README.txt", "__MACOSX/dog/2.png", ".git/x.png"]:
        write_file(image_directory / name, "not an image")
    (image_directory / "dog/loop").symlink_to(image_directory / "dog")
    assert load_shades_and_classes(image_directory) == EXPECTED_SAMPLES
    assert data.list_splits(str(image_directory), None) == ("test",)
    assert data.load_dataset(str(image_directory), "test", None).name == "my photos"
    assert [image.name for image in data.load_unlabeled_images(image_directory)] == [
        name for name, _ in PATHS_AND_LABELS
    ]


def test_uppercase_suffixes_and_other_formats_are_read(tmp_path):
    for shade, (name, image_format) in enumerate([("a/1.JPG", "JPEG"), ("a/2.WebP", "WEBP"), ("b_c/3.TIF", "TIFF")]):
        write_file(tmp_path / "x" / name, encode_gray_image(shade, image_format))
    assert load_shades_and_classes(tmp_path / "x") == [(0, "a"), (1, "a"), (2, "b c")]


def test_nfd_and_nfc_names_are_equivalent(image_directory):
    (image_directory / "café au lait").rename(image_directory / unicodedata.normalize("NFD", "café au lait"))
    list_path = write_file(
        image_directory / "list.csv", "path,label\n" + "".join(f"{name},{label}\n" for name, label in PATHS_AND_LABELS)
    )
    assert load_shades_and_classes(image_directory) == load_shades_and_classes(list_path) == EXPECTED_SAMPLES


def test_split_directories_share_one_class_list(tmp_path):
    directory = write_image_tree(tmp_path / "x", "Validation/b/1.png", "test/a/1.png", "test/b/1.png")
    assert data.list_splits(str(directory), None) == ("val", "test")
    assert data.load_dataset(str(directory), "val", None).labels.tolist() == [1]
    with pytest.raises(InputError, match="no train split; it has val, test"):
        data.load_dataset(str(directory), "train", None)


def test_train_may_be_a_class(tmp_path):
    directory = write_image_tree(tmp_path / "x", "bus/1.png", "train/steam/1.png")
    assert load_shades_and_classes(directory) == [(0, "bus"), (1, "train")]


def test_numeric_directories_sort_numerically_and_log_a_warning(tmp_path, caplog):
    directory = write_image_tree(tmp_path / "x", "10/a.png", "2/a.png")
    assert data.load_dataset(str(directory), "test", None).classes == ("2", "10")
    assert "--classes" in caplog.text


@pytest.mark.parametrize(
    ("extra_name", "message"),
    [("stray.png", "outside any class directory"), ("cat/notes.txt", "no images in this class")],
)
def test_ambiguous_class_trees_are_rejected(image_directory, extra_name, message):
    write_file(image_directory / extra_name, encode_gray_image(0))
    with pytest.raises(InputError, match=message):
        load_shades_and_classes(image_directory)


@pytest.mark.parametrize(
    ("header", "line_format"),
    [
        ("path,label\n", "{},{}\n"),
        ("\ufeffPath;LABEL\r\n", "{};{}\r\n\r\n"),
        ("My photos\n\nclass\tfile name\n", "{1}\t{0}\n"),
        (",image_path,label,\n", '7,"{}", {} ,\n,,,\n'),
        ("", "{},{}\n"),
        ("sep=;\n", "{};{}\n"),
        ("sep=|\nPhotos, 2024\npath|cls|note\n# checked, twice\n", '"{}" |{}|a, b\n'),
        ("# path,label\n", "{},{}\n// so far\n"),
    ],
)
def test_csv_dialects_give_the_same_samples(image_directory, header, line_format):
    text = header + "".join(line_format.format(name.replace("/", "\\"), label) for name, label in PATHS_AND_LABELS)
    assert load_shades_and_classes(write_file(image_directory / "list.csv", text)) == EXPECTED_SAMPLES


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,2\n", "must have the columns 'path' and 'label'"),
        ("path,label\ndog/2.png,\n", "line 2: 'dog/2.png' has no label"),
        ("path,label\ndog/2.png,big,dog\n", "line 2 has more cells"),
        ("path,label,split\ndog/2.png,dog,tset\n", "the split is 'tset'"),
        ('path,label\ndog/2.png,"dog\ndog/10.png,cat\n', "line 3"),
        ("path,label,split\ndog/2.png,dog,\n", "line 2 has no split"),
        ("path,label\ndog/2.NEF,dog\n", "camera raw file"),
        ("path,label\ndog/2.png,0\ndog/10.png,#N/A\n", "'#N/A' looks like a missing value"),
        ("path,label\n", "has no images"),
        ("path,label\ndog/2.png,dog\n", "only the class dog"),
        ("path,label\n".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_invalid_image_list_is_rejected(image_directory, content, message):
    with pytest.raises(InputError, match=message):
        load_shades_and_classes(write_file(image_directory / "list.csv", content))


def test_parquet_list_uses_its_split_column(image_directory):
    names, labels = zip(*PATHS_AND_LABELS, strict=True)
    table = pa.table({"Path": names, "Label": labels, "split": ["test", "validation", "test"]})
    pq.write_table(table, image_directory / "list.parquet")
    assert load_shades_and_classes(image_directory / "list.parquet", "val") == [(1, "dog")]
    assert load_shades_and_classes(image_directory / "list.parquet") == [(0, "café au lait"), (2, "dog")]


def test_hub_shards_are_merged_by_split(tmp_path):
    write_shard(tmp_path / "hub/data/test-00000-of-00002.parquet", [1, 2, 3], [1, 0, 1])
    write_shard(tmp_path / "hub/data/test-00001-of-00002.parquet", [4], [0])
    val_shard = write_shard(tmp_path / "hub/data/validation-00000-of-00001.parquet", [5], [1])
    assert data.list_splits(str(tmp_path / "hub"), None) == ("val", "test")
    assert load_shades_and_classes(tmp_path / "hub") == [(1, "dog"), (2, "sea lion"), (3, "dog"), (4, "sea lion")]
    assert load_shades_and_classes(val_shard) == [(5, "dog")]
    assert len(data.load_unlabeled_images(tmp_path / "hub")) == 5


def test_hidden_labels_are_rejected(tmp_path):
    with pytest.raises(InputError, match="2 images of the test split have no label"):
        load_shades_and_classes(write_shard(tmp_path / "test.parquet", [1, 2], [-1, -1]))


def test_missing_or_corrupt_shard_cache_is_rebuilt(tmp_path, cache_directory):
    path = write_shard(tmp_path / "x.parquet", range(20), [0, 1] * 10)
    images = pickle.loads(pickle.dumps(data.load_dataset(str(path), "test", None).images))
    expected = [encode_gray_image(shade) for shade in range(20)]
    assert data.hash_images(images) == [hashlib.sha256(content).hexdigest() for content in expected]
    cache_path = max((cache_directory / "shards").iterdir(), key=lambda path: path.stat().st_size)
    valid_content = cache_path.read_bytes()
    for corrupt_content in [valid_content[:100], bytes(len(valid_content)), valid_content[:-9] + b"x" * 9]:
        cache_path.write_bytes(corrupt_content)
        assert [image.read_bytes() for image in images] == expected
    shutil.rmtree(cache_directory)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda image: image.read_bytes(), images[::-1])) == expected[::-1]
    assert load_shades_and_classes(write_shard(path, [9], [1])) == [(9, "dog")]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.txt", "sea lion\ncafé\n"),
        ("c.txt", "\ufeffsea_lion \r\n\r\ncafé"),
        ("c.csv", 'Class;\n"sea lion";\ncafé;\n;\n'),
        ("c.txt", "n01440764 sea lion\nn01443537 café\n"),
        ("c.csv", "id,name\n1,café\n0,sea lion\n"),
        ("c.txt", "0: sea lion\n1: café\n"),
        ("c.json", '["sea lion", "café"]'),
        ("c.json", '{"1": "café", "0": "sea lion"}'),
    ],
)
def test_read_classes_supports_text_csv_and_json(tmp_path, name, text):
    assert data.read_classes(write_file(tmp_path / name, text)) == ["sea lion", "café"]


@pytest.mark.parametrize(
    ("labels", "text", "expected"),
    [
        (["Cat", "dog"], "dog\nfox\ncat", ["cat", "dog"]),
        (["2", "0.0"], "dog\nfox\ncat", ["cat", "dog"]),
        (["1.000e+00", "0.000e+00"], "dog\ncat", ["cat", "dog"]),
        (["a", "b"], "b = dog\na = cat", ["cat", "dog"]),
    ],
)
def test_class_file_maps_labels_to_names(image_directory, labels, text, expected):
    list_path = write_file(image_directory / "l.csv", f"path,label\ndog/2.png,{labels[0]}\ndog/10.png,{labels[1]}\n")
    assert [
        name for _, name in load_shades_and_classes(list_path, classes=write_file(image_directory / "c.txt", text))
    ] == expected


@pytest.mark.parametrize("text", ["dog\nlatte", "a\nb\nc", "dog = hound\nfox = fox", "dog"])
def test_mismatched_class_files_are_rejected(image_directory, text):
    with pytest.raises(InputError, match=r"c\.txt"):
        load_shades_and_classes(image_directory, classes=write_file(image_directory / "c.txt", text))


def test_prompt_files_are_validated_and_preserve_braces(tmp_path):
    dataset = data.load_dataset(str(write_image_tree(tmp_path / "x", "a/1.png", "{b}/1.png")), "test", None)
    assert data.build_class_prompts(dataset, "photo", None) == [["a photo of a a."], ["a photo of a {b}."]]
    template_file = write_file(tmp_path / "t.txt", "\ufeff{} {x}\r\n\r\nmy {}\r\n")
    assert data.build_class_prompts(dataset, str(template_file), None)[1] == ["{b} {x}", "my {b}"]
    sentence_file = write_file(tmp_path / "p.json", '{"{b}": "two", "A": ["one", "uno"]}')
    assert data.build_class_prompts(dataset, str(sentence_file), None) == [["one", "uno"], ["two"]]
    for prompts, message in [
        (write_file(template_file, "no slot"), "has no {}"),
        (write_file(sentence_file, '{"a": ["one"]}'), "no sentences for {b}"),
        ("cupl", "no CuPL prompts"),
        ("template", "closest is 'templates'"),
    ]:
        with pytest.raises(InputError, match=message):
            data.build_class_prompts(dataset, str(prompts), None)


def test_unlabeled_lists_and_single_images_are_loaded(image_directory):
    for source in [
        write_file(image_directory / "a.txt", "dog/2.png\r\n"),
        write_file(image_directory / "b.csv", "id;File\n1;dog/2.png\n"),
    ]:
        assert [image.read_bytes() for image in data.load_unlabeled_images(source)] == [encode_gray_image(1)]
    assert [image.name for image in data.load_unlabeled_images(image_directory / "dog/2.png")] == ["2.png"]


def test_continual_spec_allows_plus_in_paths_and_requires_equal_classes(tmp_path, monkeypatch):
    write_image_tree(tmp_path / "c++/day", "a/1.png", "b/1.png")
    write_file(tmp_path / "c++/other.csv", "path,label\nday/a/1.png,a\nday/b/1.png,z\n")
    monkeypatch.chdir(tmp_path / "c++")
    (spec,) = data.expand_specs(["day+./day/"])
    assert spec == f"{tmp_path}/c++/day+{tmp_path}/c++/day"
    stream = data.load_dataset(spec, "test", None)
    assert (stream.name, stream.part_names, stream.part_indices.tolist()) == ("day+day", ("day", "day#2"), [0, 0, 1, 1])
    with pytest.raises(InputError, match="differ in b, z"):
        data.load_dataset("day+other.csv", "test", None)


def test_hash_images_reports_every_invalid_image(image_directory, monkeypatch):
    write_file(image_directory / "dog/phone.HEIC", "not an image")
    write_file(image_directory / "dog/cut.png", encode_gray_image(5)[:45])
    (image_directory / "dog/gone.png").symlink_to("nowhere")
    Image.new("L", (20, 20)).save(image_directory / "dog/huge.png")
    monkeypatch.setattr(conversion, "MAX_PIXELS", 100)
    with pytest.raises(InputError, match=r"(?s)4 of 7 images.*cut\.png.*gone\.png: missing.*limit of 100.*phone\.HEIC"):
        data.hash_images(data.load_unlabeled_images(image_directory))


def test_digest_cache_is_used_and_invalidated(image_directory, cache_directory, monkeypatch):
    monkeypatch.setattr(digests, "MIN_FILE_AGE_NS", 0)
    decoded_contents = []
    monkeypatch.setattr(digests, "decode_image", decoded_contents.append)
    images, path = data.load_unlabeled_images(image_directory), image_directory / "dog/2.png"
    expected = data.hash_images(images)
    assert data.hash_images(images) == expected
    assert len(decoded_contents) == 3
    assert data.hash_file(path) == expected[1] == hashlib.sha256(encode_gray_image(1)).hexdigest()

    for cache_path in (cache_directory / "digests").iterdir():
        cache_path.write_bytes(cache_path.read_bytes()[:-5])
    assert data.hash_images(images) == expected
    assert data.hash_file(path) == expected[1]

    initial_stat, new_content = path.stat(), b"x" * path.stat().st_size
    while path.stat().st_ctime_ns == initial_stat.st_ctime_ns:
        path.write_bytes(new_content)
        os.utime(path, ns=(initial_stat.st_atime_ns, initial_stat.st_mtime_ns))
    assert data.hash_images(images)[1] == data.hash_file(path) == hashlib.sha256(new_content).hexdigest()
