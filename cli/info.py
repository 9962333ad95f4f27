"""Describe a bundle, and check its files."""

from argparse import ArgumentParser, Namespace

import msgspec

from specdec.engines.building.targets import describe
from specdec.engines.bundle import Bundle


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
    rows = {
        "Model": f"{model.name} ({model.family}, {model.parameters:,} parameters, {model.vocab_size:,} tokens)",
        "Precision": manifest.precision,
        "Drafter": f"{drafter}, draft lengths {', '.join(map(str, limits.draft_lengths))}",
        "Limits": f"{limits.source_length} source tokens, {limits.target_length} new, batch {limits.batch_size}",
        "Search": f"{'sampling' if manifest.generation.get('do_sample') else 'greedy'} by default{beams}",
        "Defaults": ", ".join(f"{name}={value!r:.60}" for name, value in manifest.generation.items()) or "none",
        "Input": "text or token ids" if manifest.tokenizer else "token ids only",
        **({"Languages": " ".join(manifest.languages.codes)} if manifest.languages else {}),
        "Engines": "\n           ".join(map(describe, manifest.engines)) or "none",
        "Files": f"{sum(file.size for file in manifest.files.values()) / 1e6:,.1f} MB, checksums match",
        "Format": f"version {manifest.format_version}",
    }
    for label, value in rows.items():
        print(f"{label:<10} {value}")
    return 0
