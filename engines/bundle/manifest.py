"""The schema of a bundle's manifest.json, and of its native programs. docs/bundle.md gives an overview."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import replace

FORMAT = "specdec-bundle"
FORMAT_VERSION = 8

# The two targets whose graphs have a key of their own in the manifest.
PORTABLE_TARGET = "portable"
CPU_TARGET = "cpu"

NATIVE_TARGET = "native"  # under `other_graphs`

Precision = Literal["fp32", "int8", "fp16", "bf16"]
Positive = Annotated[int, Meta(ge=1)]

# host:    written or read by the host around each run
# cache:   a KV cache, with a slot for each hypothesis; stays on the device
# encoded: an encoder's keys or values, which the back end copies into the slots of the cache of that name
# device:  stays on the device unless it is asked for
# rows:    rows of an embedding table in the weights file, read before each run for the ids in another input
Role = Literal["host", "cache", "encoded", "device", "rows"]

DataType = Literal["float32", "int32", "int64", "float16", "bfloat16", "int8"]
ITEM_BYTES = {"float32": 4, "int32": 4, "int64": 8, "float16": 2, "bfloat16": 2, "int8": 1}


class TensorSpec(Struct, frozen=True, omit_defaults=True):
    """One input or output of a graph. Tensors with the same name share a buffer, even in different graphs."""

    name: str
    dtype: DataType
    shape: tuple[int | str, ...]  # a string names a dynamic axis, or a multiple of one such as "batch*16"
    role: Role = "host"
    aliases: str | None = None  # the input that this output updates in place
    table: tuple[str, int] | None = None  # for "rows": the input that holds the ids, and the table's file offset

    @property
    def buffer(self) -> str:
        return self.aliases or self.name

    @property
    def axes(self) -> list[str]:
        return [size.partition("*")[0] for size in self.shape if isinstance(size, str)]

    def resolve(self, axes: Mapping[str, int]) -> tuple[int, ...]:
        """Return the shape when the dynamic axes have these sizes."""
        return tuple(_dynamic_size(size, axes) if isinstance(size, str) else size for size in self.shape)

    def nbytes(self, axes: Mapping[str, int]) -> int:
        total = ITEM_BYTES[self.dtype]
        for size in self.resolve(axes):
            total *= size
        return total


def _dynamic_size(size: str, axes: Mapping[str, int]) -> int:
    axis, _, factor = size.partition("*")
    return axes[axis] * int(factor) if factor else axes[axis]


class GraphSpec(Struct, frozen=True, omit_defaults=True):
    """One ONNX graph or native program."""

    file: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    weight_bytes: int | None = None  # the GPU memory that its weights take in ONNX Runtime

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        return self.inputs + self.outputs

    @property
    def axes(self) -> set[str]:
        return {axis for spec in self.inputs for axis in spec.axes}

    def tensor(self, name: str) -> TensorSpec:
        return next(spec for spec in self.tensors if spec.name == name)


class Limits(Struct, frozen=True):
    """The largest shapes that a bundle was exported for."""

    source_length: Positive  # tokens, special ones included
    target_length: Positive  # new tokens
    batch_size: Positive
    draft_lengths: Annotated[tuple[Positive, ...], Meta(min_length=1)]
    edits: Positive  # tokens that the generation rules may ban or penalize at one position
    shortest_source: Positive = 1  # for a speech model, whose sources all have one length, that length
    encoder_windows: Positive = 1  # for a speech model, the most windows in one pass of its encoder on a GPU

    @property
    def draft_length(self) -> int:
        return max(self.draft_lengths)

    @property
    def state_rows(self) -> int:
        """The rows in a buffer of the verifier's states: one for each token of the largest step, and one of zeros."""
        return self.batch_size * (self.draft_length + 1) + 1

    def cache_capacity(self, kind: str, values_per_token: int) -> int:
        """Count a KV cache's positions: the longest sequence plus a whole step, so that no write passes the end."""
        longest = self.target_length if kind.endswith("self") else self.source_length
        needed = longest + self.draft_length + 1
        # TensorRT needs each slot to be aligned to 256 bytes, which is 128 values of the narrowest type.
        multiple = max(128 // math.gcd(128, values_per_token), 8)
        return multiple * math.ceil(needed / multiple)


class ModelInfo(Struct, frozen=True):
    """The checkpoint that the bundle was exported from."""

    name: str
    family: str
    parameters: int
    vocab_size: Positive
    start_token: int
    source_vocab_size: Positive | None = None  # only if the source has a vocabulary of its own
    pad_token: int | None = None
    commit: str | None = None  # on Hugging Face
    subfolder: str | None = None


Scheme = Literal["tokenizers", "sentencepiece", "bytes", "pieces", "subword-nmt", "gpt2"]


class TokenizerInfo(Struct, frozen=True):
    """The bundle's tokenizer file, and the settings to use it with."""

    file: str
    scheme: Scheme
    before: tuple[int, ...]  # the special tokens around every source, not counting a language code
    after: tuple[int, ...]
    clean_up_spaces: bool = False
    split_special_tokens: bool = False
    unknown: int | None = None  # the token for text that the vocabulary lacks
    truncation_side: Literal["left", "right"] = "right"
    truncation_length: Positive | None = None  # if the tokenizer cuts a source shorter than the bundle's limit
    language: str | None = None  # of the source, if the model reads only one and says which


class Languages(Struct, frozen=True):
    """How a multilingual model is told its languages."""

    codes: dict[str, int]
    source: Literal["before", "after"] | None  # where the source's code goes, if it has one
    target: Literal["first token", "start token", "before source"]


class SpeechInfo(Struct, frozen=True):
    """How a speech model is told what to do. It reads windows of `2 * source_length` frames."""

    bins: Positive  # in a frame of log-mel features
    languages: dict[str, int]  # the token for each language code; empty if the model knows only English
    language_names: dict[str, str]  # the code for each name; a language's usual name comes first
    tasks: dict[str, int]
    previous: int  # the token that starts earlier text
    no_speech: int
    no_timestamps: int  # the timestamp tokens follow this one
    latest_start: int | None  # the highest timestamp that may open a window, counted from the first
    defaults: dict[str, Any] = {}  # options that only a transcription has
    timestamp_count: Positive = 1501  # any tokens after the timestamps are words that a fine-tune added
    voice_detector: str | None = None  # Silero VAD's file; a bundle of format 7 has none
    # The cross-attention heads that word times come from, each as (layer, head). A bundle of format 7 has none.
    alignment_heads: tuple[tuple[int, int], ...] = ()

    @property
    def timestamps(self) -> range:
        return range(self.no_timestamps + 1, self.no_timestamps + 1 + self.timestamp_count)


# The ways to call a drafter's graph, each named after the first design that uses it. signatures.py declares them.
Convention = Literal["attached", "independent", "heads", "autoregressive", "block"]


class TrainingScore(Struct, frozen=True):
    """What `specdec train` measured on held-out text."""

    minutes: float
    tokens_per_step: float
    copy_tokens_per_step: float | None = None  # the copy drafter's, if the drafter's file says

    def __str__(self) -> str:
        copying = "" if self.copy_tokens_per_step is None else f" (copying: {self.copy_tokens_per_step:.2f})"
        return f"{self.tokens_per_step:.2f} tokens a step on held-out text{copying}, after {self.minutes:.1f} minutes"


class NeuralDrafterInfo(Struct, frozen=True):
    """What the runtime needs to know to call a neural drafter."""

    design: Convention  # its calling convention, which may be named after another design
    block: Positive  # the longest draft
    shortlist: tuple[int, ...] = ()  # the tokens that it can always draft
    extras: int = 0  # how many further tokens it can draft, taken from each request's source
    mask: int = 0  # the block design's mask token
    score: TrainingScore | None = None
    shares_encoder: bool = False  # the verifier's encoder also fills the drafter's cross-attention KV caches


class Example(Struct, frozen=True):
    """What the checkpoint itself computes for one source and target, with no generation rules."""

    source: tuple[int, ...]  # for a speech model, the one number that its features are computed from
    target: tuple[int, ...]
    logits: tuple[float, ...]  # of the target's tokens
    best: tuple[float, ...]  # the highest logit at each position
    spread: float  # the logits' standard deviation, which tolerances are relative to


class FileInfo(Struct, frozen=True):
    size: int
    xxh3: str


class AxisRange(Struct, frozen=True, array_like=True):
    min: int
    opt: int
    max: int


Profile = dict[str, AxisRange]  # by dynamic axis
EngineKind = Literal["tensorrt", "tensorrt-rtx"]


class Engine(Struct, frozen=True):
    """One TensorRT engine. It has the inputs and outputs of the graph with the same name."""

    file: str
    profiles: tuple[Profile, ...]
    build_seconds: float
    scratch_bytes: tuple[int, ...] = ()  # for each profile at its largest shape, if the builder reported it


class EngineSet(Struct, frozen=True):
    """An engine for each graph, all built with one TensorRT for the same GPUs."""

    kind: EngineKind
    version: str
    capabilities: tuple[str, ...]
    gpu: str | None  # the GPU that they were built on, if building needed one
    platform: str
    engines: dict[str, Engine]
    # These two hold for classic TensorRT only if its builder was asked for them. They always hold for TensorRT-RTX.
    any_gpu_of_capability: bool = False  # they run on other models of GPU than `gpu`
    scratch_follows_shape: bool = False  # a small batch needs less scratch memory than the profile's largest
    is_default_build: bool = False  # export built them by default, with no GPU present or named


class Manifest(Struct, frozen=True, kw_only=True):
    """The content of a bundle's manifest.json."""

    format: str = FORMAT
    format_version: int = FORMAT_VERSION
    model: ModelInfo
    precision: Precision
    limits: Limits
    generation: dict[str, Any]  # request options: the checkpoint's settings, the prefix and the languages
    defaults: dict[str, Any] = {}  # request options that were given at export, and override `generation`
    checkpoint_beams: int = 1  # what the checkpoint asks for; `generation` has them too if the bundle uses them
    tokenizer: TokenizerInfo | None
    languages: Languages | None = None
    speech: SpeechInfo | None = None
    drafter: Literal["none", "copy", "neural"]
    neural_drafter: NeuralDrafterInfo | None = None
    weights: str
    weight_types: dict[str, int] = {}  # in fp32: how many weights of matrices and tables are stored in each type
    graphs: dict[str, GraphSpec]  # standard operators only, for TensorRT and CUDA
    cpu_graphs: dict[str, GraphSpec]  # the same model on fused CPU operators; before format 8, none in 16 bits
    other_graphs: dict[str, dict[str, GraphSpec]] | UnsetType = UNSET  # by target; written only if there are any
    engines: tuple[EngineSet, ...] = ()
    examples: tuple[Example, ...] = ()
    files: dict[str, FileInfo] = {}
    checksum: str | None = None  # of all the other values
    # Only upgrade.py sets these, and they are never stored. UNSET counts as False.
    has_first_padded_layout: bool | UnsetType = UNSET  # the portable graphs are in FIRST_PADDED rather than PADDED
    misreads_inner_padding: bool | UnsetType = UNSET  # the encoder gives wrong positions after a <pad> in a source

    @property
    def copies(self) -> bool:
        """Whether the copy drafter runs. It runs beside a neural drafter too, but needs a shared vocabulary."""
        return self.drafter != "none" and self.model.source_vocab_size is None

    @property
    def default_beams(self) -> int:
        """The checkpoint's beams if the bundle uses them by default, and otherwise 1."""
        return int(self.generation.get("num_beams", 1))

    @property
    def is_for_gpus(self) -> bool:
        """Whether the precision is one that people choose for a GPU. A CPU runs such a bundle too, in float32."""
        return self.precision in ("fp16", "bf16")

    @property
    def has_narrowed_weights(self) -> bool:
        """Whether the graphs widen some weights from 16 bits to float32 before they use them."""
        return bool(self.weight_types.keys() - {"float32"})

    @property
    def weight_types_text(self) -> str:
        """Describe `weight_types`, as in "60,492,288 weights in bfloat16"."""
        return ", ".join(f"{count:,} weights in {name}" for name, count in self.weight_types.items())

    @property
    def truncation_length(self) -> int:
        """Where `truncate` cuts a source."""
        return (self.tokenizer and self.tokenizer.truncation_length) or self.limits.source_length

    def graphs_for(self, target: str) -> dict[str, GraphSpec]:
        """Return a target's graphs by name. The result is empty if the bundle has none for that target."""
        by_target = {PORTABLE_TARGET: self.graphs, CPU_TARGET: self.cpu_graphs, **(self.other_graphs or {})}
        return by_target.get(target, {})

    def with_graphs(self, target: str, graphs: dict[str, GraphSpec]) -> "Manifest":
        if target == PORTABLE_TARGET:
            return replace(self, graphs=graphs)
        if target == CPU_TARGET:
            return replace(self, cpu_graphs=graphs)
        return replace(self, other_graphs={**(self.other_graphs or {}), target: graphs})


# The field "op" names the operation. The other fields are sizes, offsets into the weights file, and names of values
# and tensors. The extension checks them as it loads the program.
Instruction = dict[str, int | float | str]


class Program(Struct, frozen=True, forbid_unknown_fields=True):
    """A native program's file. The first three fields name the tensors that say how a pass's tokens form rows."""

    tokens: str  # has an entry for each token; if empty, the widths say how many there are
    widths: str  # if empty, all rows are equally wide
    positions: str  # of each row's first token; if empty, all start at 0
    instructions: list[Instruction]
