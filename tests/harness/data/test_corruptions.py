"""NAME@corruption:severity on any dataset: pixels, hashes, the pixel cache and hyperparameter selection."""

import hashlib
import json
import os
import pickle
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image, ImageOps

from commem import InputError
from harness import data
from harness.data import corruptions, pixel_cache
from harness.data.corruptions import ARCHIVE_BY_CORRUPTION, STANDARD_CORRUPTIONS
from harness.experiment.builder import build_experiment
from tests.support.commands import create_image_dataset, read_runs
from tests.support.data_files import write_image_tree, write_shard


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("COMMEM_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("COMMEM_CACHE_GB", raising=False)
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(total=10**12, free=10**12))
    return tmp_path / "cache" / "corrupted"


@pytest.fixture
def image_directory(tmp_path):
    return create_image_dataset(tmp_path / "photos", images_per_class=2)


@pytest.fixture
def applied_corruptions(monkeypatch):
    """Returns a list that records the `CorruptionSpec` of each `corrupt_image` call."""
    specs, corrupt_image = [], corruptions.CorruptionSpec.corrupt_image
    monkeypatch.setattr(
        corruptions.CorruptionSpec,
        "corrupt_image",
        lambda self, *args: specs.append(self) or corrupt_image(self, *args),
    )
    return specs


def load_pixels(spec):
    return [image.open_image().tobytes() for image in data.load_dataset(str(spec), "test").images]


def plan_run(tiny_backbones, **options):
    return build_experiment(None, methods="tda", backbones=tiny_backbones["vit"], **options).runs[0]


@pytest.mark.parametrize("name", ARCHIVE_BY_CORRUPTION)
def test_pixels_match_the_library(image_directory, name):
    image = data.load_dataset(f"{image_directory}@{name}:3", "test").images[0]
    np.random.seed(1)
    actual = np.asarray(image.open_image())
    assert np.random.random() == np.random.RandomState(1).random()

    import imagecorruptions

    assert list(STANDARD_CORRUPTIONS) == imagecorruptions.get_corruption_names()
    seed = int.from_bytes(hashlib.sha256(f"{name} 3 ".encode() + image.original.read_bytes()).digest()[:4])
    np.random.seed(seed)
    clean_pixels = np.asarray(ImageOps.fit(image.original.open_image(), (224, 224)))
    seed_options = {"seed": seed} if name in ("impulse_noise", "glass_blur") else {}
    assert np.array_equal(actual, imagecorruptions.corrupt(clean_pixels, 3, name, **seed_options))
    assert not np.array_equal(actual, clean_pixels)


