"""The inputs and outputs of each kind of graph. Export writes graphs to these signatures, and the runtime fills them.

The dynamic axes:

    batch    rows of a pass; row i uses cache slot i
    width    tokens in a row: the last accepted one, then the draft
    source   positions of the longest source
    filled   positions of the self-attention KV caches that a pass on a GPU reads
    edits    tokens that the rules ban or penalize at one position
    span     the output so far and a block of masks
    tokens   in a packed pass, the tokens of all rows
    sources  in a packed pass, the rows of cross-attention: `batch`, or 1 if all rows have one source
    queries  in a packed pass, the tokens in each row of cross-attention
    top      the likeliest tokens that a search is given
    sources_tokens  in a native encoder's pass, the tokens of all sources

A native program keeps its caches to itself. An ONNX graph has two more kinds of input, whose number depends on the
model, and which the back end supplies:

    KIND.key.LAYER, KIND.value.LAYER   KV caches, [slots, heads, capacity, head size], updated in place as NAME.out.
                                       In PADDED a cross cache is [source, batch * heads, head size] instead
    NAME.rows                          on a CPU, the embedding of each id in the input NAME, read from the weights file
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from specdec.engines.bundle.manifest import DataType, GraphSpec, NeuralDrafterInfo, Role, TensorSpec

FIXED = None  # in a shape: a size that the model decides, such as its vocabulary's


class DeclaredTensor(NamedTuple):
    """One input or output of a signature."""

    name: str
    shape: tuple[str | int | None, ...]
    dtype: DataType = "int32"
    role: Role = "host"
    optional: bool = False  # some graphs lack it, such as an input that their model never reads

    def sized(self, *sizes: int) -> TensorSpec:
        """Return this tensor's spec, with `sizes` in the places that are FIXED."""
        given = iter(sizes)
        shape = tuple(next(given) if size is FIXED else size for size in self.shape)
        return TensorSpec(self.name, self.dtype, shape, self.role)

    def describes(self, spec: TensorSpec) -> bool:
        if (spec.dtype, spec.role, len(spec.shape)) != (self.dtype, self.role, len(self.shape)):
            return False
        return all(
            isinstance(found, int) if declared is FIXED else found == declared
            for declared, found in zip(self.shape, spec.shape, strict=True)
        )


@dataclass(frozen=True)
class Signature:
    """The inputs and outputs that a graph must have."""

    inputs: tuple[DeclaredTensor, ...] = ()
    outputs: tuple[DeclaredTensor, ...] = ()
    caches: tuple[str, ...] = ()  # the kinds of cache that the graph reads or writes
    reads_features: bool = False  # the encoder reads audio features rather than token ids
    accepts_drafts: bool = False  # the verifier does greedy acceptance itself

    def __add__(self, other: "Signature") -> "Signature":
        return Signature(
            self.inputs + other.inputs,
            self.outputs + other.outputs,
            self.caches + other.caches,
            self.reads_features or other.reads_features,
            self.accepts_drafts or other.accepts_drafts,
        )

    def mismatch(self, graph: GraphSpec) -> str | None:
        """Say how a graph differs from this signature, if it does. An input that nobody fills would hold stale data."""
        return self._compare("input", self.inputs, graph.inputs) or self._compare("output", self.outputs, graph.outputs)

    def _compare(self, side: str, declared: Sequence[DeclaredTensor], found: Sequence[TensorSpec]) -> str | None:
        by_name = {tensor.name: tensor for tensor in declared}
        for spec in found:
            is_cache = spec.role in ("cache", "encoded") and cache_kind(spec.name) in self.caches
            is_embedding = spec.table is not None and spec.table[0] in by_name
            if is_cache or is_embedding:
                continue
            if spec.name not in by_name:
                return f"has the unknown {side} {spec.name}"
            if not by_name[spec.name].describes(spec):
                return f"has another type or shape for the {side} {spec.name}"
        present = {spec.name for spec in found}
        missing = [tensor.name for tensor in declared if tensor.name not in present and not tensor.optional]
        return f"lacks the {side} {missing[0]}" if missing else None


