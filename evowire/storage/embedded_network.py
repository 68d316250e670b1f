"""The copy of a network and its schema that evowire's Keras files carry, for `--start`."""

import json
import zipfile
from pathlib import Path

import numpy as np

from evowire.data.schema import Schema
from evowire.errors import InputError
from evowire.network.graph import FeedforwardNetwork, Graph
from evowire.network.stack import Stack
from evowire.storage import checkpoint
from evowire.storage.schema_codec import decode_schema, encode_schema

MEMBER_NAME = "evowire.json"  # Keras ignores this member of the archive, and does not save it.
_NETWORK_TYPES: dict[str, type[FeedforwardNetwork]] = {Graph.kind: Graph, Stack.kind: Stack}


def encode_embedded_network(network: FeedforwardNetwork, schema: Schema) -> str:
    network = network.to_graph() if network.is_law else network
    genes, arrays = network.to_state_dicts()
    return json.dumps(
        {
            "format": checkpoint.FORMAT_VERSION,
            "schema": encode_schema(schema),
            "kind": network.kind,
            "genes": genes,
            "arrays": {name: (array.dtype.name, array.tolist()) for name, array in arrays.items()},
        }
    )


def read_embedded_network(path: Path) -> tuple[FeedforwardNetwork, Schema] | None:
    """Return the network and schema in the Keras file `path`, or None if it has none."""
    if not zipfile.is_zipfile(path) or not zipfile.Path(path, MEMBER_NAME).exists():
        return None
    try:
        stored = json.loads(zipfile.Path(path, MEMBER_NAME).read_bytes())
        arrays = {
            name: np.array(values, dtype) for name, (dtype, values) in stored["arrays"].items()
        }
        network = _NETWORK_TYPES[stored["kind"]].from_state_dicts(stored["genes"], arrays)
        schema = decode_schema(stored["schema"])
        if network.shape != schema.network_shape:
            raise ValueError("its network does not match its schema")
    except checkpoint.CORRUPTION_ERRORS as error:
        raise InputError(f"Cannot start from {path}, which is damaged or newer: {error}.") from None
    return network, schema
