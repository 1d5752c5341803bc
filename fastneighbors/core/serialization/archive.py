"""The container of a model file: an uncompressed ZIP archive of one JSON document and of .npy arrays."""

import json
import os
import zipfile
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from fastneighbors.core.arrays import Array
from fastneighbors.core.parameters import raise_invalid_parameter
from fastneighbors.core.serialization.atomic_write import replace_atomically
from fastneighbors.core.serialization.json_codec import CODECS, Codecs, encode_value
from fastneighbors.core.serialization.members import MemberReader, convert_parse_errors, write_array
from fastneighbors.core.serialization.reader import FieldReader

_FORMAT_NAME = "fastneighbors"
VERSION = 2  # The format version that this release writes, and the newest that it reads.

type FilePath = str | os.PathLike[str]

_HEADER_NAME = "model.json"


def save_model(path: FilePath, class_name: str, state: dict[str, Any], codecs: Codecs | None = None) -> None:
    """Write `state` to `path` atomically. `codecs` adds value types to the standard `CODECS`."""
    arrays: list[Array] = []
    json_state = encode_value(state, arrays, codecs={**CODECS, **(codecs or {})})
    header = {"format": _FORMAT_NAME, "version": VERSION, "kind": class_name, "model": json_state}
    with replace_atomically(path) as file, zipfile.ZipFile(file, "w") as archive:
        # A ZipInfo has a fixed date, so the same model gives the same bytes.
        archive.writestr(
            zipfile.ZipInfo(_HEADER_NAME), json.dumps(header, allow_nan=False, separators=(",", ":"))
        )
        for index, array in enumerate(arrays):
            write_array(archive, file, index, array)


def load_model[Model](
    path: FilePath,
    class_name: str,
    deserialize_state: Callable[[FieldReader], Model],
    codecs: Codecs | None = None,
    *,
    mmap: bool = False,
) -> Model:
    """Validate the header of the file at `path`, and return the model that `deserialize_state` builds.

    The file must hold a model of `class_name`. `codecs` must be those that it was saved with. Any error that
    a damaged file causes is raised as a ValueError. With `mmap`, large arrays are views of the file.
    """
    if not isinstance(mmap, bool | np.bool_):
        raise_invalid_parameter("mmap", mmap, "True or False")
    with open(os.fspath(path), "rb") as file:
        with convert_parse_errors(f"{path} is not a saved model, or is cut short or damaged"):
            members = MemberReader(file, is_mapped=mmap)
            raw_header = json.loads(members.read_member(_HEADER_NAME).tobytes())
            header = FieldReader(raw_header, members, {**CODECS, **(codecs or {})})
            header["format"].read_choice([_FORMAT_NAME])
            version = header["version"].read_int(1)
            saved_class_name = header["kind"].read_string()
        if version > VERSION:
            raise ValueError(
                f"{path} is from a newer release: it has format version {version}, and this release reads "
                f"up to version {VERSION}. Upgrade fastneighbors."
            )
        if saved_class_name != class_name:
            raise ValueError(
                f"{path} holds a {saved_class_name}, not a {class_name}. Open it with "
                f"{saved_class_name}.load."
            )
        with convert_parse_errors(f"{path} is damaged"):
            return deserialize_state(replace(header["model"], version=version))