def cache_kind(name: str) -> str:
    """Return self, cross, drafter_self or drafter_cross. All caches of one kind are filled to the same length."""
    return name.partition(".")[0]


class Layout(NamedTuple):
    """How a set of graphs arranges the rows of a pass. Each layout has a verifier class that fills its inputs."""

    encoder: Signature
    verifier: Signature
    attention: Signature  # what a drafter takes besides its own inputs, if it attends to caches
    token_axes: tuple[str | int, ...]  # the leading axes of every verifier output that has an entry per token
    acceptance: Signature = Signature()  # added to the verifier, if a drafter reads its states
    ranking: Signature | None = None  # a further graph, which reads the verifier's logits
    speech_outputs: Signature = Signature()  # added to a speech model's encoder
    speech_verifier: Signature = Signature()  # added to a speech model's verifier


_EACH_TOKEN = ("batch", "width")

_SOURCE_IDS = DeclaredTensor("source_ids", ("batch", "source"))
_SOURCE_LENGTHS = DeclaredTensor("source_lengths", ("batch",))
_POSITIONS = DeclaredTensor("positions", ("batch",))  # of each row's first token: the filled length of its self caches
_IDS = DeclaredTensor("ids", _EACH_TOKEN)

# A value that is computed from a shape would come from the host, and so could not be in a CUDA graph.
# These inputs supply such values instead.
_SOURCE_RANGE = DeclaredTensor("source_range", ("source",))  # 0, 1, 2, ...
_FILLED_RANGE = DeclaredTensor("filled_range", ("filled",))
_WIDTH_RANGE = DeclaredTensor("width_range", ("width",))
_TOP_RANGE = DeclaredTensor("top_range", ("top",))
_ID_POSITIONS = DeclaredTensor("id_positions", _EACH_TOKEN)  # positions[row] + 0, 1, 2, ...

_EDIT_IDS = DeclaredTensor("edit_ids", (*_EACH_TOKEN, "edits"))
_EDIT_FACTORS = DeclaredTensor("edit_factors", (*_EACH_TOKEN, "edits"), "float32")  # a penalty, or 0 for a ban
_LOGITS = DeclaredTensor("logits", (*_EACH_TOKEN, FIXED), "float32", "device")  # before the edits
_BEST = DeclaredTensor("best", _EACH_TOKEN)  # the best token to follow each
_NEXT_IDS = DeclaredTensor("next_ids", _EACH_TOKEN)  # the drafted token that follows each
_FORCED_IDS = DeclaredTensor("forced_ids", _EACH_TOKEN)  # the token that the rules force after each, or NOT_FORCED
NOT_FORCED = -1

# A speech model's encoder reads these in place of `source_ids`: a whole window of frames for each row.
_SOURCE_FEATURES = DeclaredTensor("source_features", ("batch", FIXED, FIXED), "float32")
_BOUNDS = DeclaredTensor("bounds", (*_EACH_TOKEN, FIXED))  # the four numbers of the verifier's `Bounds`
_BEST_LOGPROBS = DeclaredTensor("best_logprobs", _EACH_TOKEN, "float32")  # among the tokens that the rules allow


def _alignment_queries(*token_axes: str | int) -> DeclaredTensor:
    """Each token's cross-attention queries in the alignment heads, side by side. A bundle of format 7 lacks them."""
    return DeclaredTensor("alignment_queries", (*token_axes, FIXED), "float32", optional=True)


_PADDED_VERDICT = Signature(
    inputs=(_IDS, _NEXT_IDS, _EDIT_IDS, _EDIT_FACTORS),
    outputs=(
        _LOGITS,
        _BEST,
        DeclaredTensor("scores", _EACH_TOKEN, "float32"),  # the best token's logit
        DeclaredTensor("ranks", _EACH_TOKEN),  # how many tokens beat the one in next_ids
        DeclaredTensor("gaps", _EACH_TOKEN, "float32"),  # how far that token's logit is below the best
    ),
)

