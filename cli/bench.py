"""Time decoding with and without speculation, and against other libraries."""

import dataclasses
import json
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from specdec.cli import arguments
from specdec.cli.arguments import UsageError, positive
from specdec.engines.bundle import Bundle
from specdec.engines.bundle.manifest import Manifest, Precision
from specdec.engines.errors import MissingExtraError
from specdec.engines.threads import default_threads
from specdec.runtime import Decoder
from specdec.runtime.options import Options, bundle_defaults
from specdec.runtime.options.schema import ALL_OPTIONS
from specdec.runtime.records.files import read_with_references
from specdec.runtime.records.record import Record
from specdec.tools.bench.timing import time_in_turns, ways_to_compare, with_beams, without_beams
from specdec.tools.tables import FigureTable

EXAMPLE = "specdec bench t5 -i sentences.txt --against google-t5/t5-small"

_TEXT_PEERS = ("ctranslate2", "transformers")
_SPEECH_PEERS = ("faster-whisper",)
_COLUMNS = {
    "ms per text": "{system}",
    "total": "{ms:.1f}",
    "encode": "{encode_ms:.1f}",
    "draft": "{draft_ms:.1f}",
    "verify": "{verify_ms:.1f}",
    "other": "{other_ms:.1f}",
    "tokens per step": "{tokens_per_step:.2f}",
    "acceptance rate": "{acceptance:.0%}",
}
_PEER_COLUMNS = {
    "": "{system}",
    "ms per text": "{ms:.1f}",
    "speed": "{speed:.2f}x",
    "encode ms": "{encode_ms:.1f}",
    "tokens": "{tokens_per_text:.1f}",
    "per step": "{tokens_per_step:.2f}",
    "start s": "{start_seconds:.2f}",
    "peak MB": "{peak_mb:.0f}",
    "memory": "{memory:.2f}x",
}
_SEARCH_COLUMNS = {
    "": "{system}",
    "ms per text": "{ms:.1f}",
    "speed": "{speed:.2f}x",
    "BLEU": "{bleu:.1f}",
    "ROUGE-L": "{rouge_l:.1f}",
    "same text as beams": "{same}",
}

Figures = Mapping[str, Any]  # what was measured for one system, by name


def add_arguments(parser: arguments.Parser) -> None:
    arguments.add_bundle(parser)
    add = arguments.add_input(parser, required=True)
    add("--limit N", "time the first N inputs", type=positive, default=100)
    add = parser.group("other libraries")
    add("--against MODEL", "also time this checkpoint in other libraries, each in its own process")
    add("--peers", "the libraries (default: all that suit the model)", nargs="+", choices=_TEXT_PEERS + _SPEECH_PEERS)
    about = "time the peers in each of these precisions (default: the bundle's)"
    add("--peer-precisions", about, nargs="+", choices=get_args(Precision))
    add("--starts N", "start each process N times, and report the fastest start", type=positive, default=1)
    add = parser.group("output")
    add("--json", "print the figures as JSON", action="store_true")
    add("--report FILE", "sweep the draft length, beta, tau and batch size, and plot them in this HTML file", type=Path)
    add("--references FILE", "the correct output for each input line, for --report and to compare beams with greedy")
    add("--budget BLEU", "with --report, the most BLEU that beta and tau may cost", type=float, default=0.5)
    arguments.add_device(parser, batch_size=1)
    arguments.add_request_options(parser, ALL_OPTIONS)


def run(args: Namespace) -> int:
    bundle = Bundle.open(args.bundle)
    options, resolved = arguments.request_options(args, bundle.manifest)
    is_speech = bundle.manifest.speech is not None
    if args.against:
        arguments.refuse_splitting(options, "a peer")
    usable_peers = _SPEECH_PEERS if is_speech else _TEXT_PEERS
    args.peers = args.peers or usable_peers
    if not set(args.peers) <= set(usable_peers):
        raise UsageError(f"this model's peers are: {', '.join(usable_peers)}. Leave out --peers")
    if is_speech and (args.report or (args.against and args.batch_size > 1)):
        raise UsageError("for speech there is no --report, and --against takes one recording at a time")
    if args.peer_precisions and not args.against:
        raise UsageError("--peer-precisions is for --against")
    if set(args.peers) == {"transformers"} and set(args.peer_precisions or ()) == {"int8"}:
        raise UsageError("transformers has no int8. Add another of --peers, or another of --peer-precisions")
    beams = resolved.num_beams if args.against else _beams_to_compare(bundle.manifest, options, resolved)
    if args.references and not (args.report or beams > 1):
        raise UsageError("--references is for --report, and for comparing beams with greedy decoding")

    greedy = options if beams == 1 else without_beams(bundle.manifest, options)
    ways = ways_to_compare(bundle.manifest, greedy)
    if beams > 1:
        others = {"speculative": greedy} if args.against else ways
        ways = {"beams": with_beams(options, beams), **others}
    if args.report:
        figures, text = _sweep(args, _read_lines(args, bundle.manifest), greedy, resolved)
    elif args.against:
        figures, text = _time_with_peers(args, bundle, _read_lines(args, bundle.manifest), options, ways)
    else:
        figures, text = _time_alone(args, _read_lines(args, bundle.manifest), ways)
    if beams > 1 and not args.report:
        text += f"\n{_how_to_switch(bundle.manifest, beams)}"
    print(json.dumps(figures, indent=2) if args.json else text)
    return 0


