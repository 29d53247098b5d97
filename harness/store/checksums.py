"""Parquet files with an embedded SHA-256 checksum, which verifies that this project wrote them and they are intact."""

import hashlib
import json
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

METADATA_KEY, CHECKSUM_MARKER, CHECKSUM_LENGTH = "commem", " commem-sha256:", 64


def serialize_table(table: pa.Table, metadata: dict[str, Any]) -> bytes:
    """Returns `table` as a standard Parquet file whose footer contains `metadata` and the checksum."""
    sink = pa.BufferOutputStream()
    dictionary_columns = [name for name in table.column_names if name not in ("step", "image", "confidence", "feature")]
    encodings = {"step": "DELTA_BINARY_PACKED"} if "step" in table.column_names else None
    with pq.ParquetWriter(
        sink, table.schema, compression="zstd", use_dictionary=dictionary_columns, column_encoding=encodings
    ) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({METADATA_KEY: json.dumps(metadata) + CHECKSUM_MARKER + "0" * CHECKSUM_LENGTH})
    head, marker, tail = sink.getvalue().to_pybytes().rpartition(CHECKSUM_MARKER.encode())
    return head + marker + _compute_file_checksum(head, tail) + tail[CHECKSUM_LENGTH:]


def read_footer_metadata(content: bytes) -> dict[str, Any] | None:
    """Returns the `metadata` given to `serialize_table`, or None if the checksum is missing or does not match."""
    head, marker, tail = content.rpartition(CHECKSUM_MARKER.encode())
    if not marker or tail[:CHECKSUM_LENGTH] != _compute_file_checksum(head, tail):
        return None
    return json.loads(pq.read_metadata(pa.BufferReader(content)).metadata[METADATA_KEY.encode()].rpartition(marker)[0])


def read_verified_table(content: bytes | None) -> pa.Table | None:
    """Returns the table in the Parquet file `content`, or None if it is missing, unreadable or fails its checksum."""
    if content is None or (CHECKSUM_MARKER.encode() in content and read_footer_metadata(content) is None):
        return None
    try:
        table = pq.read_table(pa.BufferReader(content))
        table.validate(full=True)
        return table.replace_schema_metadata()
    except (pa.ArrowException, OSError, ValueError):
        return None


def compute_checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _compute_file_checksum(head: bytes, tail: bytes) -> bytes:
    return compute_checksum(head + tail[CHECKSUM_LENGTH:]).encode()
