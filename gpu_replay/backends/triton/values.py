"""Device functions that load input, and convert between what is given, stored and returned."""

import triton
import triton.language as tl


@triton.constexpr_function
def part(spec: object) -> object:
    """Marks a part of a constant as a constant, which Triton 3.6 needs to pass it on."""
    return spec


@triton.jit
def tile_count(rows: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return (rows + (TILE.rows - 1)) // TILE.rows * TILE.across


@triton.jit
def tile_of(program: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """A program's row numbers, as a column, and its element numbers, as a row."""
    row = program // TILE.across * TILE.rows + tl.arange(0, TILE.rows)[:, None]
    start = (program % TILE.across).to(tl.int32) * TILE.columns
    return row, start + tl.arange(0, TILE.columns)[None, :]


@triton.jit
def locate(
    io: tl.tuple, strides: tl.tuple, INDEX: tl.constexpr, lane: tl.tensor, step: tl.tensor
) -> tl.tensor:
    """Where an input's row begins."""
    return io[INDEX] + lane * strides[2 * INDEX] + step * strides[2 * INDEX + 1]


@triton.jit
def flag(
    io: tl.tuple,
    strides: tl.tuple,
    INDEX: tl.constexpr,
    lane: tl.tensor,
    step: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    """False where `mask` is, and everywhere if the write lacks this flag."""
    if INDEX < 0:
        result = mask & (lane < 0)
    else:
        given = tl.load(locate(io, strides, INDEX, lane, step), mask)
        result = mask & (widen(given) != 0)
    return result


@triton.jit
def fetch(
    io: tl.tuple,
    strides: tl.tuple,
    SOURCE: tl.constexpr,
    lane: tl.tensor,
    step: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    offset = column
    if not SOURCE.dense:
        offset = tl.zeros(column.shape, tl.int64)
        for d in tl.static_range(len(SOURCE.dims)):
            index = column // SOURCE.dims[d][0] % SOURCE.dims[d][1]
            offset += index.to(tl.int64) * SOURCE.dims[d][2]
    return tl.load(locate(io, strides, SOURCE.index, lane, step) + offset, mask)


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """bfloat16 as float32, on the bits, since the interpreter cannot compute with it."""
    if x.dtype == tl.bfloat16:
        x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return x


@triton.jit
def convert(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`dtypes.convert`."""
    if x.dtype != DTYPE:
        x = widen(x)
        if tl.bfloat16 == DTYPE:  # The interpreter would truncate.
            x = x.to(tl.float32)
            bits = x.to(tl.uint32, bitcast=True)
            bits = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
            x = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
        elif tl.float16 == DTYPE:
            x = x.to(tl.float32).to(tl.float16)
        else:
            x = x.to(DTYPE)
    return x


@triton.jit
def encode(x: tl.tensor, DTYPE: tl.constexpr, CODEC: tl.constexpr) -> tl.tensor:
    """Input as it is stored."""
    if CODEC.bits == 0:
        x = convert(x, DTYPE)
    elif x.dtype == tl.uint8:
        x = x >> (8 - CODEC.bits)
    else:
        x = (convert(x, tl.float32) - CODEC.origin) * CODEC.gain + CODEC.bias
        x = tl.minimum(tl.maximum(x, 0.0), (1 << CODEC.bits) - 1).to(tl.uint8)
    return x


@triton.jit
def is_hot(x: tl.tensor) -> tl.tensor:
    return convert(x, tl.float32) != 0


@triton.jit
def place(
    stored: tl.tensor,
    slot: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
    CLASSES: tl.constexpr,
) -> tl.tensor:
    """Where an element is stored. Those of a one-hot vector share their index."""
    if CLASSES > 0:
        pointers = stored + slot * (WIDTH // CLASSES) + column // CLASSES
    else:
        pointers = stored + slot * WIDTH + column
    return pointers


@triton.jit
def spread(x: tl.tensor, column: tl.tensor, CLASSES: tl.constexpr) -> tl.tensor:
    """What was loaded from `place`, with a one-hot index as its element of the vector."""
    if CLASSES > 0:
        x = (x == column % CLASSES + 1).to(tl.int8)
    return x


@triton.jit
def bits_of(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float64:
        x = x.to(tl.int64, bitcast=True)
    elif x.dtype == tl.float32:
        x = x.to(tl.int32, bitcast=True)
    elif x.dtype == tl.float16 or x.dtype == tl.bfloat16:
        x = x.to(tl.int16, bitcast=True)
    return x


@triton.jit
def filled(pointers: tl.tensor, VALUE: tl.constexpr) -> tl.tensor:
    """A block that can be stored at `pointers`."""
    return convert(tl.full(pointers.shape, VALUE, tl.float32), pointers.dtype.element_ty)


@triton.jit
def nan() -> tl.tensor:
    """Not a global, since Triton checks at each launch that those still equal themselves."""
    return tl.full((), 0x7FC00000, tl.int32).to(tl.float32, bitcast=True)
