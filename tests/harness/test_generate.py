import sys
from pathlib import Path

import pytest
import torch

from commem import InputError
from harness import generate
from harness.data import hash_images, load_dataset, order_stream, variations
from tests.support.commands import read_runs


@pytest.fixture(scope="module")
def pipeline_directory(tmp_path_factory):
    """The directory of a tiny random image variation pipeline."""
    diffusers, transformers = pytest.importorskip("diffusers"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    size_options = {"block_out_channels": (8,), "layers_per_block": 1, "norm_num_groups": 4, "sample_size": 8}
    block_options = {"down_block_types": ("CrossAttnDownBlock2D",), "up_block_types": ("CrossAttnUpBlock2D",)}
    vision_options = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    directory = tmp_path_factory.mktemp("pipeline")
    diffusers.StableDiffusionImageVariationPipeline(
        vae=diffusers.AutoencoderKL(**size_options),
        image_encoder=transformers.CLIPVisionModelWithProjection(
            transformers.CLIPVisionConfig(**vision_options, projection_dim=8, image_size=16, patch_size=8)
        ),
        unet=diffusers.UNet2DConditionModel(
            **size_options, **block_options, cross_attention_dim=8, attention_head_dim=2
        ),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=transformers.CLIPImageProcessor(),
        requires_safety_checker=False,
    ).save_pretrained(directory)
    return str(directory)


def run_generate(pipeline_directory, output_directory, *options):
    common_options = ["--limit", "2", "--count", "3", "--steps", "2", "--device", "cpu"]
    assert (
        generate.main(["--model", pipeline_directory, "--out", str(output_directory), *common_options, *options]) == 0
    )


def find_stream_variations(directory, seed=0, variation_count=3):
    stream = order_stream(load_dataset("digits", "test"), "shuffled", seed, 2)
    return variations.find_variations(str(directory), stream, hash_images(stream.images), variation_count)


def read_variation_bytes(directory):
    return [image.read_bytes() for images in find_stream_variations(directory) for image in images]


def test_generates_only_for_the_requested_streams(pipeline_directory, tmp_path):
    run_generate(pipeline_directory, tmp_path, "--seeds", "0,1")
    assert len(list(tmp_path.rglob("*.jpg"))) == 2 * 2 * 3
    assert [[image.open_image().size for image in images] for images in find_stream_variations(tmp_path, seed=1)] == [
        [(8, 8)] * 3
    ] * 2
    assert len(set(read_variation_bytes(tmp_path))) == 6
    for seed, variation_count in ((2, 3), (0, 4)):
        with pytest.raises(
            InputError, match=rf"2 of the 2 digits images.*harness\.generate.*--count {variation_count}"
        ):
            find_stream_variations(tmp_path, seed, variation_count)


@pytest.mark.parametrize("order", ["few-classes", "blank", "unlisted", "inverted"])
def test_generates_for_the_images_of_a_stress_order(
    pipeline_directory, tmp_path, run_in_process, disable_report, order
):
    run_generate(pipeline_directory, tmp_path / "variations", "--order", order, "--limit", "3", "--count", "1")
    options = f"--methods difftpt --order {order} --limit 3 --set generated=1 --set views=2"
    output_directory = run_in_process("evaluate", options, f"--set variations={tmp_path / 'variations'}")
    assert read_runs(output_directory)[["status", "n_samples"]].values.tolist() == [["ok", 3]]


def test_resumes_with_the_same_images(pipeline_directory, tmp_path):
    run_generate(pipeline_directory, tmp_path / "a", "--batch", "1")
    expected = read_variation_bytes(tmp_path / "a")
    retained_path, deleted_path = (Path(image.path) for image in find_stream_variations(tmp_path / "a")[1][:2])
    deleted_path.unlink()
    mtime_ns = retained_path.stat().st_mtime_ns
    run_generate(pipeline_directory, tmp_path / "a")
    assert read_variation_bytes(tmp_path / "a") == expected
    assert retained_path.stat().st_mtime_ns == mtime_ns

    run_generate(pipeline_directory, tmp_path / "b", "--noise-seed", "1")
    assert not set(read_variation_bytes(tmp_path / "b")) & set(expected)
    with pytest.raises(InputError, match="another --out"):
        run_generate(pipeline_directory, tmp_path / "a", "--noise-seed", "1")


def test_directory_without_pipeline_is_rejected(pipeline_directory, tmp_path):
    with pytest.raises(InputError, match="could not load"):
        run_generate(str(tmp_path), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_invalid_input_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    for options, message in [(["--seeds", "a"], "must be integers"), (["--count", "0"], "at least 1"), ([], "extra")]:
        with pytest.raises(InputError, match=message):
            run_generate(str(tmp_path), tmp_path / "out", *options)
    with pytest.raises(InputError, match=r"python -m harness\.generate.*--set variations=DIR"):
        find_stream_variations("")


def test_foreign_files_are_not_overwritten(tmp_path):
    (foreign_path := tmp_path / generate.OPTIONS_FILENAME).write_text('{"other": 1}')
    for output_directory, message in [(tmp_path, "not written by this command"), (foreign_path, "is a file")]:
        with pytest.raises(InputError, match=message):
            run_generate("unused", output_directory)
    assert foreign_path.read_text() == '{"other": 1}'
