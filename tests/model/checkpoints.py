"""Checkpoint directories whose safetensors files have a valid header and all-zero weights."""

import json
from math import prod

_BYTES_BY_DTYPE = {"BF16": 2, "F16": 2, "F32": 4, "I32": 4, "F8_E4M3": 1}


def build_safetensors(tensors):
    """Return the bytes of a safetensors file. `tensors` maps each name to (dtype, shape)."""
    header, offset = {"__metadata__": {"format": "pt"}}, 0
    for name, (dtype, shape) in tensors.items():
        size = prod(shape) * _BYTES_BY_DTYPE[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, offset + size]}
        offset += size
    header_json = json.dumps(header).encode()
    return len(header_json).to_bytes(8, "little") + header_json + bytes(offset)


def write_checkpoint(directory, config, tensors=None):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config, indent=1))
    if tensors:
        (directory / "model.safetensors").write_bytes(build_safetensors(tensors))
    return directory
