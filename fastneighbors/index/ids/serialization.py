"""The entries of an index's file state that hold its ids."""

from typing import Any

from fastneighbors.core.serialization.reader import FieldReader
from fastneighbors.index.ids.sequential import SequentialIds
from fastneighbors.index.ids.table import IdTable


def serialize_ids(ids: SequentialIds | IdTable) -> dict[str, Any]:
    """Return the entries for `ids`, which `select_positions` has reduced to those of the live rows."""
    return {"id_table": ids.serialize_state()} if isinstance(ids, IdTable) else ids.serialize_state()


def deserialize_ids(reader: FieldReader, n_positions: int) -> SequentialIds | IdTable:
    if "id_table" in reader.raw:
        return IdTable.deserialize_state(reader["id_table"], n_positions)
    return SequentialIds.deserialize_state(reader, n_positions)
