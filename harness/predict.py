"""Classify unlabeled images while adapting to them, and write the predictions to a CSV or Parquet table.

If the command is interrupted, repeat it to resume.
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from commem.defaults import DEFAULT_BACKBONE, DEFAULT_TEMPLATES
from commem.errors import InputError
from commem.settings import PRECISIONS
from harness.cli import command, options

if TYPE_CHECKING:
    from PIL import Image

    from commem.classifier import Classifier, Prediction
    from harness.cli.predict_state import PredictState
    from harness.data import ImageRef

CHECKPOINT_INTERVAL_SECONDS = 30  # the maximum work lost if the process is killed


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m harness.predict", description=__doc__, allow_abbrev=False)
    parser.add_argument("images", help="a directory of images, one image, or a list of paths")
    parser.add_argument("--classes", metavar="FILE", help="class names, one per line")
    parser.add_argument("--out", default="predictions.csv", metavar="FILE", help=".csv (default) or .parquet")
    parser.add_argument("--save", metavar="FILE", help="the output path of the adapted classifier")
    parser.add_argument("--load", metavar="FILE", help="resume from a saved classifier")
    parser.add_argument("--method", help="a built-in method, or module:Class (default: commem_plus)")
    parser.add_argument("--backbone", "--backbones", help=f"default: {DEFAULT_BACKBONE}")
    parser.add_argument("--prompts", help="templates (default), photo, or a file of templates or of sentences")
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="override a setting; repeatable"
    )
    parser.add_argument(
        "--order",
        choices=("shuffled", "file"),
        default="shuffled",
        help="shuffled (default) adapts to all images and then reclassifies them; file predicts online",
    )
    parser.add_argument("--seed", type=int, default=0, help="the seed of the order and of any random views")
    parser.add_argument("--device", help="cpu or cuda (default: cuda if available)")
    parser.add_argument("--precision", choices=PRECISIONS, help="default: float16 on CUDA, float32 on a CPU")
    arguments = parser.parse_args(argv)

    if Path(arguments.out).suffix.lower() not in (".csv", ".parquet"):
        raise InputError(f"--out must end in .csv or .parquet, not '{arguments.out}'.")
    if not arguments.classes and not arguments.load:
        raise InputError("pass --classes FILE with one class name per line, or --load FILE with a saved classifier.")
    if arguments.load and (arguments.set or arguments.prompts or arguments.precision):
        raise InputError("a saved classifier stores its settings; omit --set, --prompts and --precision with --load.")
    if arguments.seed < 0:
        raise InputError(f"--seed must be 0 or more, not {arguments.seed}.")
    for name in ("classes", "out", "save", "load"):
        setattr(arguments, name, Path(value).expanduser() if (value := getattr(arguments, name)) else None)
    arguments.progress_path = Path(f"{arguments.out}.progress")  # the classifier checkpoint, until completion
    arguments.record_path = arguments.out.with_name(f".{arguments.out.name}.record")
    input_names = (arguments.images, arguments.classes, arguments.prompts)
    used_paths = [Path(name).expanduser().resolve() for name in input_names if name]
    for path in filter(None, (arguments.save, arguments.out, arguments.progress_path, arguments.record_path)):
        if path.resolve() in used_paths or (path.exists() and not path.is_file()):
            raise InputError(f"{path} is a directory, or another file of this command; choose a different path.")
        # --load is added after the first path, because only --save may equal it.
        used_paths += [other_path.resolve() for other_path in (path, arguments.load) if other_path]
        path.parent.mkdir(parents=True, exist_ok=True)
    return arguments


def prepare_prediction(arguments: argparse.Namespace) -> tuple["PredictState", Callable[[], "Classifier"]]:
    """Returns the command's resumable state, and a function that builds its classifier."""
    import numpy as np

    from commem.clip import devices, weights
    from harness import data, methods

    images = data.load_unlabeled_images(arguments.images)
    classes = data.read_classes(arguments.classes, images) if arguments.classes else []
    settings = options.parse_settings(arguments.set)
    method_spec = methods.resolve_method(arguments.method or "commem_plus")
    method_spec.cls.check_config(method_spec.Config.create_for_dataset("", settings))
    if arguments.save and method_spec.cls.state is None:
        raise InputError(f"{method_spec.name} cannot be saved, since it does not declare its `state`; omit --save.")
    dataset = data.Dataset("images", "test", tuple(classes), DEFAULT_TEMPLATES, (), np.empty(0), (), np.empty(0))
    sentences = data.build_class_prompts(dataset, arguments.prompts or "templates")
    resolved_weights = None if arguments.load else weights.resolve_weights(arguments.backbone or DEFAULT_BACKBONE)
    weights_hash = resolved_weights.compute_hash(data.hash_file) if resolved_weights else None

    from commem.classifier import Classifier, can_review, read_metadata, resolve_saved_method
    from commem.clip.backbone import Backbone
    from harness.cli.predict_state import PredictState

    is_cuda = devices.choose_device(arguments.device).type == "cuda"
    precision = arguments.precision or devices.get_default_precision(is_cuda)
    # The options that determine the predictions. The keys are stored in the record.
    identity = {"classes": classes, "prompts": sentences, "settings": settings, "precision": precision}
    if arguments.load:
        metadata = read_metadata(arguments.load)
        saved_method, _ = resolve_saved_method(arguments.load, arguments.method and method_spec.cls)
        method_spec = methods.register_method(saved_method)
        if classes and list(classes) != metadata["classes"]:
            raise InputError(f"the classes in {arguments.load} differ from {arguments.classes}; omit --classes.")
        if arguments.backbone:
            resolved_weights = weights.resolve_saved_weights(
                metadata["backbone"], metadata["weights"], arguments.backbone
            )
            weights_hash = resolved_weights.compute_hash(data.hash_file)
        identity, weights_hash, precision = {}, weights_hash or metadata["weights"], metadata["precision"]
    identity |= {
        "backbone": weights_hash,
        "seed": arguments.seed,
        "order": arguments.order,
        "method": method_spec.name,
        "version": method_spec.version,
    }

    try:
        state = PredictState(arguments, identity, images, can_review(method_spec.cls))
    except InputError as original_error:
        if arguments.precision or arguments.load or not arguments.record_path.exists():
            raise
        # A run started on the other device type resumes in that device's default precision.
        identity["precision"] = precision = devices.get_default_precision(not is_cuda)
        try:
            state = PredictState(arguments, identity, images, can_review(method_spec.cls))
        except InputError:
            raise original_error from None

    def build_classifier() -> Classifier:
        backbone_weights = resolved_weights or weights.resolve_saved_weights(metadata["backbone"], metadata["weights"])
        backbone = Backbone(backbone_weights, arguments.device, precision)
        if state.initial_classifier_path:
            return Classifier.load(state.initial_classifier_path, backbone, method=method_spec.cls)
        return Classifier(classes, backbone, settings, method=method_spec.cls, prompts=sentences, seed=arguments.seed)

    return state, build_classifier


