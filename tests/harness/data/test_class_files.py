"""Class files: each label maps to the correct name, or the file is rejected."""

import contextlib
import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from commem.errors import InputError
from harness import data
from harness.data.benchmarks import BENCHMARKS
from tests.support.data_files import load_shades_and_classes, write_file, write_image_tree, write_shard

CLASS_NAMES = ["cat", "dog", "ship"]
NUMERIC_LABELS = ["0", "1", "2"]
DIGIT_NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def load_with_class_file(directory, labels, filename, text):
    list_path = write_file(directory / "list.csv", "path,label\n" + "".join(f"a.png,{label}\n" for label in labels))
    return data.load_dataset(str(list_path), "test", None, write_file(directory / filename, text))


def get_sample_class_names(dataset):
    return [dataset.classes[label] for label in dataset.labels]


NAME_ONLY_FILES = [
    ("c.txt", "category\ncat\ndog\nship"),
    ("c.txt", "# my classes\ncat\n#fox\ndog  # the pet\n// so far\nship"),
    ("c.txt", "Animals:\n- cat\n- dog\n- ship"),
    ("c.txt", "My classes\n==========\n\"cat\",\n'dog',\nship"),
    ("c.txt", "Survey of 2024\n\nClass name\ncat\ndog\nship"),
    ("c.txt", "```text\ncat\ndog\nship\n```"),
    ("c.txt", "cat\n\ndog\nship"),
    ("c.csv", "Survey\nname\ncat\ndog\nship"),
    ("c.csv", "sep=;\nclass;notes\ncat;a, b\ndog;c\nship;d"),
    ("c.csv", "name,colour\ncat,black\ndog,brown\nship,grey"),
]
PAIR_FILES = [
    ("c.txt", "2\tship\n0\tcat\n1\tdog"),
    ("c.txt", "id\tname\n2\tship\n0\tcat\n1\tdog"),
    ("c.txt", "2 ship\n0 cat\n1 dog"),
    ("c.txt", "2. ship\n0. cat\n1. dog"),
    ("c.txt", "2 - ship\n0 - cat\n1 - dog"),
    ("c.txt", "label = name\n2 => ship\n0\t=\t'cat'\n1 -> dog"),
    ("c.txt", "ship 2\ncat 0\ndog 1"),
    ("c.txt", "ship = 2\ncat = 0\ndog = 1"),
    ("c.txt", "| id | name |\n|---|---|\n| 2 | ship |\n| 0 | cat |\n| 1 | dog |"),
    ("c.yaml", "names:\n  2: ship\n  0: cat\n  1: dog"),
    ("c.csv", "2 = ship\n0 = cat\n1 = dog"),
    ("c.csv", "ClassId,SignName\n2,ship\n0,cat\n1,dog"),
    ("c.csv", "name,id\nship,2\ncat,0\ndog,1"),
    ("c.csv", "name,label\nship,2.0\ncat,0.0\ndog,1.0"),
    ("c.csv", "ship,2\ncat,0\ndog,1"),
    ("c.csv", ",0\n2,ship\n0,cat\n1,dog"),
    ("c.csv", ",id,name\n0,2,ship\n1,0,cat\n2,1,dog"),
    ("c.csv", "Classes, as of May\n\nid,name,note\n2,ship,big\n,,\n0,cat,\n1,dog,pet"),
    ("c.csv", "Survey,,\nid,supercategory,class\n2,thing,ship\n0,pet,cat\n1,pet,dog"),
    ("c.csv", "sep=;\r\n2;ship\r\n0;cat\r\n1;dog"),
    ("c.json", '{"ship": 2, "cat": 0, "dog": 1}'),
    ("c.json", '{"_comment": "mine", "2": "ship", "0": "cat", "1": "dog"}'),
]


