"""The fields that describe an attention to a native instruction."""

from specdec.export.graphs.native.ops import Field, NativeOps, Operand
from specdec.export.model.transformer import Attention

# The KV caches are float16. Where calibration finds that they would overflow, keys and values are divided by this.
_SHRINK = 1024.0


def attend(ops: NativeOps, op: str, attention: Attention, x: Operand, **fields: Field) -> Operand:
    if (bias := attention.distance_bias) is not None:
        fields |= {"distance_bias": ops.exact(bias.weight), "reach": len(bias.weight) // 2}
    width = attention.heads * attention.head_size
    return ops.compute(op, width, input=x, scale=float(attention.scale), **head_fields(ops, attention), **fields)


def head_fields(ops: NativeOps, attention: Attention) -> dict[str, Field]:
    shrink = _SHRINK if attention in ops.overflows.in_float32 else 1.0
    return {"heads": attention.heads, "head_size": attention.head_size, "shrink": shrink}
