"""The encoder and the verifier as native programs."""

from specdec.engines.bundle.manifest import Limits
from specdec.engines.verifier.bounds import NO_BOUNDS
from specdec.export.graphs.native.attention import attend_all, attend_long, attend_output, attend_source, store_source
from specdec.export.graphs.native.ops import TOKEN_POSITIONS, NativeOps, Operand
from specdec.export.model.transformer import SpeechEncoder, Stack, Transformer


def write_encoder(ops: NativeOps, model: Transformer, cache_prefix: str = "") -> None:
    embedded = model.encoder.embed(ops, _source(ops, model.encoder), TOKEN_POSITIONS)
    states = model.encoder.forward(ops, embedded, attend_long(ops) if model.is_speech else attend_all(ops))
    if model.is_speech:
        ops.emit("save", input=states, tensor=ops.tensor("source_states", model.width))
    for index, (attention, (keys, values)) in enumerate(model.source_keys_values(ops, states)):
        store_source(ops, cache_prefix, index, attention, keys, values)


def _source(ops: NativeOps, encoder: Stack) -> Operand:
    if not isinstance(encoder, SpeechEncoder):
        ops.rows(tokens="source_ids", widths="source_lengths")
        return ops.tensor("source_ids")
    ops.rows(tokens="", widths="source_lengths")
    features = ops.tensor("source_features", encoder.frames, encoder.bins)
    return ops.compute("load_frames", encoder.bins, tensor=features, frames=encoder.frames, width=encoder.bins)


def write_verifier(ops: NativeOps, model: Transformer, limits: Limits, states_layer: int | None) -> None:
    """With `states_layer`, it also gives its final states and those entering that layer, for a drafter."""
    ops.rows(tokens="ids", widths="widths", positions="positions")
    embedded = model.decoder.embed(ops, ops.tensor("ids"), TOKEN_POSITIONS)
    entering: list[Operand] = []
    final = model.decoder.forward(ops, embedded, attend_output(ops), attend_source(ops), entering)
    if states_layer is not None:
        ops.emit("save", input=final, tensor=ops.tensor("states.final", model.width))
        ops.emit("save", input=entering[states_layer], tensor=ops.tensor("states.middle", model.width))
    if model.is_speech:
        ops.emit("end_if_unwanted")
        ops.tensor("bounds", len(NO_BOUNDS))
    ops.emit("verdict", input=ops.head(model.head, final), bounded=1 if model.is_speech else None)
    ops.tensor("logits", model.vocab_size)
    for name in ("edit_ids", "edit_factors"):
        ops.tensor(name, limits.state_rows * limits.edits)


def verifier_state(ops: NativeOps, name: str, limits: Limits, width: int) -> Operand:
    """For a drafter: from the input `name`, the verifier's state that produced each row's last token."""
    saved = ops.tensor(name, limits.state_rows, width)
    return ops.compute("restore", width, tensor=saved, indices=ops.tensor("state_rows"), width=width)


def spread(ops: NativeOps, x: Operand, parts: int = 1) -> Operand:
    """From a value for each row to one for each token. Of several `parts`, a token takes that of its offset."""
    return ops.compute("spread", x.width // parts, input=x, parts=parts)
