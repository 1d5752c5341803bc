"""What the client of a `ShardedIndex` knows about its rows, and the directory to which the index is saved.

The directory has a manifest and one file for each shard. The shard files of each save have a new random
*generation* in their names, so replacing the manifest switches from the old ones to them in one step.
"""

import contextlib
import re
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fastneighbors.core.arrays import Array
from fastneighbors.core.data.table import Schema
from fastneighbors.core.serialization.archive import FilePath, load_model, save_model
from fastneighbors.core.serialization.reader import FieldReader
from fastneighbors.core.serialization.schema import deserialize_schema, serialize_schema
from fastneighbors.index.ids.sequential import SequentialIds
from fastneighbors.index.ids.table import IdTable
from fastneighbors.metrics.metric import DISTANCE_KERNELS

_FILE_KIND = "ShardedIndex"
_MANIFEST_NAME = "manifest"
_GENERATION_PATTERN = re.compile("[0-9a-f]{32}")
_MAX_ROWS = 2**62


@dataclass(frozen=True)
class ShardManifest:
    """Positions count through the rows of all shards."""

    schema: Schema
    metric_name: str
    row_offsets: list[int]  # the first position of each shard, followed by the number of rows
    ids: SequentialIds | IdTable

    def save_directory(self, path: FilePath, save_shards: Callable[[list[Path]], object]) -> None:
        """Replace the index in the directory `path`. `save_shards` writes each shard to the given path."""
        directory = Path(path).absolute()
        if directory.exists() and not directory.is_dir():
            raise ValueError(f"Cannot save to {path}: a ShardedIndex needs a directory, but that is a file.")
        directory.mkdir(exist_ok=True)
        manifest_path = directory / _MANIFEST_NAME
        generation = uuid.uuid4().hex
        shard_paths = _list_shard_paths(directory, generation, len(self.row_offsets) - 1)
        state = {
            "generation": generation,
            "columns": serialize_schema(self.schema),
            "metric": self.metric_name,
            "row_offsets": np.array(self.row_offsets),
            "id_table": self.ids.serialize_state() if isinstance(self.ids, IdTable) else None,
        }
        old_generation = _find_generation(manifest_path)
        if old_generation is None and manifest_path.exists() and not any(directory.glob("shard-*")):
            raise ValueError(
                f"Cannot save to {path}: it has a file named {_MANIFEST_NAME!r} that does not belong to a "
                "ShardedIndex. Remove that file, or choose another directory."
            )
        try:
            save_shards(shard_paths)
            if not all(shard_path.exists() for shard_path in shard_paths):
                raise ValueError(f"Cannot save to {path}: the workers do not share it with the client.")
            save_model(manifest_path, _FILE_KIND, state)
        finally:
            # Only the manifest itself shows whether an interrupt came before or after its replacement.
            is_saved = _find_generation(manifest_path) == generation
            if unused_generation := old_generation if is_saved else generation:
                for shard_path in directory.glob(f"shard-{unused_generation}-*"):
                    shard_path.unlink(missing_ok=True)

    @classmethod
    def load_directory(cls, path: FilePath) -> tuple[ShardManifest, list[Path]]:
        """Return the manifest in the directory `path`, and the path of each shard."""
        directory = Path(path).absolute()
        if directory.is_file():
            raise ValueError(f"{path} is a file, but a ShardedIndex is saved as a directory.")

        def deserialize_state(reader: FieldReader) -> tuple[ShardManifest, list[Path]]:
            offsets = reader["row_offsets"].read_increasing_ints(0, _MAX_ROWS).tolist()
            reader["row_offsets"].check_condition(len(offsets) > 1 and offsets[0] == 0, "start at 0")
            id_table = reader["id_table"].read_optional(IdTable.deserialize_state, offsets[-1])
            manifest = cls(
                schema=deserialize_schema(reader["columns"]),
                metric_name=reader["metric"].read_choice(DISTANCE_KERNELS),
                row_offsets=offsets,
                ids=id_table or SequentialIds.from_row_count(offsets[-1]),
            )
            return manifest, _list_shard_paths(directory, _read_generation(reader), len(offsets) - 1)

        return load_model(directory / _MANIFEST_NAME, _FILE_KIND, deserialize_state)

    # The remaining members make this an `IndexedRows`, from which no row has been removed.

    n_removed = 0

    def __len__(self) -> int:
        return self.row_offsets[-1]

    def get_live_mask(self) -> Array:
        return np.ones(len(self), bool)

    def find_positions(self, ids: Array | list[str]) -> Array:
        return self.ids.find_positions(ids)


def _list_shard_paths(directory: Path, generation: str, n_shards: int) -> list[Path]:
    return [directory / f"shard-{generation}-{index}" for index in range(n_shards)]


def _read_generation(reader: FieldReader) -> str:
    generation = reader["generation"].read_string()
    reader["generation"].check_condition(
        _GENERATION_PATTERN.fullmatch(generation), "be 32 hexadecimal digits"
    )
    return generation


def _find_generation(manifest_path: Path) -> str | None:
    """Return the generation of a manifest, or None if it is missing or damaged."""
    with contextlib.suppress(FileNotFoundError, ValueError):
        return load_model(manifest_path, _FILE_KIND, _read_generation)
    return None
