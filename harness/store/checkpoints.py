"""Stores the state of unfinished runs. Each checkpoint file holds the runs of one population at one position."""

import contextlib
import re
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from harness.store.directory import ResultsDirectory

CHECKPOINT_DIRECTORY = "checkpoints"
FILENAME_PATTERN = re.compile(r"[0-9a-f]{32}\.parquet")
CHECKPOINT_SCHEMA = pa.schema([("run_id", pa.string()), ("position", pa.int64()), ("state", pa.large_binary())])
MAX_CHUNK_BYTES = 2**30  # maximum state bytes per row; Parquet rejects a value of 2 GB
STREAM_KEY = b"stream"  # the Parquet metadata key of the `StreamIdentity`


class StreamIdentity(NamedTuple):
    """Identifies a stream. An equal `request_hash` with a different `content_hash` means that the dataset changed."""

    request_hash: str
    content_hash: str


class CheckpointStore:
    """Reads and writes checkpoints. It deletes only files that match `FILENAME_PATTERN` and `CHECKPOINT_SCHEMA`."""

    def __init__(self, directory: ResultsDirectory) -> None:
        self.directory = directory
        self.positions: dict[str, dict[str, int]] = {}  # by file, then by run id; excludes deleted runs
        self.streams: dict[str, StreamIdentity | None] = {}  # by file; populated lazily
        self.refresh_positions()

    def refresh_positions(self) -> None:
        files = self.directory.list_files(CHECKPOINT_DIRECTORY, FILENAME_PATTERN)
        self.positions = {file: self.positions.get(file) or self._read_positions(file) for file in files}

    def get_position(self, run_id: str) -> int:
        return max((run_positions.get(run_id, 0) for run_positions in self.positions.values()), default=0)

    def load_states(self, run_ids: Sequence[str]) -> list[bytes]:
        """Returns the states of `run_ids`, or an empty list unless all have a checkpoint at the same position."""
        position, states = self.get_position(run_ids[0]), dict[str, bytes]()
        for file, run_positions in self.positions.items():
            if matching_ids := [run_id for run_id in run_ids if run_positions.get(run_id) == position]:
                chunks = self._read_column(file, "state")
                states |= {run_id: b"".join(chunks[run_id]) for run_id in matching_ids if run_id in chunks}
        return [states[run_id] for run_id in run_ids] if len(states) == len(run_ids) else []

    def save_states(
        self, run_ids: Sequence[str], position: int, states: Sequence[bytes], stream: StreamIdentity | None = None
    ) -> None:
        """Writes `states` at `position` to a new file, then deletes the earlier checkpoints of `run_ids`."""
        file, sink = f"{CHECKPOINT_DIRECTORY}/{uuid.uuid4().hex}.parquet", pa.BufferOutputStream()
        chunks = [
            (run_id, position, memoryview(state)[offset : offset + MAX_CHUNK_BYTES])
            for run_id, state in zip(run_ids, states, strict=True)
            for offset in range(0, len(state) or 1, MAX_CHUNK_BYTES)
        ]
        table = pa.table(list(map(list, zip(*chunks, strict=True))), schema=CHECKPOINT_SCHEMA)
        table = table.replace_schema_metadata(stream and {STREAM_KEY: " ".join(stream)})
        pq.write_table(
            table,
            sink,
            compression="none",
            use_dictionary=False,
            write_statistics=False,
            write_page_checksum=True,
            row_group_size=1,
        )
        self.directory.write_file(file, sink.getvalue())
        self.delete_runs(run_ids)
        self.positions[file] = dict.fromkeys(run_ids, position)

    def delete_runs(self, run_ids: Iterable[str]) -> None:
        """Removes `run_ids` from the index, and deletes each file that has no remaining run."""
        deleted_ids = set(run_ids)
        for file, run_positions in list(self.positions.items()):
            if deleted_ids.intersection(run_positions):
                self.positions[file] = {
                    run_id: position for run_id, position in run_positions.items() if run_id not in deleted_ids
                }
                if not self.positions[file]:
                    self.directory.delete_file(file)

    def find_outdated(self, content_hashes: Mapping[str, str]) -> dict[str, StreamIdentity]:
        """Returns the files whose content hash differs from the entry of `content_hashes` for their request hash."""
        self.streams = {file: self.streams.get(file) or self._read_stream_identity(file) for file in self.positions}
        return {
            file: stream
            for file, stream in self.streams.items()
            if stream and content_hashes.get(stream.request_hash, stream.content_hash) != stream.content_hash
        }

    def _read_stream_identity(self, file: str) -> StreamIdentity | None:
        with (
            contextlib.suppress(pa.ArrowException, OSError, ValueError, KeyError, TypeError),
            self.directory.open_file(file) as source,
        ):
            return StreamIdentity(*pq.read_schema(source).metadata[STREAM_KEY].decode().split())
        return None

    def _read_positions(self, file: str) -> dict[str, int]:
        return {run_id: values[0] for run_id, values in self._read_column(file, "position").items()}

    def _read_column(self, file: str, name: str) -> dict[str, list]:
        """Returns the values of column `name` by run id. A corrupt file yields none, so its runs restart."""
        try:
            with self.directory.open_file(file) as source:
                parquet_file = pq.ParquetFile(source, page_checksum_verification=True)
                table = (
                    parquet_file.read(["run_id", name])
                    if parquet_file.schema_arrow == CHECKPOINT_SCHEMA
                    else CHECKPOINT_SCHEMA.empty_table()
                )
        except (pa.ArrowException, OSError, ValueError):
            return {}
        values_by_run: dict[str, list] = {}
        for run_id, value in zip(table["run_id"].to_pylist(), table[name].to_pylist(), strict=True):
            values_by_run.setdefault(run_id, []).append(value)
        return values_by_run
