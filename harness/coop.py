"""Train CoOp's context on a few labeled images per class."""

import argparse
import contextlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from commem.clip.architectures import describe_architecture
from commem.errors import InputError
from commem.lazy import Tensor, torch
from commem.methods import coop_checkpoint
from commem.methods.coop import build_placeholder_prompts
from commem.methods.prompts import LearnablePrompts
from commem.settings import Settings
from harness.cli import command
from harness.data import Dataset, ImageRef, hash_images, hash_original_images, list_splits, load_dataset
from harness.environment import resolve_data_root

if TYPE_CHECKING:
    from commem.clip.backbone import Backbone

# The hyperparameters of the official implementation.
BATCH_SIZE, WARMUP_LR, MOMENTUM, WEIGHT_DECAY, INITIAL_STD = 32, 1e-5, 0.9, 5e-4, 0.02


def sample_few_shot_dataset(
    spec: str, split: str | None, data_root: Path | None, classes_path: Path | None, shots: int, seed: int
) -> Dataset:
    """Returns up to `shots` random images per class, excluding duplicates of images in the test split."""
    dataset = (
        load_dataset(spec, split, data_root, classes_path)
        if split
        else _load_training_split(spec, data_root, classes_path)
    )
    test_hashes: set[str] = set()
    if dataset.split != "test":
        with contextlib.suppress(InputError):  # the dataset may have no test split
            test_hashes = set(hash_images(load_dataset(spec, "test", data_root, classes_path).images))
    rng = np.random.default_rng(seed)
    indices: list[int] = []
    for label in range(len(dataset.classes)):
        candidates, selected = rng.permutation(np.flatnonzero(dataset.labels == label)), list[int]()
        while len(candidates) and len(selected) < shots:
            batch, candidates = np.split(candidates, [shots - len(selected)])
            hashes = hash_images(dataset.select_samples(batch).images)
            selected += [
                index for index, image_hash in zip(batch, hashes, strict=True) if image_hash not in test_hashes
            ]
        indices += selected
    if not indices:
        raise InputError(f"every {dataset.split} image of {dataset.name} is also in its test split; use other images.")
    return dataset.select_samples(indices)


def _load_training_split(spec: str, data_root: Path | None, classes_path: Path | None) -> Dataset:
    for split in ("train", "val"):
        if split in list_splits(spec, data_root):
            dataset = load_dataset(spec, split, data_root, classes_path)
            if any(map(_is_present, dataset.images)):
                return dataset
    raise InputError(
        f"{spec} has no train or val images. Set --dataset to a directory of labeled images that you will not "
        "evaluate on; a directory without splits also needs --split test."
    )


def _is_present(image: ImageRef) -> bool:
    cache_key = image.get_cache_key()
    return cache_key is None or Path(cache_key[0]).exists()


def train_context(
    backbone: "Backbone", prompts: LearnablePrompts, dataset: Dataset, epochs: int, lr: float, seed: int
) -> Iterator[tuple[Tensor, float]]:
    """Runs SGD on the cross-entropy of one random crop per image. Yields each epoch's context and mean loss."""
    tau, settings = backbone.weights.read_temperature(), Settings(views=2)
    rng = np.random.default_rng(seed)
    initial_values = rng.normal(0, INITIAL_STD, (1, *prompts.initial_context.shape))
    vectors = torch.from_numpy(initial_values).to(prompts.initial_context)
    optimizer = torch.optim.SGD([vectors], lr, MOMENTUM, weight_decay=WEIGHT_DECAY)
    batch_size = min(BATCH_SIZE, len(dataset))
    batch_count = len(dataset) // batch_size  # drops the last partial batch, whose gradient would be noisy
    for epoch in range(epochs):
        is_warmup = epoch == 0 and epochs > 1
        optimizer.param_groups[0]["lr"] = WARMUP_LR if is_warmup else lr * (1 + math.cos(math.pi * epoch / epochs)) / 2
        total_loss = 0.0
        for indices in rng.permutation(len(dataset))[: batch_count * batch_size].reshape(batch_count, batch_size):
            images = [
                backbone.preprocess.prepare_image(dataset.images[index].open_image(), settings) for index in indices
            ]
            pixels = backbone.preprocess.make_views(images, settings, int(rng.integers(2**31)), backbone.device)[:, 1]
            labels = torch.from_numpy(dataset.labels[indices]).to(backbone.device)
            with torch.enable_grad():
                text_features = prompts.encode_contexts(vectors).requires_grad_()
                logits = backbone.encode_images(pixels) @ text_features[0].T / tau
                loss = torch.nn.functional.cross_entropy(logits, labels)
                vectors.grad = prompts.backprop_to_contexts(vectors, torch.autograd.grad(loss, text_features)[0])
            optimizer.step()
            total_loss += loss.item()
        if not vectors.isfinite().all():
            raise InputError(f"the context diverged in epoch {epoch + 1}; lower --lr.")
        yield vectors[0].clone(), total_loss / batch_count


