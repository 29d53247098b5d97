"""Generate the image variations that DiffTPT reads. A rerun generates only the missing variations."""

import argparse
import itertools
import json
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from commem.atomic import write_atomically
from commem.clip.devices import choose_device
from commem.errors import InputError
from commem.methods.difftpt import DiffTPTConfig
from harness.cli import command
from harness.data import ImageRef, expand_specs, hash_images, load_dataset, order_stream, stress_streams, variations
from harness.data.streams import parse_order
from harness.data.text import read_json
from harness.environment import resolve_data_root

DEFAULT_MODEL, DEFAULT_REVISION = "lambdalabs/sd-image-variations-diffusers", "v2.0"
OPTIONS_FILENAME = "generator.json"
JPEG_QUALITY = 95


class VariationGenerator:
    """Stable Diffusion conditioned on an image. A variation's noise depends on the seed, its image and its index."""

    def __init__(self, model: str, steps: int, guidance: float, noise_seed: int, device: str | None) -> None:
        try:
            import transformers  # noqa: F401
            from diffusers import StableDiffusionImageVariationPipeline
        except ImportError as error:
            raise InputError("the difftpt extra is required; install it with `pip install '.[difftpt]'`.") from error
        torch_device = choose_device(device)
        revision = DEFAULT_REVISION if model == DEFAULT_MODEL else None
        try:
            self.pipeline = StableDiffusionImageVariationPipeline.from_pretrained(model, revision=revision).to(
                torch_device
            )
        except (OSError, ValueError) as error:
            raise InputError(
                f"could not load {model} ({str(error).splitlines()[0]}). Set --model to the directory of an image "
                "variation pipeline saved by diffusers."
            ) from error
        self.pipeline.set_progress_bar_config(disable=True)
        self.steps, self.guidance, self.seed = steps, guidance, noise_seed

    def __call__(self, image: Image.Image, image_hash: str, indices: Sequence[int]) -> list[Image.Image]:
        import torch
        from torchvision.transforms import functional as F

        image_size, processor = self.pipeline.image_encoder.config.image_size, self.pipeline.feature_extractor
        pixels = F.resize(F.to_tensor(image), [image_size, image_size], F.InterpolationMode.BICUBIC, antialias=False)
        seeds = [
            int(np.random.default_rng([self.seed, int(image_hash, 16), index]).integers(2**63)) for index in indices
        ]
        return self.pipeline(
            F.normalize(pixels, processor.image_mean, processor.image_std)[None],
            num_inference_steps=self.steps,
            guidance_scale=self.guidance,
            num_images_per_prompt=len(indices),
            generator=[torch.Generator().manual_seed(seed) for seed in seeds],
        ).images


def main(arguments: Sequence[str] | None = None) -> int:
    options = _build_parser().parse_args(arguments)
    for name, minimum in (("count", 1), ("steps", 1), ("batch", 1), ("guidance", 0), ("noise_seed", 0)):
        if not minimum <= getattr(options, name) < math.inf:
            raise InputError(f"--{name.replace('_', '-')} must be at least {minimum}, got {getattr(options, name)}.")
    output_directory = options.out.expanduser().absolute()
    options_path = output_directory / OPTIONS_FILENAME
    generator_options = {name: getattr(options, name) for name in ("model", "steps", "guidance", "noise_seed")}
    if Path(options.model).expanduser().is_dir():
        generator_options["model"] = str(Path(options.model).expanduser().resolve())
    if output_directory.exists() and not output_directory.is_dir():
        raise InputError(f"--out {output_directory} is a file; specify a directory.")
    if options_path.exists() and (stored_options := read_json(options_path)) != generator_options:
        if not isinstance(stored_options, dict) or stored_options.keys() != generator_options.keys():
            raise InputError(f"{options_path} was not written by this command; choose another --out.")
        raise InputError(
            f"{output_directory} contains variations generated with {json.dumps(stored_options)}; use those options "
            "or another --out."
        )

    images = _collect_stream_images(options)
    missing_indices = {
        image_hash: missing
        for image_hash in images
        if (missing := variations.find_missing_variations(output_directory, image_hash, options.count))
    }
    print(f"{len(missing_indices):,} of {len(images):,} images lack variations.", flush=True)
    if missing_indices:
        generator = VariationGenerator(**generator_options, device=options.device)
        with write_atomically(options_path) as temp_path:
            temp_path.write_text(json.dumps(generator_options, indent=2), encoding="utf-8")
        for position, (image_hash, missing) in enumerate(missing_indices.items(), 1):
            for indices in itertools.batched(missing, options.batch):
                batch = generator(images[image_hash].open_image(), image_hash, indices)
                for index, variation in zip(indices, batch, strict=True):
                    path = output_directory / variations.get_variation_path(image_hash, index)
                    with write_atomically(path) as temp_path:
                        variation.save(temp_path, "JPEG", quality=JPEG_QUALITY)
            print(f"{position:,}/{len(missing_indices):,} {images[image_hash].name}", flush=True)
    print(f"Evaluate with --methods difftpt --set variations={output_directory} --set generated={options.count}")
    return command.EXIT_SUCCESS


def _collect_stream_images(options: argparse.Namespace) -> dict[str, ImageRef]:
    """Returns the images of every stream that `options` describe, keyed by image hash."""
    try:
        seeds = [int(seed) for seed in options.seeds.split(",")]
    except ValueError:
        raise InputError(f"--seeds must be integers, as in 0,1,2, got '{options.seeds}'.") from None
    images, order = dict[str, ImageRef](), parse_order(options.order)
    for spec in expand_specs([options.datasets] if Path(options.datasets).exists() else options.datasets.split(",")):
        dataset, unlisted = stress_streams.select_stress_subset(
            load_dataset(spec, options.split, options.data_root, options.classes), order
        )
        for seed in seeds:
            stream = order_stream(dataset, order, seed, options.limit, [options.limit_each] * len(dataset.part_names))
            _, stream_images, _ = stress_streams.apply_stress_order(stream, order, unlisted, seed)
            images.update(zip(hash_images(stream_images), stream_images, strict=True))
    return images


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m harness.generate", description=__doc__)
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="the output directory")
    add = parser.add_argument_group("the streams to cover, as given to harness.evaluate").add_argument
    add("--datasets", default="digits", metavar="A,B", help="default: digits")
    add("--split", default="test", help="default: test")
    add("--seeds", default="0", metavar="0,1,2", help="default: 0")
    add("--order", default="shuffled", help="default: shuffled")
    add("--limit", type=int, metavar="N", help="the first N images of each stream")
    add("--limit-each", type=int, metavar="N", help="the first N images of each part of a continual stream")
    add("--classes", type=Path, metavar="FILE", help="class names for a custom dataset")
    add("--data-root", type=Path, default=resolve_data_root(None), metavar="DIR", help="default: COMMEM_DATA")
    add = parser.add_argument_group("the generator").add_argument
    add("--count", type=int, default=DiffTPTConfig.generated, help="variations per image (default: %(default)s)")
    add("--model", default=DEFAULT_MODEL, metavar="NAME|DIR", help=f"default: %(default)s, revision {DEFAULT_REVISION}")
    add("--steps", type=int, default=50, help="denoising steps (default: 50)")
    add("--guidance", type=float, default=3.0, help="the guidance scale (default: 3)")
    add("--noise-seed", type=int, default=0, help="default: 0")
    add("--batch", type=int, default=8, help="variations per batch (default: 8)")
    add("--device", help="default: CUDA when present")
    return parser


if __name__ == "__main__":
    command.run_main(main)