# Greedy acceptance, so that a drafter can run right after the verifier, before the host has seen the verdicts.
_ACCEPTANCE = Signature(
    inputs=(
        _FORCED_IDS,
        DeclaredTensor("draft_lengths", ("batch",)),
        DeclaredTensor("first_state_rows", ("batch",)),  # of each row's first token
    ),
    outputs=(
        DeclaredTensor("next.positions", ("batch",)),
        DeclaredTensor("next.last_ids", ("batch", 1)),
        DeclaredTensor("next.state_rows", ("batch", 1)),
    ),
    accepts_drafts=True,
)

# Reduces the logits to what beams, sampling and `logprobs` need. It runs right after the verifier, if a row asks.
_RANKING = Signature(
    inputs=(
        *(_LOGITS, _BEST, _NEXT_IDS, _FORCED_IDS, _EDIT_IDS, _EDIT_FACTORS, _TOP_RANGE),
        DeclaredTensor("is_beam", ("batch",)),  # 1 if the row's edits and scores are of log-probabilities, not logits
    ),
    outputs=(
        DeclaredTensor("top_ids", (*_EACH_TOKEN, "top")),  # the likeliest first
        DeclaredTensor("top_scores", (*_EACH_TOKEN, "top"), "float32"),  # after the edits
        DeclaredTensor("top_logprobs", (*_EACH_TOKEN, "top"), "float32"),  # before the edits
        DeclaredTensor("normalizers", _EACH_TOKEN, "float32"),  # the log-sum-exp of all scores
        DeclaredTensor("named_logprobs", (*_EACH_TOKEN, 3), "float32"),  # of best, next_ids and forced_ids
    ),
)

# When a graph runs right after the verifier, these inputs are copied on the device from the verifier's outputs.
FROM_VERIFIER = {
    "positions": "next.positions",
    "last_ids": "next.last_ids",
    "state_rows": "next.state_rows",
    "best": "best",
}

_PADDED_ENCODER = Signature((_SOURCE_IDS, _SOURCE_LENGTHS, _SOURCE_RANGE))
_PADDED_ATTENTION = Signature((_POSITIONS, _WIDTH_RANGE, _FILLED_RANGE, _SOURCE_LENGTHS, _SOURCE_RANGE))
_ID_POSITIONS_ATTENTION = Signature((_POSITIONS, _ID_POSITIONS, _SOURCE_LENGTHS, _SOURCE_RANGE))

# Every row is as wide as the widest. The graph applies the rules and finds the best tokens itself.
PADDED = Layout(
    encoder=_PADDED_ENCODER,
    verifier=_PADDED_ATTENTION + _PADDED_VERDICT,
    attention=_PADDED_ATTENTION,
    token_axes=_EACH_TOKEN,
    acceptance=_ACCEPTANCE,
    ranking=_RANKING,
    speech_verifier=Signature((_BOUNDS,), (_BEST_LOGPROBS, _alignment_queries(*_EACH_TOKEN))),
)

# The padded layout of bundle format 1. A pass reads all of each self cache, and copies part of each cross cache.
FIRST_PADDED = Layout(
    encoder=_PADDED_ENCODER,
    verifier=_ID_POSITIONS_ATTENTION + _PADDED_VERDICT,
    attention=_ID_POSITIONS_ATTENTION,
    token_axes=_EACH_TOKEN,
)

