"""The persistent state of `harness.predict`: the same command resumes from it, and no other overwrites its files.

A record next to the output table identifies the command, and lists the hash of each file before that file is written.
So after an interrupt at any point, a file belongs to this command if and only if its hash is in the record.
"""

import argparse
import csv
import dataclasses
import hashlib
import io
import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from commem.atomic import is_missing_or_empty, write_atomically
from commem.classifier import Classifier, Prediction, check_replaceable
from commem.errors import InputError
from harness.data import ImageRef, hash_image_bytes, hash_images
from harness.data.text import format_truncated_list
from harness.environment import escape_csv_formula

HASH_LENGTH = 20  # hexadecimal digits


class PredictionRow(NamedTuple):
    image: str
    class_name: str
    prediction: int
    confidence: float
    step: int


def encode_table(rows: Sequence[PredictionRow], path: Path) -> bytes:
    if path.suffix.lower() == ".parquet":
        pq.write_table(pa.Table.from_pylist([row._asdict() for row in rows]), content := io.BytesIO())
        return content.getvalue()
    csv_rows = [(escape_csv_formula(row.image), escape_csv_formula(row.class_name), *row[2:]) for row in rows]
    csv.writer(text := io.StringIO()).writerows([PredictionRow._fields, *csv_rows])
    return text.getvalue().encode()


@dataclasses.dataclass
class PredictRecord:
    """The contents of the record file. The field names are its JSON keys."""

    options: dict[str, str]  # a hash per option that determines the predictions, except the images and --load
    source: str  # the image directory or list file, relative to the table's directory
    loaded: str  # the hash of the initial classifier
    images: list[tuple[int, str]]  # (table row index, image key) in stream order; a key is the hash and the name
    rows: list[PredictionRow]  # the predictions for a prefix of `images`
    counts: dict[str, int]  # the prediction count of each table or progress file, by file hash
    saved: list[str]  # the hashes of the final classifiers
    reviewed: int = 0  # the number of leading rows that have been reclassified