def test_noise_depends_on_content_and_not_on_name_order_or_threads(image_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("COMMEM_CACHE_GB", "0")
    expected_pixels, initial_state = (
        load_pixels(f"{image_directory}@gaussian_noise:3"),
        (random.getstate(), dict(os.environ)),
    )
    renamed_directory = image_directory.rename(tmp_path / "moved")
    (renamed_directory / "cat/0.png").rename(renamed_directory / "cat/00.png")
    global_draws, reference_rng = [], np.random.RandomState(5)
    np.random.seed(5)
    with ThreadPoolExecutor(3) as pool:
        futures = [
            pool.submit(image.open_image)
            for image in data.load_dataset(f"{renamed_directory}@gaussian_noise:3", "test").images[::-1]
        ]
        while not all(future.done() for future in futures):
            global_draws.append(np.random.random())
    assert [future.result().tobytes() for future in futures[::-1]] == expected_pixels
    assert global_draws == reference_rng.random(len(global_draws)).tolist()
    assert (random.getstate(), dict(os.environ)) == initial_state


def test_noise_is_uncorrelated_between_images(tmp_path):
    for shade in (127, 128):
        (tmp_path / f"gray/{shade}").mkdir(parents=True)
        Image.new("L", (3, 500), shade).save(tmp_path / f"gray/{shade}/a.png")
    first_pixels, second_pixels = (
        np.frombuffer(content, np.uint8) for content in load_pixels(tmp_path / "gray@gaussian_noise:1")
    )
    assert first_pixels.std() == pytest.approx(0.08 * 255, rel=0.02)
    assert abs(np.corrcoef(first_pixels, second_pixels)[0, 1]) < 0.02


def test_unpickled_images_have_the_same_hashes_and_pixels(tmp_path, monkeypatch, applied_corruptions):
    directory = write_shard(tmp_path / "hub/test.parquet", [10, 200], [0, 1]).parent
    images = data.load_dataset(f"{directory}@fog:2+{directory}@fog:3+{directory}", "test").images
    digests = data.hash_images(images)
    assert len(set(digests)) == 6 and not applied_corruptions
    expected_pixels = [image.open_image().tobytes() for image in images]
    monkeypatch.setenv("COMMEM_CACHE", str(tmp_path / "elsewhere"))
    unpickled_images = pickle.loads(pickle.dumps(images))
    assert (
        data.hash_images(unpickled_images)
        == digests
        == [hashlib.sha256(image.read_bytes()).hexdigest() for image in unpickled_images]
    )
    assert [image.open_image().tobytes() for image in unpickled_images] == expected_pixels and len(
        applied_corruptions
    ) == 8
    monkeypatch.setattr(corruptions, "get_library_version", lambda: "9.9")
    with pytest.raises(InputError, match=r"9\.9 is installed, but the run was planned with 1\."):
        data.hash_images(unpickled_images)


def test_run_id_depends_on_corruption_severity_and_library_version(tiny_backbones, image_directory, monkeypatch):
    monkeypatch.setattr("harness.data.digests.MIN_FILE_AGE_NS", 0)  # enables the digest cache
    runs = [
        plan_run(tiny_backbones, datasets=f"{image_directory}{suffix}")
        for suffix in ("", "@fog:1", "@fog:2", "@snow:1")
    ]
    assert plan_run(tiny_backbones, datasets=f"{image_directory}@FOG:1").id == runs[1].id
    monkeypatch.setattr(corruptions, "get_library_version", lambda: "9.9")
    runs.append(plan_run(tiny_backbones, datasets=f"{image_directory}@fog:1"))
    for get_identifier in (lambda run: run.id, lambda run: run.stream.data_hash, lambda run: run.stream.images_hash):
        assert len(set(map(get_identifier, runs))) == 5


def test_hash_images_reports_an_undecodable_original(image_directory):
    (image_directory / "dog/1.png").write_bytes(b"no image")
    with pytest.raises(InputError, match=r"1 of 6 images(.|\n)*dog/1\.png"):
        data.hash_images(data.load_dataset(f"{image_directory}@all:1", "test").images)


def test_missing_library_error_suggests_installation(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(corruptions, "LIBRARY_NAME", "not-installed")
        with pytest.raises(InputError, match=r"pip install -e '\.\[corruptions\]'"):
            corruptions.get_library_version.__wrapped__()
    monkeypatch.setitem(sys.modules, "imagecorruptions", None)
    with pytest.raises(InputError, match="cannot be imported"):
        corruptions._import_library.__wrapped__()


def test_pixel_cache_is_used_and_corrupt_entries_are_recomputed(image_directory, cache_directory, applied_corruptions):
    expected = load_pixels(f"{image_directory}@frost:5")
    assert load_pixels(f"{image_directory}@frost:5") == expected and len(applied_corruptions) == 6
    truncated_path, modified_path, *_ = cache_directory.glob("*/*")
    assert pixel_cache.ENTRY_BYTES - 4096 < truncated_path.stat().st_size <= pixel_cache.ENTRY_BYTES
    truncated_path.write_bytes(truncated_path.read_bytes()[:-9])
    modified_path.write_bytes(modified_path.read_bytes()[:500] + b"changed" + modified_path.read_bytes()[507:])
    assert load_pixels(f"{image_directory}@frost:5") == load_pixels(f"{image_directory}@frost:5") == expected
    assert len(applied_corruptions) == 8


def test_pixel_cache_respects_size_limit_and_free_disk_space(cache_directory, monkeypatch):
    def write_entries(*keys):
        for key in keys:
            pixel_cache.write_image(f"{key:064}", Image.new("RGB", corruptions.CORRUPTION_SIZE))
        return sorted(int(path.stem) for path in cache_directory.glob("00/*.pixels"))

    monkeypatch.setenv("COMMEM_CACHE_GB", "0.8")  # two entries per subdirectory
    assert write_entries(1, 2, 3) == [1, 2]
    (cache_directory / "00/notes.txt").write_text("mine")
    for name in ("notes.txt", f"{2:064}.pixels"):
        os.utime(cache_directory / "00" / name, (0, 0))
    assert write_entries(3, 4) == [1, 3]
    monkeypatch.setenv("COMMEM_CACHE_GB", "0")
    assert write_entries(5) == [] and (cache_directory / "00/notes.txt").exists()
    monkeypatch.delenv("COMMEM_CACHE_GB")
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(total=10**12, free=10**9))
    assert write_entries(6) == []


def test_corruption_suffix_is_parsed_after_names_and_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a", "a@fog:3", "me@home/b+c", "ood@x"):
        write_image_tree(tmp_path / name, "cat/1.png", "dog/1.png")
    assert data.expand_specs([" EuroSAT @ Gaussian-Noise : 3", "a/@ALL:5+digits", "ood@x"]) == [
        "eurosat@gaussian_noise:3",
        f"{tmp_path}/a@all:5+digits",
        f"{tmp_path}/ood@x",
    ]
    assert data.expand_specs(["cross@fog:1"]) == [f"{name}@fog:1" for name in data.expand_specs(["cross"])]
    dataset = data.load_dataset("a@fog:3+me@home/b+c+me@home/b+c@snow:1+a@fog:3@fog:2", "test")
    assert dataset.part_names == ("a@fog:3", "b+c", "b+c@snow:1", "a@fog:3@fog:2")
    assert [image.open_image().width for image in dataset.images[::2]] == [4, 4, 224, 224]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("digits@fog", "severity from 1 to 5, as in @fog:5"),
        ("digits@all:0", "severity from 1 to 5"),
        ("digits@fog:6+digits", "severity from 1 to 5"),
        ("digits@fog:2.5", "severity from 1 to 5"),
        ("digits@gausian_noise:3", "closest is 'gaussian_noise'"),
        ("digits@", "no corruption ''; choose from all, gaussian_noise"),
        ("digts@fog:3", "closest is 'digits'"),
        ("digits@fog:3@snow:1", "two corruptions"),
        ("/no/such@fog:3", "/no/such does not exist"),
        ("/no/me@home/photos", "/no/me@home/photos does not exist"),
        ("digits+cross@fog:3", "is a group"),
    ],
)
def test_invalid_corruption_specs_are_rejected(spec, message):
    with pytest.raises(InputError, match=message):
        data.expand_specs([spec])


