"""The Python interface, which the commands call. docs/python-sweeps.md describes it."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from commem.errors import InputError, make_unknown_name_error
from harness.distributed import target_devices
from harness.execution.resources import Resources
from harness.experiment.builder import build_experiment
from harness.experiment.space import ALIASES, Space
from harness.runs import Run

if TYPE_CHECKING:
    from harness.store.results import Results

PathOrUri = str | os.PathLike[str]


def run(
    space: PathOrUri | Mapping[str, Any] | None = None,
    *,
    out: PathOrUri | None = None,
    dry_run: bool = False,
    callbacks: Iterable[Any] = (),
    **options: Any,
) -> "Results":
    """Runs a sweep, a search or a comparison of methods, writes its report to `out`, and returns its results.

    `space` is the name of a built-in search space, a YAML file, or a dict with such a file's keys. If it is None, the
    methods are compared, as in `harness.evaluate`. `options` are those of the commands, as in `datasets=["eurosat"],
    set={"lr_n": 0}`. `callbacks` are Ray Tune's.

    Runs that are already stored in `out` are not repeated. Invalid input raises `commem.InputError`. A failed run does
    not raise, and is listed in the result's `failed`.
    """
    valid_names = (*Space.model_fields, *ALIASES, *Resources.model_fields, "config", "data_root", "out", "callbacks")
    for name in options.keys() - set(valid_names):
        raise make_unknown_name_error("option", name, valid_names)
    resources = Resources.parse_input({name: options.pop(name) for name in Resources.model_fields if name in options})
    if (callbacks := list(callbacks)) and resources.no_ray:
        raise InputError("callbacks require Ray Tune, so they cannot be combined with no_ray=True.")
    if resources.gpu_memory and not dry_run:
        raise InputError("--gpu-memory requires --dry-run; a real run is planned from the free memory of its GPUs.")
    detect_device_type = functools.partial(target_devices.detect_device_type, resources)
    count_devices = functools.partial(target_devices.count_devices, resources)
    experiment = build_experiment(space, detect_device_type, bool(resources.gpu_memory), count_devices, **options)

    from harness.session import Session

    session = Session(experiment, out, resources)
    return session.dry_run() if dry_run else session.run_experiment(callbacks)


def load(folder: PathOrUri) -> "Results":
    """Returns the results in `folder`, a directory or an object store URI, as `run` does. Writes no files."""
    from harness.store import Results, ResultsDirectory, StoreReader

    return Results(StoreReader(ResultsDirectory(os.fspath(folder))).require_runs())


def trainable(*, out: PathOrUri | None = None, device: str | None = None, **options: Any) -> type:
    """Returns the `tune.Trainable` that sweeps use, for use in a custom `tune.Tuner`. Each trial is one run.

    `options` are those of `run`, and must describe one stream. A trial's config holds settings, and may hold options
    such as `seed`. At least 8 times per stream, a trial reports the number of images `seen` and its `top1` on them.
    If `out` is given, finished runs are also stored in that directory.

    Without `split`, trials run on val or, if the dataset has none, on the held-out fifth of test, as a search does.
    """
    resources = Resources.parse_input({"device": device})
    first_run = _build_single_run(options, {}, functools.partial(target_devices.detect_device_type, resources))
    options = options | {"precision": first_run.stream.unlabeled.precision}
    device_type, dataset = first_run.timing_device or "cpu", first_run.stream.dataset

    from harness.distributed.tuner import create_user_trainable
    from harness.execution.progress import print_message

    if dataset.split == "holdout":
        print_message(f"{dataset.name}: trials run on a held-out fifth of test; score with split='test_rest'.")
    return create_user_trainable(
        first_run, lambda config: _build_single_run(options, config, lambda _: device_type), out, resources
    )


def _build_single_run(
    options: dict[str, Any], config: dict[str, Any], detect_device_type: Callable[[bool], str]
) -> Run:
    """Returns the run that `options` describe, overridden by the Tune trial's `config`."""
    from harness.store.tuned_values import TRAINABLE

    stream_options = {key: config[key] for key in config.keys() & {"method", "dataset", "backbone", "seed", "prompts"}}
    trial_settings = {key: value for key, value in config.items() if key not in stream_options}
    run_options = {ALIASES.get(key, key): value for key, value in (options | stream_options).items()}
    run_options["set"] = dict(options.get("set") or {}) | trial_settings
    experiment = build_experiment({"name": TRAINABLE}, detect_device_type, is_tuning=True, **run_options)
    (run, _), *other_runs = experiment.estimate_runs()
    if other_runs:
        raise InputError("a trainable takes exactly one method, dataset, backbone and seed; vary them in param_space.")
    return run
