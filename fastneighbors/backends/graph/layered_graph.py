"""A layered search graph as plain arrays."""

from typing import NamedTuple

import numpy as np

from fastneighbors.core.arrays import Array
from fastneighbors.core.serialization.reader import FieldReader


class LayeredGraph(NamedTuple):
    """Nodes are numbered from the top layer down, so each layer holds the first nodes. Node 0 is the entry.

    The unused links of a node come last, and refer to the node itself.
    """

    row_ids: Array  # int32[node]
    links: Array  # int32[node, max_degree]: the bottom layer
    upper_links: Array  # int32[upper_offsets[layer - 1] + node, max_degree // 2]: the other layers
    upper_offsets: Array  # int64[number of upper layers + 1]

    @classmethod
    def from_layers(cls, row_ids: Array, layers: list[Array]) -> LayeredGraph:
        """`layers` holds the links of each layer, from the bottom up."""
        links, *upper_layers = layers
        return cls(
            row_ids=row_ids,
            links=links,
            upper_links=np.concatenate([np.empty((0, links.shape[1] // 2), np.int32), *upper_layers]),
            upper_offsets=np.cumsum([0, *map(len, upper_layers)]),
        )

    def list_layers(self) -> list[Array]:
        return [self.links, *np.split(self.upper_links, self.upper_offsets[1:])[:-1]]


def deserialize_graph(reader: FieldReader, row_ids: Array, max_degree: int) -> LayeredGraph:
    bottom_reader, *upper_readers = reader.read_list(min_length=1)
    layers = [_deserialize_layer(bottom_reader, max_degree, len(row_ids), len(row_ids))]
    for layer_reader in upper_readers:
        layers.append(_deserialize_layer(layer_reader, max_degree // 2, 1, len(layers[-1])))
    return LayeredGraph.from_layers(row_ids, layers)


def _deserialize_layer(reader: FieldReader, max_degree: int, min_nodes: int, max_nodes: int) -> Array:
    links = reader.read_array((None, max_degree), np.int32)
    reader.check_condition(min_nodes <= len(links) <= max_nodes, f"have {min_nodes} to {max_nodes} nodes")
    is_unused = reader.check_range(links, 0, len(links) - 1) == np.arange(len(links), dtype=np.int32)[:, None]
    reader.check_condition(
        (is_unused[:, 1:] >= is_unused[:, :-1]).all(), "have each node's unused links last"
    )
    return links
