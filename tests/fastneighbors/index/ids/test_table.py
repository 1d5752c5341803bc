"""`IdTable` against a list of the ids, and the validation of its file state."""

import pickle

import numpy as np
import pytest

from fastneighbors.core.parallel.pool import Job
from fastneighbors.core.serialization.archive import load_model, save_model
from fastneighbors.index.ids import hashing
from fastneighbors.index.ids.reading import read_ids
from fastneighbors.index.ids.table import IdTable


@pytest.mark.parametrize("format_id", [str, lambda number: number << 40])
def test_each_version_finds_its_own_last_positions(format_id, monkeypatch):
    monkeypatch.setattr(hashing, "_IDS_PER_CALL", 7)
    rng = np.random.default_rng(0)
    all_ids = list(map(format_id, range(300)))
    versions = [(IdTable.from_ids(read_ids(all_ids[:64], "ids")), all_ids[:64])]
    for _ in range(60):
        table, ids = versions[-1]
        new_ids = [all_ids[index] for index in rng.permutation(250)[: rng.integers(1, 20)]]
        if rng.random() < 0.2:
            table.append_ids(read_ids(all_ids[-3:], "ids"))  # This update is abandoned.
        table = table.append_ids(read_ids(new_ids, "ids"))
        if rng.random() < 0.1:
            table = table.select_positions(np.arange(table.n_positions))
        versions.append((table, ids + new_ids))
    for table, ids in versions:
        last_positions = {row_id: position for position, row_id in enumerate(ids)}
        for each in (table, pickle.loads(pickle.dumps(table))):
            positions = each.find_positions(read_ids(all_ids, "ids"))
            assert positions.tolist() == [last_positions.get(row_id, -1) for row_id in all_ids]
            assert each.convert_positions(np.arange(len(ids)), Job(1)).tolist() == ids


def test_cached_mask_serves_earlier_and_later_versions_and_is_freed():
    first = IdTable.from_ids(["a", "b"])
    second = first.append_ids(["a", "c"])
    id_set = frozenset("acd")
    assert second.make_membership_mask(id_set, "allowed")[1:].tolist() == [False, True, True]
    assert first.make_membership_mask(id_set, "allowed").tolist() == [True, False]
    third = second.append_ids(["e", "d"])
    assert third.make_membership_mask(id_set, "allowed")[1:].tolist() == [False, True, True, False, True]
    del id_set
    assert not third.cached_masks


@pytest.mark.parametrize(
    ("entry", "damage", "message"),
    [
        ("type", lambda _: None, "be the type of the ids"),
        ("type", lambda _: "int64", "text should have the shape"),
        ("values", lambda values: values + 1, "end of each string"),
        ("values", lambda values: values[[1, 0, 2]], "end of each string"),
        ("values", lambda values: values - [1, 0, 0], "end of each string"),
        ("text", lambda text: np.where(text, np.uint8(255), text), "utf-8"),
        ("text", lambda text: np.where(text, np.uint8(97), text), "distinct ids"),
        ("slots", lambda slots: slots + 1, "hold values from -1 to 2"),
        ("slots", np.abs, "distinct ids"),
        ("slots", lambda slots: np.roll(slots, 4), "distinct ids"),
        ("slots", lambda slots: slots[:4], "slots should have the shape"),
    ],
)
def test_inconsistent_state_is_rejected(tmp_path, entry, damage, message):
    state = IdTable.from_ids(["a", "b", "c"]).serialize_state()
    save_model(tmp_path / "ids", "IdTable", state | {entry: damage(state[entry])})
    with pytest.raises(ValueError, match=message):
        load_model(tmp_path / "ids", "IdTable", lambda reader: IdTable.deserialize_state(reader, 3))


def test_hash_function_matches_the_file_format():
    def mix_bits(bits):
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        return bits ^ bits >> 31

    def hash_string(string):
        bits = 0xCBF29CE484222325
        for byte in string.encode() + b"\0":
            bits = (bits ^ byte) * 0x100000001B3 % 2**64
        return bits

    for ids, get_bits in [(range(-20, 20), lambda number: number % 2**64), (list("abcdéfgh"), hash_string)]:
        slots = IdTable.from_ids(read_ids(ids, "ids")).serialize_state()["slots"].tolist()
        expected = [-1] * len(slots)
        for position, row_id in enumerate(ids):
            slot = mix_bits(get_bits(row_id)) % len(slots)
            while expected[slot] >= 0:
                slot = (slot + 1) % len(slots)
            expected[slot] = position
        assert slots == expected
