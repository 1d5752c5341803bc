"""Serialization of a model's input schema and class labels."""

from collections.abc import Hashable
from typing import Any

from fastneighbors.core.arrays import Array
from fastneighbors.core.data.table import Schema
from fastneighbors.core.serialization.encodings import deserialize_encoding, serialize_encoding
from fastneighbors.core.serialization.json_codec import is_serializable
from fastneighbors.core.serialization.reader import FieldReader


def serialize_schema(schema: Schema) -> dict[str, Any]:
    return {
        "count": schema.n_columns,
        "names": list(map(_serialize_label, schema.labels)) or None,
        "encodings": schema.encodings and list(map(serialize_encoding, schema.encodings)),
    }


def deserialize_schema(reader: FieldReader) -> Schema:
    n_columns = reader["count"].read_int(1, 2**31)
    name_readers = reader["names"].read_optional(FieldReader.read_list, n_columns) or ()
    names = tuple(name_reader.read_value(Hashable) for name_reader in name_readers)
    reader["names"].check_condition(len(set(names)) == len(names), "be distinct")
    encoding_readers = reader["encodings"].read_optional(FieldReader.read_list, n_columns) or ()
    encodings = tuple(map(deserialize_encoding, encoding_readers)) or None
    return Schema.from_labels(n_columns, names, encodings)


def _serialize_label(label: Any) -> Any:
    """Return `label`, or its text if a file cannot hold its type. Labels also match by their text."""
    return label if is_serializable(label) else str(label)


def deserialize_classes(reader: FieldReader) -> list[Array]:
    """Return the non-empty array of class labels of each output."""
    classes = [output.read_array((None,)) for output in reader.read_list(min_length=1)]
    reader.check_condition(all(map(len, classes)), "have a class for each output")
    return classes
