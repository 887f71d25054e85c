"""A reference to one GPU of a node."""

from typing import NamedTuple

from shardwright.fleet.types import Node


class DeviceRef(NamedTuple):
    """One GPU, identified by its node and its index in `node.gpus`."""

    node: Node
    position: int  # in `node.gpus` and `node.links`; not `GPU.index`