# The rows' tokens lie end to end, and sources are encoded one at a time, so that no matrix product computes padding.
PACKED = Layout(
    encoder=Signature((_SOURCE_IDS,)),
    verifier=Signature(
        inputs=(
            DeclaredTensor("ids", (1, "tokens")),
            DeclaredTensor("id_positions", (1, "tokens"), optional=True),  # T5 has no position embeddings
            _POSITIONS,
            DeclaredTensor("source_lengths", ("sources",)),
            # Indices that spread the tokens into a rectangle for attention, and collect them again.
            DeclaredTensor("self.spread", ("batch", "width", 2), "int64"),
            DeclaredTensor("self.collect", (1, "tokens", 2), "int64"),
            DeclaredTensor("cross.spread", ("sources", "queries", 2), "int64"),
            DeclaredTensor("cross.collect", (1, "tokens", 2), "int64"),
        ),
        outputs=(DeclaredTensor("logits", (1, "tokens", FIXED), "float32"),),
    ),
    attention=Signature((_POSITIONS, _SOURCE_LENGTHS)),
    token_axes=(1, "tokens"),
    speech_verifier=Signature(outputs=(_alignment_queries(1, "tokens"),)),
)

# The bits of a row's entry in `wants`, as verdict.cpp reads them. The best token and its score are always given.
WANTS_LOGITS = 1
WANTS_RANKS = 2  # and gaps
WANTS_TOP = 4  # the row's edits then apply to log-probabilities, and show only in `top_scores`
WANTS_NOTHING = 8  # if no row of a speech model's pass wants a verdict, the pass ends before the head
WANTS_WHOLE_HEAD = 16  # an int8 head is not screened. WANTS_LOGITS and WANTS_RANKS imply it

MAX_TOP = 128  # the largest size of the axis `top`
SCREENED_TOP = 16  # a screened int8 head scores at least this many of a beam's likeliest tokens

_ALL_TOKENS = ("tokens",)

# Rows and sources lie end to end, in attention too. A tensor means the same as the one of that name in PADDED.
NATIVE = Layout(
    encoder=Signature((DeclaredTensor("source_ids", ("sources_tokens",)), _SOURCE_LENGTHS)),
    verifier=Signature(
        inputs=(
            DeclaredTensor("ids", _ALL_TOKENS),
            DeclaredTensor("widths", ("batch",)),
            _POSITIONS,
            _SOURCE_LENGTHS,
            DeclaredTensor("wants", ("batch",)),
            DeclaredTensor("edit_counts", _ALL_TOKENS),  # how many entries of the next two inputs belong to each token
            DeclaredTensor("edit_ids", (FIXED,)),
            DeclaredTensor("edit_factors", (FIXED,), "float32"),
        ),
        outputs=(
            DeclaredTensor("logits", ("tokens", FIXED), "float32"),
            DeclaredTensor("best", _ALL_TOKENS),
            DeclaredTensor("scores", _ALL_TOKENS, "float32"),
            DeclaredTensor("ranks", _ALL_TOKENS),  # of the token that follows in the row
            DeclaredTensor("gaps", _ALL_TOKENS, "float32"),
            DeclaredTensor("top_ids", ("tokens", "top")),  # the likeliest first
            DeclaredTensor("top_scores", ("tokens", "top"), "float32"),  # their log-probabilities, after the edits
            DeclaredTensor("top_logprobs", ("tokens", "top"), "float32"),  # before the edits
        ),
    ),
    attention=PACKED.attention,
    token_axes=_ALL_TOKENS,
    # Training reads the encoder's states here, which is several times faster than computing them in torch.
    speech_outputs=Signature(outputs=(DeclaredTensor("source_states", ("sources_tokens", FIXED), "float32"),)),
    speech_verifier=Signature(
        (_BOUNDS._replace(shape=("tokens", FIXED)),),
        (_BEST_LOGPROBS._replace(shape=_ALL_TOKENS), _alignment_queries(*_ALL_TOKENS)),
    ),
)

# Every drafter's outputs. For position 0, the previous token is the last accepted one, whatever j is.
_DRAFT = Signature(
    outputs=(
        DeclaredTensor("candidates", (*_EACH_TOKEN, FIXED)),  # each position's likeliest tokens
        DeclaredTensor("follow", (*_EACH_TOKEN, FIXED)),  # which to draft after the previous position's j-th
        DeclaredTensor("chances", (*_EACH_TOKEN, FIXED), "float32"),  # the probability that this choice is right
    )
)

