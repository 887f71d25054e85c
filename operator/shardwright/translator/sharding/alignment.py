"""The alignment that quantization blocks and groups impose on the shards of a weight matrix.

A sublayer is one block of a decoder layer, such as its attention or its MLP. The width of an MLP or expert is
its intermediate size.
"""

from collections.abc import Iterable
from math import gcd, lcm

from shardwright.model.layers import Sublayer, WeightMatrix, get_weight_matrices
from shardwright.model.quantization.formats import WeightFormat
from shardwright.model.spec import Model

_W4A8_TILE_SIZE = 128


def is_w4a8(weight_format: WeightFormat) -> bool:
    return (weight_format.kind, weight_format.bits, weight_format.activation_bits) == ("int", 4, 8)


def get_row_alignment(matrix: WeightMatrix, model: Model) -> int:
    """Return the number of output rows that must stay on one rank."""
    if model.traits.fp8_blocks_per_key_head and matrix.name == "k_proj":
        return 1
    return _W4A8_TILE_SIZE if is_w4a8(matrix.format) else max(matrix.format.block_rows, 1)


def get_column_alignment(weight_format: WeightFormat) -> int:
    """Return the number of input columns that must stay on one rank: a group, or one packed int32."""
    if is_w4a8(weight_format):
        return lcm(_W4A8_TILE_SIZE, weight_format.group_size or 1)
    is_packed = weight_format.kind == "int" and 32 % weight_format.bits == 0
    return weight_format.group_size or (32 // weight_format.bits if is_packed else 1)


def get_shard_alignment(matrix: WeightMatrix, model: Model) -> int:
    """Return the alignment along the axis that tensor parallelism shards."""
    return (
        get_row_alignment(matrix, model)
        if matrix.shard_axis == "rows"
        else get_column_alignment(matrix.format)
    )


def get_sharded_dimension(matrix: WeightMatrix) -> int:
    return matrix.rows if matrix.shard_axis == "rows" else matrix.columns


def get_head_alignment(
    sublayers: Iterable[Sublayer], head_count: int, model: Model, matrix_names: tuple[str, ...] = ()
) -> int:
    """Return the fewest heads that fill whole blocks and groups in every sharded, quantized matrix.

    If `matrix_names` is given, only those matrices are considered.
    """
    alignments = [
        (alignment := get_shard_alignment(matrix, model))
        // gcd(alignment, get_sharded_dimension(matrix) // head_count)
        for sublayer in sublayers
        for matrix in get_weight_matrices(sublayer, model.hidden_size, 1)
        if matrix.shard_axis
        and matrix.format.is_quantized
        and (not matrix_names or matrix.name in matrix_names)
    ]
    return lcm(*alignments)


def get_width_alignment(sublayers: Iterable[Sublayer]) -> int:
    """Return the per-rank alignment of a padded MLP or expert width: whole blocks and whole kernel tiles."""
    formats = [weight_format for sublayer in sublayers for _, weight_format in sublayer.formats]
    tile_size = 64 if any(weight_format.bits <= 4 for weight_format in formats) else 32
    block_sizes = (
        lcm(get_column_alignment(weight_format), weight_format.block_rows or 1) for weight_format in formats
    )
    return lcm(tile_size, *block_sizes)