def _beams_to_compare(manifest: Manifest, given: Mapping[str, Any], resolved: Options) -> int:
    """Greedy decoding is compared with the checkpoint's beams, unless the flags choose another search."""
    if resolved.num_beams > 1 or "num_beams" in given or resolved.do_sample:
        return int(resolved.num_beams)
    return manifest.checkpoint_beams if manifest.checkpoint_beams <= manifest.limits.batch_size else 1


def _how_to_switch(manifest: Manifest, beams: int) -> str:
    uses_beams = (bundle_defaults(manifest).get("num_beams") or 1) > 1
    goal, count = ("To decode greedily", 1) if uses_beams else ("For beams", beams)
    return f"{goal}, pass --num-beams {count}. To make that the default, export with --default num_beams={count}."


def _read_lines(args: Namespace, manifest: Manifest) -> list[Record]:
    if manifest.speech is not None:
        if args.references:
            raise UsageError('for speech, give the references in the input: JSON Lines with "audio" and "reference"')
        return arguments.read_input(args, manifest)
    return read_with_references(args.input, args.format, args.limit, args.references, args.field, args.encoding)


def _time_alone(args: Namespace, lines: list[Record], ways: dict[str, dict[str, Any]]) -> tuple[Figures, str]:
    flags = Namespace(**vars(args) | ways.get("beams", {}))  # so that the Decoder has a slot for each beam
    with arguments.open_decoder(flags) as decoder, arguments.progress(args, "inputs", len(lines)) as bar:
        timed = time_in_turns(
            decoder, lines, list(ways.values()), bar.update, args.batch_size if "beams" in ways else None
        )
    runs = dict(zip(ways, timed, strict=True))
    batch_size, precision = args.batch_size, decoder.manifest.precision
    rows = {name: run.figures(batched=batch_size > 1) for name, run in runs.items()}
    pairs = zip(runs["plain"].results, runs["speculative"].results, strict=True)
    same = sum(a.token_ids == b.token_ids for a, b in pairs)
    speedups, summary = _speedups([row for name, row in rows.items() if name != "beams"])
    table = FigureTable.of([{"system": name} | _with_ms(row, len(lines)) for name, row in rows.items()], _COLUMNS)
    setup = {"device": decoder.device, "backend": decoder.backend, "precision": precision, "batch_size": batch_size}
    figures = setup | {"texts": len(lines), "same_output": same} | speedups | {"copying": None} | rows
    text = (
        f"{len(lines)} texts, {precision}, {decoder.device} ({decoder.backend}), batch {batch_size}\n"
        f"{table.as_text()}\n{summary} Same ids on {same} of {len(lines)}."
    )
    if "beams" not in ways:
        return figures, text
    searches = (runs["beams"], runs["speculative"])
    choice, table_text = _beams_or_greedy(lines, [(run.seconds, [r.text for r in run.results]) for run in searches])
    return figures | {"beams_or_greedy": choice}, f"{text}\n\n{table_text}"


def _beams_or_greedy(lines: list[Record], runs: list[tuple[float, list[str]]]) -> tuple[list[Figures], str]:
    """Compare the seconds and the outputs of beam search with those of speculative greedy decoding."""
    beam_seconds, beam_texts = runs[0]
    references = [line.reference for line in lines if line.reference is not None]
    has_references = len(references) == len(lines)
    note = "Quality is measured against the references."
    if not has_references:
        note = "Quality is measured against the beams' output. For your own references, pass --references."
    rows: list[dict[str, Any]] = []
    for name, (seconds, texts) in zip(("beam search", "speculative greedy"), runs, strict=True):
        same = sum(a == b for a, b in zip(texts, beam_texts, strict=True))
        rows.append({"system": name, "ms": 1000 * seconds / len(lines), "speed": beam_seconds / seconds, "same": same})
    try:
        from specdec.tools.bench.quality import quality
    except ModuleNotFoundError:
        note = str(MissingExtraError("Measuring quality", "bench"))
        scores: list[Figures] = [{"bleu": None, "rouge_l": None}] * len(rows)
    else:
        scores = [quality(texts, references if has_references else beam_texts) for _, texts in runs]
    figures: list[Figures] = [{**row, **score} for row, score in zip(rows, scores, strict=True)]
    return figures, f"{FigureTable.of(figures, _SEARCH_COLUMNS).as_text()}\n{note}"