@pytest.mark.parametrize(("name", "text"), NAME_ONLY_FILES + PAIR_FILES)
def test_all_class_file_formats_give_the_same_classes(tmp_path, name, text):
    for labels in (NUMERIC_LABELS, ["00000", "00001", "00002"]):
        dataset = load_with_class_file(tmp_path, labels, name, text)
        assert get_sample_class_names(dataset) == list(dataset.classes) == CLASS_NAMES
    assert data.read_classes(tmp_path / name) == CLASS_NAMES
    if text.startswith("ship"):  # ambiguous with pairs such as 'zero = 0'
        with pytest.raises(InputError, match="may be the id or the name"):
            load_with_class_file(tmp_path, CLASS_NAMES, name, text)
    else:
        assert list(load_with_class_file(tmp_path, CLASS_NAMES, name, text).classes) == CLASS_NAMES


@pytest.mark.parametrize(
    ("labels", "text", "first_label"),
    [
        (CLASS_NAMES, "ships\ncats\ndogs", "cat"),
        (["AnnualCrop", "Forest"], "annual crop\nforest", "AnnualCrop"),
        (["1", "2", "3"], "cat\ndog\nship", "1"),
        (["1", "2", "3"], "cat\ndog\nship\nfox", "1"),
        (["00", "01", "02"], "animal\ncat\ndog\nship", "00"),
        (NUMERIC_LABELS, "cat\n# dog\nship", "0"),
        (NUMERIC_LABELS, "1 = cat\n2 = dog\n3 = ship", "0"),
    ],
)
def test_ambiguous_match_error_requests_pairs(tmp_path, labels, text, first_label):
    with pytest.raises(InputError, match=f"'label = name' for each class, starting:\n  {first_label} = NAME\n"):
        load_with_class_file(tmp_path, labels, "c.txt", text)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.txt", "cat\ndog\nship\nCat", "the name cat more than once"),
        ("c.txt", "0 cat\n1 dog\n2 ship\n3 cat", "the name cat more than once"),
        ("c.txt", "cat\ndog\nship\ncrane\ncrane", "the name crane more than once"),
        ("c.json", '{"0": "fox", "0": "cat", "1": "dog", "2": "ship"}', "the label 0 twice"),
        ("c.txt", "SignName\ncat\ndog\nship", "'SignName' may be a heading"),
        ("c.txt", "Survey\n\ncat\ndog\nship", "'Survey' may be a heading"),
        ("c.txt", "Survey\nname\ncat\ndog\nship", "'name' may be a heading"),
        ("c.csv", "0\ncat\ndog\nship", "'0' may be a heading"),
        ("c.txt", "cat\ndog\nship\n3 classes", "line 4"),
        ("c.txt", "3 fox\n7 hen\n9 owl", "may be a label and a name"),
        ("c.txt", "a;fox\nb;hen\nc;owl", "may be a label and a name"),
        ("c.csv", "Nummer,Tier\n0,cat\n1,dog\n2,ship", "'Nummer' is not an id"),
        ("c.csv", "id,name\n0,cat\n1,dog\n2,ship\nTotal,3", "'Total' is not an id"),
        ("c.csv", "id,english,german\n0,cat,Katze\n1,dog,Hund\n2,ship,Schiff", "which of the columns"),
        ("c.csv", ",cat\n1,dog\n2,ship", "line 1: expected a label and a name"),
        ("c.csv", "label,name\n0,\n1,\n2,", "which of the columns"),
        ("c.txt", "class\tnotes\ncat\tpet\ndog\thound\nship\tboat", "'class' may be a heading"),
        ("c.txt", "Survey\nlabel\ncat\ndog\nship", "'label' may be a heading"),
        ("c.csv", "cat,40\ndog,9\nship,12", "may be the id or the name"),
        ("c.txt", "cat\ndog\nship = boat", "line 1: expected a label and a name"),
        ("c.yaml", "nc: 3\nnames: [cat, dog, ship]", "looks like JSON, YAML"),
    ],
)
def test_ambiguous_class_files_are_rejected_with_and_without_labels(tmp_path, name, text, message):
    for labels in (NUMERIC_LABELS, CLASS_NAMES):
        with pytest.raises(InputError, match=name):
            load_with_class_file(tmp_path, labels, name, text)
    with pytest.raises(InputError, match=message):
        data.read_classes(tmp_path / name)