def main(arguments: Sequence[str] | None = None) -> int:
    options = _build_parser().parse_args(arguments)
    for name in ("shots", "epochs", "length", "lr"):
        if not 0 < getattr(options, name) < math.inf:
            raise InputError(f"--{name} must be finite and greater than 0, got {getattr(options, name)}.")
    if options.seed < 0:
        raise InputError(f"--seed must be at least 0, got {options.seed}.")
    output_path = options.out.expanduser()
    if output_path.is_dir():
        raise InputError(
            f"--out {output_path} is a directory; specify a file, such as {output_path / 'context.safetensors'}."
        )
    output_path.parent.mkdir(parents=True, exist_ok=True)
    dataset = sample_few_shot_dataset(
        options.dataset, options.split, options.data_root, options.classes, options.shots, options.seed
    )

    from commem.clip.backbone import Backbone

    coop_checkpoint.check_replaceable(output_path)
    backbone = Backbone(options.backbone, options.device)
    prompts = build_placeholder_prompts(backbone.text, dataset.classes, options.length)
    architecture = describe_architecture(backbone.weights.architecture)
    print(f"The backbone is {backbone.weights.name} ({architecture}).")
    print(f"Training on {len(dataset):,} images of the {dataset.split} split of {dataset.name}.")
    if short_class_count := int((np.bincount(dataset.labels, minlength=len(dataset.classes)) < options.shots).sum()):
        print(f"note: {short_class_count} of {len(dataset.classes)} classes have fewer than {options.shots} images.")
    context = coop_checkpoint.CoOpContext(
        prompts.initial_context, prompts.start_embedding, hash_original_images(dataset.images)
    )
    for epoch, (vectors, loss) in enumerate(
        train_context(backbone, prompts, dataset, options.epochs, options.lr, options.seed)
    ):
        context = context._replace(vectors=vectors)
        print(f"epoch {epoch + 1}/{options.epochs}: loss {loss:.3f}", flush=True)

    metadata = {name: str(getattr(options, name)) for name in ("shots", "epochs", "lr", "seed")}
    metadata.update(
        dataset=dataset.name, split=dataset.split, backbone=backbone.weights.name, architecture=architecture
    )
    coop_checkpoint.write_context(context, output_path, metadata)
    print(f"Evaluate it with --methods coop --set context={output_path}")
    return command.EXIT_SUCCESS


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m harness.coop", description=__doc__)
    add = parser.add_argument
    add("--dataset", required=True, metavar="NAME|PATH")
    add("--out", required=True, type=Path, metavar="FILE", help="the checkpoint to write, as safetensors")
    add("--shots", type=int, default=16, help="images per class (default: 16)")
    add("--split", help="default: train, or val when there are no train images")
    add("--length", type=int, default=4, help="vectors in the context (default: 4)")
    add("--epochs", type=int, default=50, help="default: 50")
    add("--lr", type=float, default=2e-3, help="default: 0.002")
    add("--seed", type=int, default=0, help="seeds the image sample, the crops and the initial context")
    add("--backbone", default="RN50", help="default: RN50")
    add("--classes", type=Path, metavar="FILE", help="class names for a custom dataset")
    add("--data-root", type=Path, default=resolve_data_root(None), metavar="DIR", help="default: COMMEM_DATA")
    add("--device", help="default: CUDA when present")
    return parser


if __name__ == "__main__":
    command.run_main(main)