_OFFSETS = DeclaredTensor("offsets", _EACH_TOKEN)  # which mask a position holds
_EXTRA_IDS = DeclaredTensor("extra_ids", ("batch", FIXED))  # source tokens that may be drafted besides the shortlist
_LAST_IDS = DeclaredTensor("last_ids", ("batch", 1))  # the last accepted token
_STATE_ROWS = DeclaredTensor("state_rows", ("batch", 1))  # the row of the states below that produced that token

# The verifier leaves these on the device, a row for each token of its last pass.
_FINAL_STATES = DeclaredTensor("states.final", (FIXED, FIXED), "float32", "device")  # after its last norm
_MIDDLE_STATES = DeclaredTensor("states.middle", (FIXED, FIXED), "float32", "device")  # entering one of its layers

_OWN_CACHES = ("drafter_self", "drafter_cross")


def _for_speech(layout: Layout) -> Layout:
    inputs = tuple(_SOURCE_FEATURES if each.name == "source_ids" else each for each in layout.encoder.inputs)
    return layout._replace(
        encoder=Signature(inputs, reads_features=True) + layout.speech_outputs,
        verifier=layout.verifier + layout.speech_verifier,
        ranking=layout.ranking and layout.ranking + Signature((_BOUNDS,)),
    )


def graph_signatures(layout: Layout, drafter: NeuralDrafterInfo | None, speech: bool = False) -> dict[str, Signature]:
    """Return each graph's signature by name, for a bundle with this neural drafter."""
    if speech:
        layout = _for_speech(layout)
    graphs = {
        "encoder": layout.encoder + Signature(caches=("cross",)),
        "verifier": layout.verifier + Signature(caches=("self", "cross")),
    }
    states = tuple(tensor._replace(shape=(*layout.token_axes, FIXED)) for tensor in (_FINAL_STATES, _MIDDLE_STATES))
    if layout.ranking is not None:
        graphs["ranking"] = layout.ranking
    if drafter is None:
        return graphs
    own_encoder = layout.encoder + Signature(caches=("drafter_cross",))
    match drafter.design:
        case "attached":
            graphs["verifier"] += Signature(outputs=states) + layout.acceptance
            inputs = _OFFSETS, _EXTRA_IDS, _LAST_IDS, _STATE_ROWS, _FINAL_STATES, _MIDDLE_STATES
            graphs["drafter"] = Signature(inputs, caches=("self", "cross")) + layout.attention + _DRAFT
        case "heads":
            graphs["verifier"] += Signature(outputs=states) + layout.acceptance
            graphs["drafter"] = Signature((_OFFSETS, _EXTRA_IDS, _STATE_ROWS, _FINAL_STATES)) + _DRAFT
        case "independent":
            graphs["drafter_encoder"] = own_encoder
            graphs["drafter"] = Signature((_IDS, _OFFSETS, _EXTRA_IDS), caches=_OWN_CACHES) + layout.attention + _DRAFT
        case "autoregressive":
            if drafter.shares_encoder:
                graphs["encoder"] += Signature(caches=("drafter_cross",))
            else:
                graphs["drafter_encoder"] = own_encoder
            graphs["drafter"] = Signature((_IDS,), caches=_OWN_CACHES) + layout.attention + _DRAFT
        case "block":  # padded in every layout; its `id_positions` say which masks to read
            draft_ids = DeclaredTensor("draft_ids", ("batch", "span"))  # the output so far, then masks
            span_range = DeclaredTensor("span_range", ("span",))  # 0, 1, 2, ...
            graphs["drafter_encoder"] = _PADDED_ENCODER + Signature(caches=("drafter_cross",))
            graphs["drafter"] = (
                Signature((draft_ids, span_range), caches=("drafter_cross",)) + _ID_POSITIONS_ATTENTION + _DRAFT
            )
    return graphs