@pytest.mark.parametrize(
    "names",
    [
        ["economy class", "business class", "first class"],
        ["#1 pencil", "C#", "no"],
        ["1 star", "2 stars", "3 stars"],
        ["grade 0", "grade 1", "grade 2"],
        ["2012 Tesla Model S", "2012 BMW X5", "2007 Ford Focus"],
        ["tench, Tinca tinca", "goldfish, Carassius auratus", "hen"],
        ['"big" cat', '12" pizza', "jack-o'-lantern"],
        ["2", "0", "1"],
        ["bottle", "label", "train"],
        ["target", "key, code", "file"],
    ],
)
def test_names_that_resemble_headings_or_pairs_are_preserved(tmp_path, names):
    assert list(load_with_class_file(tmp_path, NUMERIC_LABELS, "c.txt", "\n".join(names)).classes) == names
    assert data.read_classes(tmp_path / "c.txt") == names


def test_known_label_is_never_a_heading_or_a_comment(tmp_path):
    labels = ["label", "#sunset", "name"]
    assert get_sample_class_names(load_with_class_file(tmp_path, labels, "c.txt", "\n".join(labels))) == labels
    assert get_sample_class_names(
        load_with_class_file(tmp_path, ["zero", "one"], "c.csv", "label,name\nzero,0\none,1")
    ) == ["0", "1"]
    assert get_sample_class_names(load_with_class_file(tmp_path, ["1", "01"], "c.txt", "01 = dog\n1 = cat")) == [
        "cat",
        "dog",
    ]


def test_imagenet_duplicate_names_are_accepted(tmp_path):
    names = [f"thing {chr(0x4E00 + index)}" for index in range(996)] + ["missile", "sunglasses"] * 2
    dataset = load_with_class_file(tmp_path, range(1000), "c.txt", "\n".join(names))
    assert get_sample_class_names(dataset) == data.read_classes(tmp_path / "c.txt") == names


@settings(max_examples=150)
@given(
    order=st.permutations(range(4)),
    first_id=st.sampled_from([0, 1]),
    used_indices=st.sets(st.integers(0, 3), min_size=2),
    preamble=st.sampled_from(["", "name\n", "# mine\n", "animal\n", "Survey\n\n", "id,class\n", "sep=,\n"]),
    line_format=st.sampled_from(
        ["{1}", "{0} = {1}", "{0},{1}", "{0}\t{1}", "{0} {1}", "{1},{0}", "{1}: {0}", '{0};"{1}"']
    ),
    name=st.sampled_from(["c.txt", "c.csv"]),
)
def test_no_label_maps_to_a_wrong_name(tmp_path_factory, order, first_id, used_indices, preamble, line_format, name):
    names = [*CLASS_NAMES, "fox"]
    text = preamble + "\n".join(
        line_format.format(index + first_id, names[index]) for index in (range(4) if line_format == "{1}" else order)
    )
    with contextlib.suppress(InputError):
        dataset = load_with_class_file(
            tmp_path_factory.mktemp("any"), [index + first_id for index in sorted(used_indices)], name, text
        )
        assert (get_sample_class_names(dataset), sorted(dataset.classes)) == (
            [names[index] for index in sorted(used_indices)],
            sorted(names),
        )