def classify_images(state: "PredictState", classifier: "Classifier") -> None:
    """Classifies the pending images, and writes a checkpoint on any error or interrupt."""
    images, completed_count = state.list_pending_images(), len(state.record.rows)
    if completed_count and images:
        print(f"Resuming after {completed_count:,} of {completed_count + len(images):,} images.", flush=True)
    next_checkpoint_time = time.monotonic() + CHECKPOINT_INTERVAL_SECONDS

    def save_checkpoint_if_due() -> None:
        nonlocal next_checkpoint_time
        if time.monotonic() >= next_checkpoint_time:
            state.save_checkpoint(classifier)
            next_checkpoint_time = time.monotonic() + CHECKPOINT_INTERVAL_SECONDS

    try:
        predictions = _predict_with_progress("Adapting", classifier.predict_all, images)
        for step, (image, prediction) in enumerate(zip(images, predictions, strict=True), classifier.seen):
            state.add_prediction(image, prediction, step)
            if classifier.seen == step + 1:  # at a batch boundary
                save_checkpoint_if_due()
        if images := state.list_images_to_review():
            for prediction in _predict_with_progress("Reclassifying", classifier.review, images):
                state.replace_prediction(prediction)
                save_checkpoint_if_due()
        state.write_final_outputs(classifier)
    except BaseException:
        state.save_checkpoint(classifier)
        raise


def _predict_with_progress(
    title: str, predict: Callable[..., Iterable["Prediction"]], images: list["ImageRef"]
) -> Iterable["Prediction"]:
    from rich.console import Console
    from rich.progress import track

    predictions, is_hidden = predict(map(_open_image, images)), not (images and sys.stderr.isatty())
    return track(predictions, title, len(images), console=Console(stderr=True), disable=is_hidden)


def _open_image(image: "ImageRef") -> "Image.Image":
    try:
        return image.open_image()
    except Exception as error:  # Pillow's decoders raise many exception types
        raise OSError(f"{image.printable_name} can no longer be read ({error}); restore or remove it.") from error


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse_arguments(argv)
    state, build_classifier = prepare_prediction(arguments)

    from commem.classifier import read_metadata

    def describe_output() -> str:
        return f"{state.written_row_count:,} of {len(state.record.images):,} predictions are in {arguments.out}"

    try:
        if state.is_complete:
            state.write_final_outputs(None)
        else:
            classify_images(state, build_classifier())
    except KeyboardInterrupt:
        raise KeyboardInterrupt(f"{describe_output()}; repeat the command to resume.") from None
    except OSError as error:
        raise OSError(f"{error} {describe_output()}; repeat the command to resume.") from error
    except FloatingPointError as error:
        raise OSError(f"{error} {describe_output()}; rerun with a different --out.") from error
    print(f"{state.written_row_count:,} predictions are {'already ' * state.is_complete}in {arguments.out}")
    if arguments.save:
        print(f"The classifier has seen {read_metadata(arguments.save)['seen']:,} images, and is in {arguments.save}")
    return command.EXIT_SUCCESS


if __name__ == "__main__":
    command.run_main(main)