def test_corrupted_dataset_uses_the_published_settings_of_its_base(tiny_backbones, tmp_path):
    directory = create_image_dataset(tmp_path / "eurosat", images_per_class=1)
    clean_run, corrupted_run = (plan_run(tiny_backbones, datasets=f"{directory}{suffix}") for suffix in ("", "@all:1"))
    assert corrupted_run.config == clean_run.config != plan_run(tiny_backbones, limit=1).config
    assert corrupted_run.changed_settings == {}


def test_selection_treats_a_corrupted_image_as_its_original(tiny_backbones, tmp_path):
    directory = tmp_path / "photos"
    create_image_dataset(directory / "test", images_per_class=2)
    create_image_dataset(directory / "val", images_per_class=2, seed=1)
    (directory / "val/cat/copy.png").write_bytes((directory / "test/cat/0.png").read_bytes())

    def build_scope(**options):
        space = {"search": {"alpha": {"uniform": [0, 1]}}, "orders": 1, "confirm_orders": 1}
        return build_experiment(space, methods="tda", backbones=tiny_backbones["vit"], **options).scopes[0]

    fog_spec, snow_spec = f"{directory}@fog:1", f"{directory}@snow:2"
    val_scope = build_scope(datasets=fog_spec)
    assert val_scope.selections == {fog_spec: "val"}
    assert "cat/copy.png" not in val_scope.search_streams[0][0].image_names
    transfer_options = {"datasets": [snow_spec, directory], "tune_on": fog_spec}
    assert build_scope(**transfer_options).selections[snow_spec] == "transfer:photos@fog:1"
    assert set(build_scope(**transfer_options, split="test").selections.values()) == {"oracle"}
    assert build_scope(datasets=snow_spec, tune_on=directory, split="test").selections == {snow_spec: "oracle"}

    all_corruptions = f"{directory}/test@all:1"
    holdout_scope = build_scope(datasets=all_corruptions, limit_each=3)
    assert holdout_scope.selections == {all_corruptions: "holdout"}
    assert not set(holdout_scope.search_streams[0][0].image_names) & set(
        holdout_scope.test_streams[all_corruptions][0].image_names
    )
    stage_streams = (
        holdout_scope.search_streams[0],
        holdout_scope.confirm_streams[0],
        holdout_scope.test_streams[all_corruptions],
    )
    assert [len(streams[0]) for streams in stage_streams] == [15, 45, 45]


def test_evaluate_runs_all_corruptions_and_writes_a_report(run_in_process, tmp_path, applied_corruptions):
    directory = write_shard(tmp_path / "clothing/test.parquet", range(0, 200, 5), [0, 1] * 20).parent
    output_directory = run_in_process(
        "evaluate", "--methods zeroshot,tda --limit-each 2 --datasets", tmp_path / f"{directory.name}@all:3"
    )
    runs = read_runs(output_directory)
    assert (
        runs[["dataset", "status", "n_samples", "n_total"]].values.tolist() == [["clothing@all:3", "ok", 30, 600]] * 2
    )
    assert tuple(json.loads(runs["part_top1"][0])) == STANDARD_CORRUPTIONS
    assert len(applied_corruptions) == 30
    assert "elastic_transform" in (output_directory / "report.html").read_text()