def test_empty_class_directory_must_be_in_the_class_file(tmp_path):
    directory = write_image_tree(tmp_path / "x", "0/a.png", "1/a.png")
    (directory / "2").mkdir()
    for text in ("cat\ndog\nship", "2 = ship\n0 = cat\n1 = dog"):
        dataset = data.load_dataset(str(directory), "test", None, write_file(tmp_path / "c.txt", text))
        assert (list(dataset.classes), dataset.labels.tolist()) == (CLASS_NAMES, [0, 1])
    with pytest.raises(InputError, match="x/2: no images in this class directory"):
        load_shades_and_classes(directory, classes=write_file(tmp_path / "c.txt", "0 = cat\n1 = dog"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ship\nfox\ncat\ndog", CLASS_NAMES),
        ("cat\npuppy\nship", ["cat", "puppy", "ship"]),
        ("2 = ships\n0 = cats\n1 = dogs", ["cats", "dogs", "ships"]),
        ("ship = ships\ncat = cats\ndog = dogs", ["cats", "dogs", "ships"]),
    ],
)
def test_class_file_overrides_shard_class_names(tmp_path, text, expected):
    path = write_shard(tmp_path / "test.parquet", range(3), [0, 1, 2], CLASS_NAMES)
    assert load_shades_and_classes(path, classes=write_file(tmp_path / "c.txt", text)) == list(enumerate(expected))
    with pytest.raises(InputError, match="starting:\n  0 = cat\n  1 = dog\n"):
        load_shades_and_classes(path, classes=write_file(tmp_path / "c.txt", "ships\ncats\ndogs"))


def test_permuted_numeric_class_names_require_explicit_keys(tmp_path):
    path = write_shard(tmp_path / "test.parquet", range(2), [0, 1], ["1", "0"])
    with pytest.raises(InputError, match="'label 0 = NAME', or each as 'name 1 = NAME'"):
        load_shades_and_classes(path, classes=write_file(tmp_path / "c.txt", "0 = cat\n1 = dog"))
    assert load_shades_and_classes(path, classes=write_file(tmp_path / "c.txt", "name 0 = cat\nname 1 = dog")) == [
        (0, "dog"),
        (1, "cat"),
    ]


def test_class_file_preserves_the_digit_order(tmp_path):
    def load_classes(lines):
        return list(data.load_dataset("digits", "val", None, write_file(tmp_path / "c.txt", "\n".join(lines))).classes)

    assert load_classes(f"{DIGIT_NAMES.index(word)} = {word}" for word in sorted(DIGIT_NAMES)) == DIGIT_NAMES
    assert load_classes("9876543210") == list("0123456789")
    with pytest.raises(InputError, match="starting:\n  0 = "):
        load_classes(sorted(DIGIT_NAMES))


def test_benchmark_classes_match_by_index_name_or_directory(tmp_path):
    benchmark = BENCHMARKS["eurosat"]
    (benchmark.find_directory(tmp_path) / benchmark.image_directory).mkdir(parents=True)
    split_content = {"test": [["SeaLake/a.jpg", 1, "Sea or Lake"], ["AnnualCrop/a.jpg", 0, "Annual Crop Land"]]}
    write_file(benchmark.find_directory(tmp_path) / benchmark.split_file.name, json.dumps(split_content))
    for sea_key, crop_key in [("1", "0"), ("sea or lake", "annual crop land"), ("SeaLake", "AnnualCrop")]:
        dataset = data.load_dataset(
            "eurosat", "test", tmp_path, write_file(tmp_path / "c.txt", f"{sea_key} = sea\n{crop_key} = crop")
        )
        assert (dataset.classes, dataset.labels.tolist()) == (("crop", "sea"), [1, 0])
    with pytest.raises(InputError, match="0 = Annual Crop Land"):
        data.load_dataset("eurosat", "test", tmp_path, write_file(tmp_path / "c.txt", "sea\ncrop"))


def test_describe_classes_returns_one_line(tmp_path):
    dataset = load_with_class_file(tmp_path, ["00", "01", "02"], "c.txt", "cat\ndog\nship")
    assert (
        data.describe_classes(replace(dataset.select_samples([1]), split="x"))
        == "3 classes: 00 = cat, 01 = dog, 02 = ship"
    )
    dataset = load_with_class_file(tmp_path, ["sea_lion", "b"], "c.txt", "sea_lion = sea lion\nb = dog")
    assert data.describe_classes(dataset) == "2 classes: sea lion, b = dog"
    assert data.describe_classes(data.load_dataset("digits+digits", "val")) == "10 classes: 0, 1, 2, 3, 4, and 5 more"
    empty_dataset = data.Dataset("x", "test", ("a", "b"), (), (), np.empty(0), (), np.empty(0))
    assert data.describe_classes(empty_dataset) == "2 classes: a, b"
