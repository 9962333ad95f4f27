"""Attention in a native program. `cache_prefix` starts the names of the caches."""

from specdec.export.graphs.native.ops import NativeOps, Operand
from specdec.export.model.transformer import Attend, Attention

# Caches are float16. Where calibration finds that too narrow, they hold keys and values divided by this.
_SHRINK = 1024.0


def attend_all(ops: NativeOps, lengths: Operand | None = None, margin: int | None = None) -> Attend[Operand]:
    """Each token sees its whole row, or with `lengths` the row's entry there plus `margin` of its tokens."""

    def attend(_: int, attention: Attention, qkv: Operand) -> Operand:
        return _attend(ops, "attend_all", attention, qkv, lengths=lengths, margin=margin)

    return attend


def attend_long(ops: NativeOps) -> Attend[Operand]:
    """The same for a speech encoder's long rows, in 16-bit integers."""
    return lambda _, attention, qkv: _attend(ops, "attend_long", attention, qkv)


def attend_output(ops: NativeOps, cache_prefix: str = "", first_layer: int = 0) -> Attend[Operand]:
    def attend(index: int, attention: Attention, qkv: Operand) -> Operand:
        return _attend(ops, "attend_output", attention, qkv, cache=f"{cache_prefix}self", layer=first_layer + index)

    return attend


def attend_source(ops: NativeOps, cache_prefix: str = "", first_layer: int = 0) -> Attend[Operand]:
    def attend(index: int, attention: Attention, q: Operand) -> Operand:
        return _attend(ops, "attend_source", attention, q, cache=f"{cache_prefix}cross", layer=first_layer + index)

    return attend


def store_source(
    ops: NativeOps, cache_prefix: str, index: int, attention: Attention, keys: Operand, values: Operand
) -> None:
    ops.emit(
        "store_source",
        keys=keys,
        key_column=keys.column,
        values=values,
        value_column=values.column,
        cache=f"{cache_prefix}cross",
        layer=index,
        **_shape(ops, attention),
    )


def _attend(ops: NativeOps, op: str, attention: Attention, x: Operand, **fields: Operand | int | str | None) -> Operand:
    if (bias := attention.distance_bias) is not None:
        fields |= {"distance_bias": ops.exact(bias.weight), "reach": len(bias.weight) // 2}
    width = attention.heads * attention.head_size
    return ops.compute(op, width, input=x, scale=float(attention.scale), **_shape(ops, attention), **fields)


def _shape(ops: NativeOps, attention: Attention) -> dict[str, int | float]:
    shrink = _SHRINK if attention in ops.overflows.wide else 1.0
    return {"heads": attention.heads, "head_size": attention.head_size, "shrink": shrink}
