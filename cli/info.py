"""Describe a bundle, and check its files."""

from argparse import ArgumentParser, Namespace

import msgspec

from specdec.engines.backends.gpu.memory import device_memory, gigabytes
from specdec.engines.backends.gpu.ort_cuda_runner import OrtCudaRunner
from specdec.engines.building.targets import describe, install_line
from specdec.engines.bundle import Bundle
from specdec.engines.bundle.manifest import EngineSet, Manifest

_NEXT_LINE = "\n" + " " * 11


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE")
    parser.add_argument("--json", action="store_true", help="print the whole manifest")


def run(args: Namespace) -> int:
    bundle = Bundle.open(args.bundle)
    manifest = bundle.manifest
    for name in manifest.files:
        bundle.checked(name)
    if args.json:
        print(msgspec.json.format(msgspec.json.encode(manifest)).decode())
        return 0
    limits = manifest.limits
    model = manifest.model
    beams = f" (the checkpoint asks for {manifest.checkpoint_beams} beams)" if manifest.checkpoint_beams > 1 else ""
    drafter = f"{manifest.neural_drafter.design} and copy" if manifest.neural_drafter else manifest.drafter
    install = _NEXT_LINE.join(dict.fromkeys(map(install_line, manifest.engines)))
    rows = {
        "Model": f"{model.name} ({model.family}, {model.parameters:,} parameters, {model.vocab_size:,} tokens)",
        **({"Commit": model.commit} if model.commit else {}),
        "Precision": manifest.precision,
        "Drafter": f"{drafter}, draft lengths {', '.join(map(str, limits.draft_lengths))}",
        "Limits": f"{limits.source_length} source tokens, {limits.target_length} new, batch {limits.batch_size}",
        "Search": f"{'sampling' if manifest.generation.get('do_sample') else 'greedy'} by default{beams}",
        "Defaults": ", ".join(f"{name}={value!r:.60}" for name, value in manifest.generation.items()) or "none",
        "Input": "text or token ids" if manifest.tokenizer else "token ids only",
        **({"Languages": " ".join(manifest.languages.codes)} if manifest.languages else {}),
        "Engines": _NEXT_LINE.join(map(describe, manifest.engines)) or "none",
        **({"Install": install} if install else {}),
        "GPU memory": _NEXT_LINE.join(_memory(manifest, engines) for engines in (*manifest.engines, None)),
        "Files": f"{sum(file.size for file in manifest.files.values()) / 1e6:,.1f} MB, checksums match",
        "Format": f"version {manifest.format_version}",
    }
    for label, value in rows.items():
        print(f"{label:<10} {value}")
    return 0


def _memory(manifest: Manifest, engines: EngineSet | None) -> str:
    sizes = [
        f"{gigabytes(device_memory(manifest, engines, batch).total)} at batch {batch}"
        for batch in dict.fromkeys((manifest.limits.batch_size, 1))
    ]
    backend = f"{engines.kind} ({', '.join(engines.capabilities)})" if engines else OrtCudaRunner.name
    return f"about {' and '.join(sizes)} with {backend}"