def _time_with_peers(
    args: Namespace, bundle: Bundle, lines: list[Record], options: dict[str, Any], ways: dict[str, dict[str, Any]]
) -> tuple[Figures, str]:
    from specdec.tools.bench.peers import Setup, System, compare, peer_settings

    with arguments.open_decoder(args) as decoder:  # to find the device, so that the peers run on the same one
        setup = Setup(decoder.device, args.threads or default_threads(), args.batch_size, decoder.backend, args.starts)
    count = len(lines)
    systems = [system for peer in args.peers for system in peer_settings(bundle, peer, options, setup, count)]
    if args.peer_precisions:
        systems = [
            dataclasses.replace(system, label=f"{system.label}, {precision}", precision=precision)
            for system in systems
            for precision in dict.fromkeys(args.peer_precisions)
            if system.library != "transformers" or precision != "int8"  # which it lacks
        ]
    systems += [System(name, "specdec", way) for name, way in ways.items()]
    with arguments.progress(args, "inputs", count) as bar:
        measured = compare(bundle, args.against, systems, [line.text for line in lines], setup, bar.update)

    peers, ours = sorted(measured[: -len(ways)], key=lambda peer: peer.seconds), measured[-len(ways) :]
    baseline = peers[0]
    same = sum(a == b for a, b in zip(ours[0].texts, (baseline if "beams" in ways else ours[-1]).texts, strict=True))
    rows = [
        {name: value for name, value in vars(each).items() if name not in ("texts", "words")} for each in peers + ours
    ]
    for row in rows:
        row["speed"] = baseline.seconds / row["seconds"]
        row["memory"] = row["peak_mb"] and row["peak_mb"] / baseline.peak_mb
        row["tokens_per_text"] = row["tokens"] / count
        row["tokens_per_step"] = row["tokens"] / row["steps"] if row["steps"] else None
    text = (
        f"{count} texts, {bundle.manifest.precision}, {setup.device} ({setup.backend}), batch {setup.batch_size}, "
        f"{setup.threads} threads\n{FigureTable.of([_with_ms(row, count) for row in rows], _PEER_COLUMNS).as_text()}"
    )
    figures = vars(setup) | {"texts": count, "same_output": same, "systems": rows}
    if "beams" not in ways:
        return figures, f"{text}\n{_speedups(rows[len(peers) :])[1]} Same text on {same} of {count}."
    choice, table_text = _beams_or_greedy(lines, [(each.seconds, each.texts) for each in ours])
    return figures | {"beams_or_greedy": choice}, f"{text}\n\n{table_text}"


def _sweep(args: Namespace, lines: list[Record], options: dict[str, Any], resolved: Options) -> tuple[Figures, str]:
    if args.against or getattr(args, "num_beams", None) not in (None, 1) or resolved.do_sample:
        raise UsageError("--report sweeps greedy decoding. Leave out --against, beams and sampling")
    if args.report.suffix.lower() not in (".html", ".htm") or not args.report.parent.is_dir() or args.report.is_dir():
        raise UsageError(f"--report {args.report} must name an .html file in a folder that exists")
    if not args.budget >= 0:
        raise UsageError("--budget must be 0 or more")
    try:
        from specdec.tools.bench import report, sweeps
    except ModuleNotFoundError as error:
        raise MissingExtraError("The report", "bench") from error

    def open_decoder(batch_size: int | None) -> Decoder:
        return arguments.open_decoder(Namespace(**vars(args) | options | {"batch_size": batch_size}))

    with arguments.progress(args, "inputs", 2 * len(lines)) as bar:
        study = sweeps.study(open_decoder, lines, args.budget, bar.update, **options)
    args.report.write_text(report.as_html(study), encoding="utf-8")
    tables = [table.as_markdown() for table in report.tables(study).values()]
    return dataclasses.asdict(study), "\n\n".join([*tables, report.advice(study)])


def _with_ms(row: Figures, texts: int) -> dict[str, Any]:
    """Add the milliseconds per text for each total in seconds, such as encode_ms for encode_seconds."""
    totals = {name: value for name, value in row.items() if name.endswith("seconds")}
    return {name.replace("seconds", "ms"): value and 1000 * value / texts for name, value in totals.items()} | dict(row)


def _speedups(rows: Sequence[Figures]) -> tuple[dict[str, float | None], str]:
    """Compare the ways of `ways_to_compare`. Return the speedups, and a sentence that states them."""
    plain, *copying, speculative = rows
    speedup = plain["seconds"] / speculative["seconds"]
    text = f"Speculation: {speedup:.2f}x"
    decode_speedup = None  # without the encoder, which speculation cannot speed up
    if plain["encode_seconds"] and speculative["encode_seconds"]:
        before, after = (row["seconds"] - row["encode_seconds"] for row in (plain, speculative))
        decode_speedup = before / after
        text += f" ({decode_speedup:.2f}x after the encoder)"
    if copying:
        text += f", and {copying[0]['seconds'] / speculative['seconds']:.2f}x over the copy drafter alone"
    return {"speedup": speedup, "decode_speedup": decode_speedup}, f"{text}."