class PredictState:
    """Tracks one command's files. The constructor runs every check that is possible up front, and writes nothing."""

    def __init__(
        self,
        arguments: argparse.Namespace,
        identity: Mapping[str, object],
        images: Sequence[ImageRef],
        can_review: bool,
    ) -> None:
        """`arguments` come from `parse_arguments`; `identity` holds the options that determine the predictions."""
        self.arguments = arguments
        is_shuffled = arguments.order == "shuffled"  # files are often sorted by class, the worst order for adaptation
        self.has_review_pass = is_shuffled and can_review  # the images are reclassified after adaptation to all of them
        option_hashes = {
            key: _hash_bytes(json.dumps(value, sort_keys=True).encode()) for key, value in identity.items()
        }
        source = os.path.relpath(Path(arguments.images).expanduser().resolve(), arguments.out.parent.resolve())
        table_hash, progress_hash, load_hash, save_hash = map(
            _hash_file, (arguments.out, arguments.progress_path, arguments.load, arguments.save)
        )
        is_in_place = bool(arguments.load and arguments.save and arguments.load.resolve() == arguments.save.resolve())
        previous = _read_record(arguments.record_path)
        if previous and (table_hash or progress_hash):
            self.record = record = previous
            if changed := [name for name, value in option_hashes.items() if record.options.get(name) != value]:
                raise self._make_resume_error(f"was written by a command that differs in its {', '.join(changed)}")
            if load_hash != record.loaded and not (is_in_place and load_hash in record.saved):
                raise self._make_resume_error("was written by a command that loaded a different classifier")
            if source != record.source:
                raise self._make_resume_error(f"was written for different images, from {record.source}")
            self.images = self._match_recorded_images(images)
        else:
            keys = list(map(_make_image_key, hash_images(images), images))
            self.images = dict(zip(keys, images, strict=True))
            indices = np.random.default_rng(arguments.seed).permutation(len(keys)) if is_shuffled else range(len(keys))
            order = [(int(row_index), keys[row_index]) for row_index in indices]
            self.record = record = PredictRecord(option_hashes, source, load_hash, order, [], {}, [])
            if previous and (previous.options, previous.loaded, previous.images) == (option_hashes, load_hash, order):
                record.saved = previous.saved  # the table was deleted in order to restart

        self.owned_hashes = {"", _hash_file(arguments.record_path), *record.counts, *record.saved}
        if is_in_place:
            self.owned_hashes.add(load_hash)
        if table_hash not in self.owned_hashes:
            raise self._make_resume_error("has been edited, or was not written by this command")
        if progress_hash and not 0 < record.counts.get(progress_hash, 0) <= len(record.rows):
            raise InputError(f"{arguments.progress_path} is corrupt, or belongs to another command; move it and rerun.")
        if arguments.save and save_hash not in self.owned_hashes:
            check_replaceable(arguments.save)
            raise InputError(
                f"{arguments.save} contains a classifier that this command did not save; choose another --save, or "
                "delete it. To adapt it further, also pass it as --load."
            )

        self.written_row_count = record.counts.get(table_hash, 0)
        # The classifier to resume from.
        self.initial_classifier_path = arguments.progress_path if progress_hash else arguments.load
        del record.rows[record.counts.get(progress_hash, 0) :]
        self._drop_missing_images()
        is_adapted = len(record.rows) == len(record.images)
        has_outputs = (
            self.written_row_count == len(record.images)
            and not progress_hash
            and (save_hash in record.saved or not arguments.save)
        )
        self.is_complete = has_outputs and not self.list_images_to_review()
        # If the classifier has images left to adapt to, its reviewed predictions are stale.
        if not (self.is_complete or (progress_hash and is_adapted)):
            record.reviewed = 0
        self.has_unwritten_revisions = bool(progress_hash and record.reviewed)
        missing_keys = [key for _, key in record.images[len(record.rows) :] if key not in self.images]
        if missing_keys and not self.is_complete:
            raise self._make_resume_error(f"cannot be resumed without the missing {_format_image_names(missing_keys)}")

    def list_pending_images(self) -> list[ImageRef]:
        return [self.images[key] for _, key in self.record.images[len(self.record.rows) :]]

    def add_prediction(self, image: ImageRef, prediction: Prediction, step: int) -> None:
        self.record.rows.append(
            PredictionRow(image.printable_name, prediction.label, prediction.index, prediction.confidence, step)
        )

    def list_images_to_review(self) -> list[ImageRef]:
        """Returns the images still to reclassify. A missing image retains its existing prediction."""
        pending = self.record.images[self.record.reviewed :] if self.has_review_pass else []
        return [self.images[key] for _, key in pending if key in self.images]

    def replace_prediction(self, prediction: Prediction) -> None:
        """Replaces the prediction for the first image of `list_images_to_review`."""
        record = self.record
        index = next(i for i in range(record.reviewed, len(record.images)) if record.images[i][1] in self.images)
        row = record.rows[index]._replace(
            class_name=prediction.label, prediction=prediction.index, confidence=prediction.confidence
        )
        self.has_unwritten_revisions, record.rows[index], record.reviewed = True, row, index + 1

    def save_checkpoint(self, classifier: Classifier) -> None:
        """Writes the classifier state, then the table, which may still fit on a disk that is too full for the state."""
        rows = self.record.rows
        try:
            # An interrupt can occur between a step and the recording of its prediction.
            if rows and classifier.can_save and classifier.seen == rows[-1].step + 1:
                self._record_and_write(self.arguments.progress_path, classifier.to_bytes())
        finally:
            self._write_table()

    def write_final_outputs(self, classifier: Classifier | None) -> None:
        self.record.reviewed = len(self.record.images) if self.has_review_pass else 0
        if classifier and self.arguments.save:
            content = classifier.to_bytes()
            self.record.saved = sorted({*self.record.saved, _hash_bytes(content)})
            self.save_checkpoint(classifier)  # this writes that hash to the record
            self._write_owned_file(self.arguments.save, content)
        self._write_table()
        if _hash_file(self.arguments.progress_path) in self.owned_hashes:
            self.arguments.progress_path.unlink(missing_ok=True)
        table_hash = _hash_file(self.arguments.out)
        counts = {file_hash: count for file_hash, count in self.record.counts.items() if file_hash == table_hash}
        self._write_owned_file(
            self.arguments.record_path, json.dumps(vars(self.record) | {"rows": [], "counts": counts}).encode()
        )

    def _write_table(self) -> None:
        if len(self.record.rows) > self.written_row_count or self.has_unwritten_revisions:
            rows = [row for _, row in sorted(zip(self.record.images, self.record.rows, strict=False))]
            self._record_and_write(self.arguments.out, encode_table(rows, self.arguments.out))
            self.written_row_count, self.has_unwritten_revisions = len(rows), False

    def _record_and_write(self, path: Path, content: bytes) -> None:
        self.record.counts[_hash_bytes(content)] = len(self.record.rows)
        self._write_owned_file(self.arguments.record_path, json.dumps(vars(self.record)).encode())
        self._write_owned_file(path, content)

    def _write_owned_file(self, path: Path, content: bytes) -> None:
        """Writes `content` to `path`, unless another process has modified the file since the command started."""
        if (current_hash := _hash_file(path)) not in self.owned_hashes:
            raise InputError(f"{path} was modified outside this command; move it and rerun.")
        if current_hash != _hash_bytes(content):
            self.owned_hashes.add(_hash_bytes(content))
            try:
                with write_atomically(path) as partial_path:
                    partial_path.write_bytes(content)
            except OSError as error:
                raise OSError(f"cannot write {path}: {error.strerror}.") from error

    def _match_recorded_images(self, images: Sequence[ImageRef]) -> dict[str, ImageRef]:
        """Returns the recorded images that still exist, by key. Raises an `InputError` if `images` has any others."""
        keyed_images = [
            (_make_image_key(content_hash, image), image)
            for content_hash, image in zip(hash_image_bytes(images), images, strict=True)
            if content_hash
        ]
        images_by_key, recorded_keys = dict(keyed_images), [key for _, key in sorted(self.record.images)]
        if new_keys := sorted(images_by_key.keys() - recorded_keys):
            raise self._make_resume_error(
                f"was written before {_format_image_names(new_keys)} changed or appeared, and resumes only without them"
            )
        if [key for key in recorded_keys if key in images_by_key] != [key for key, _ in keyed_images]:
            raise self._make_resume_error("was written for these images in a different order")
        return images_by_key

    def _drop_missing_images(self) -> None:
        """Removes missing images from the record, except those that already have a prediction."""
        completed_count = max(self.written_row_count, len(self.record.rows))
        pending = self.record.images[completed_count:]
        if missing_keys := [key for _, key in pending if key not in self.images]:
            print(f"note: skipping missing images: {_format_image_names(missing_keys)}.", file=sys.stderr)
        self.record.images[completed_count:] = [(row_index, key) for row_index, key in pending if key in self.images]

    def _make_resume_error(self, reason: str) -> InputError:
        paths = [str(path) for path in (self.arguments.out, self.arguments.progress_path) if path.exists()]
        return InputError(f"{paths[0]} {reason}. Choose another --out, or delete {' and '.join(paths)} to restart.")


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:HASH_LENGTH]


def _hash_file(path: Path | None) -> str:
    """Returns the truncated SHA-256 of `path`, or "" if it is None, missing or empty."""
    if path is None or is_missing_or_empty(path):
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:HASH_LENGTH]


def _read_record(path: Path) -> PredictRecord | None:
    if is_missing_or_empty(path):
        return None
    try:
        record = PredictRecord(**json.loads(path.read_bytes()))
        record.images = [(row_index, key) for row_index, key in record.images]
        record.rows = [PredictionRow(*row) for row in record.rows]
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is corrupt, or belongs to another command; move it and rerun.") from error
    return record


def _make_image_key(content_hash: str, image: ImageRef) -> str:
    return f"{content_hash[:HASH_LENGTH]} {image.printable_name}"


def _format_image_names(keys: Sequence[str]) -> str:
    return format_truncated_list([key.partition(" ")[2] for key in keys])
