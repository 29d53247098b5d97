"""Estimates a command's duration for --dry-run, by timing a few samples of each population type on this machine."""

import dataclasses
import math
from collections import defaultdict
from pathlib import Path

from commem.method import Task
from harness.execution.cache import FeatureCache
from harness.execution.messages import Job
from harness.execution.planner import Hardware, choose_population_size, estimate_run_bytes
from harness.execution.requirements import RunEstimates
from harness.execution.resources import Resources, count_cores
from harness.execution.worker import Worker
from harness.runs import Run

MAX_TIMED_POPULATION = 16


def estimate_duration(
    estimated_runs: RunEstimates, device: str, hardware: Hardware, resources: Resources
) -> tuple[float, float]:
    """Returns the estimated total seconds, and the seconds of a search's `search` and `confirm` stages."""
    groups = defaultdict(list)
    for run, count in estimated_runs:
        key = run.method.name, run.stream.backbone, len(run.stream.dataset.classes), run.config.population_key
        groups[key].append((run, count))

    worker = Worker(device)
    stage_seconds, counted_keys = defaultdict[str | None, float](float), set[tuple[Path, str]]()
    for group in groups.values():
        largest_run = max((run for run, _ in group), key=lambda run: estimate_run_bytes(run, hardware.cuda))
        run_count = sum(count for run, count in group if run.stream is largest_run.stream)
        population_size = choose_population_size([largest_run] * run_count, hardware, resources.population)
        task = worker.load_task(largest_run.stream.unlabeled, resources.cpus or count_cores())
        method_seconds, encoder_seconds = _measure_sample_seconds(
            worker, task, largest_run, min(population_size, run_count, MAX_TIMED_POPULATION)
        )
        for run, count in group:
            stream, stage = run.stream.unlabeled, run.membership.stage
            stage_seconds[stage] += count * run.stop_position * method_seconds
            view_settings = dataclasses.replace(run.config, views=1) if run.config.adapts_encoder else run.config
            cache = FeatureCache.for_images(stream, view_settings, stream.seed)
            if (cache.directory, run.stream.key) not in counted_keys:
                new_keys = {(cache.directory, digest) for digest in stream.images.digests} - counted_keys
                stage_seconds[stage] += encoder_seconds * sum(digest not in cache for _, digest in new_keys)
                counted_keys |= {*new_keys, (cache.directory, run.stream.key)}
    return sum(stage_seconds.values()), stage_seconds["search"] + stage_seconds["confirm"]


def _measure_sample_seconds(worker: Worker, task: Task, run: Run, run_count: int) -> tuple[float, float]:
    """Returns the method's seconds per sample and run, and the encoder's seconds per cache miss."""
    config, job = run.config, Job.from_runs([run] * run_count)
    sample_count = min(len(run.stream), 1 if config.views > 1 else 4 if config.adapts_encoder else 16)
    sample_count = config.round_up_to_batch(sample_count, len(run.stream))

    def measure_job(timed: bool) -> float:
        worker.start_job(dataclasses.replace(job, stop_position=sample_count, timed=timed), task)
        outcome = worker.advance_job(math.inf, save=False).outcome
        return outcome.seconds.sum() / sample_count if outcome else 0

    total_seconds = measure_job(timed=True)  # the encoder and the method
    if config.adapts_encoder:
        return total_seconds / run_count, total_seconds / (2 * run_count * config.views)
    method_seconds = total_seconds if run.timed else min(measure_job(timed=False), measure_job(timed=False))
    return method_seconds / run_count, max(0, total_seconds - method_seconds)
