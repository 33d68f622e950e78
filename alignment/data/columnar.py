"""Rows from Arrow data: Parquet files, saved `datasets` folders and the Hub."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from alignment.data.archives import File, open_bytes
from alignment.data.records import Row

_BYTES_AT_ONCE = 8_000_000
_JSON = "extension<arrow.json>"


def read_columnar(path: File, parquet: bool) -> Iterator[Row]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with open_bytes(path) as file:
        if parquet:
            reader = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)  # Page by page, not group by group.
            groups = map(reader.metadata.row_group, range(reader.num_row_groups))
            size = min((_rows_at_once(group.num_rows, group.total_byte_size) for group in groups), default=1)
            schema, batches = reader.schema_arrow, reader.iter_batches(batch_size=size)
        elif file.read(6) == b"ARROW1":
            reader = pa.ipc.open_file(file)
            schema, batches = reader.schema, map(reader.get_batch, range(reader.num_record_batches))
        else:
            file.seek(0)
            batches = pa.ipc.open_stream(file)
            schema = batches.schema
        yield from arrow_rows(str(path), (values for batch in batches for values in _listed(batch)), schema)


def _rows_at_once(rows: int, size: int) -> int:
    """Fewer where they hold images."""
    return max(1, min(256, rows * _BYTES_AT_ONCE // size)) if rows and size else 256


def _listed(batch: Any) -> Iterator[dict[str, Any]]:
    size = _rows_at_once(len(batch), batch.nbytes)
    spelt = {field.name: field.type for field in batch.schema if _JSON in str(field.type)}
    for start in range(0, len(batch), size):
        for values in batch.slice(start, size).to_pylist():
            yield values | {name: _from_json(values[name], kind) for name, kind in spelt.items()}


def _from_json(value: Any, kind: Any) -> Any:
    """`datasets` stores mixed types as JSON, such as content that is text in one turn and parts in another."""
    if isinstance(value, dict):
        return {key: _from_json(item, kind.field(key).type) for key, item in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_from_json(item, kind.value_type) for item in value]
    return json.loads(value) if isinstance(value, str) and str(kind) == _JSON else value


def undecoded(dataset: Any) -> Any:
    """The rows of a `datasets` data set, with each image as its own file's bytes or path."""
    import datasets

    features = dataset.features.copy() if dataset.features else {}
    level, found = list(features.values()), False
    for feature in level:  # It grows as nested features are met.
        if isinstance(feature, datasets.Image | datasets.Audio | datasets.Video):
            feature.decode, found = False, True
        level += (
            feature.values() if isinstance(feature, dict) else [feature.feature] if hasattr(feature, "feature") else []
        )
    if not found:
        return dataset
    return (dataset.to_iterable_dataset() if isinstance(dataset, datasets.Dataset) else dataset).cast(features)


def arrow_rows(name: str, rows: Iterable[dict[str, Any]], schema: Any, origin: Any = None) -> Iterator[Row]:
    classes = _class_names(schema)
    for number, values in enumerate(rows, 1):
        values = {column: _without_filler(value) for column, value in values.items()}
        for column in classes.keys() & values.keys():
            values[column] = classes[column].get(values[column])
        yield Row(f"{name}, row {number}", values, origin=origin)


def _class_names(schema: Any) -> dict[str, dict[int, str]]:
    """`datasets` stores a class as its place in a list of names, so a label of 0 may well mean "good"."""
    metadata = getattr(schema, "metadata", None) or {}
    features = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features", {})
    return {
        column: dict(enumerate(feature["names"]))
        for column, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }


def _without_filler(value: Any) -> Any:
    """Arrow gives each nested object every key of its column, so a tool would show the other tools' parameters."""
    if isinstance(value, dict):
        return {key: _without_filler(item) for key, item in value.items() if item is not None}
    return list(map(_without_filler, value)) if isinstance(value, list) else value
