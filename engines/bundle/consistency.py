"""What every manifest that export wrote has in common. Formats before 4 have no checksum, so this is their check."""

from collections.abc import Iterator

from specdec.engines.bundle.manifest import CPU_TARGET, PORTABLE_TARGET, GraphSpec, Limits, Manifest
from specdec.engines.bundle.signatures import cache_kind


def find_contradiction(manifest: Manifest) -> str | None:
    return next(_contradictions(manifest), None)


def _contradictions(manifest: Manifest) -> Iterator[str]:
    if manifest.format_version < 1:
        yield f"there is no format {manifest.format_version}"
    if (manifest.drafter == "neural") != (manifest.neural_drafter is not None):
        yield "drafter and neural_drafter disagree"
    if manifest.neural_drafter is not None and manifest.neural_drafter.block > manifest.limits.draft_length:
        yield "its drafter's block is longer than its draft lengths"
    if manifest.precision in ("fp32", "int8") and not manifest.cpu_graphs:
        yield f"it has no cpu_graphs, which every {manifest.precision} bundle has"
    if manifest.checksum is None and not manifest.examples:
        yield "it has no examples"
    for example in manifest.examples:
        if not (example.spread > 0 and example.source and 0 < len(example.target) == len(example.best)):
            yield "an example is incomplete"
        if len(example.source) > manifest.limits.source_length or len(example.target) > manifest.limits.target_length:
            yield "an example is longer than its limits"
    yield from (f"{name} is not among its files" for name in _named_files(manifest) if name not in manifest.files)
    yield from _tokens_outside_the_vocabulary(manifest)
    for graph in (*manifest.graphs.values(), *manifest.cpu_graphs.values()):
        yield from _misdescribed_caches(graph, manifest.limits)


def _named_files(manifest: Manifest) -> Iterator[str]:
    yield manifest.weights
    if manifest.tokenizer is not None:
        yield manifest.tokenizer.file
    for target in (PORTABLE_TARGET, CPU_TARGET, *(manifest.other_graphs or ())):
        yield from (graph.file for graph in manifest.graphs_for(target).values())
    for built in manifest.engines:
        yield from (engine.file for engine in built.engines.values())


def _tokens_outside_the_vocabulary(manifest: Manifest) -> Iterator[str]:
    model = manifest.model
    tokens = {
        "start_token": ([model.start_token], model.vocab_size),
        "an example's target": ([token for each in manifest.examples for token in each.target], model.vocab_size),
        "an example's source": (
            [token for each in manifest.examples for token in each.source],
            model.source_vocab_size or model.vocab_size,
        ),
    }
    for name, (ids, size) in tokens.items():
        if not all(0 <= token < size for token in ids):
            yield f"{name} is outside the vocabulary"


def _misdescribed_caches(graph: GraphSpec, limits: Limits) -> Iterator[str]:
    shapes = {spec.name: spec.shape for spec in graph.inputs if spec.role == "cache"}
    for name, shape in shapes.items():
        match shape:
            case (str(), int(heads), int(capacity), int(head_size)):
                if capacity != limits.cache_capacity(cache_kind(name), heads * head_size):
                    yield f"{name} was made for other limits"
    for spec in graph.outputs:
        updated = spec.name.removesuffix(".out")
        if updated in shapes and (spec.role, spec.aliases, spec.shape) != ("cache", updated, shapes[updated]):
            yield f"{spec.name} is not its input's memory"
