"""Time plain against speculative decoding on your input, and against CTranslate2, transformers or faster-whisper."""

import dataclasses
import json
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from specdec.cli import arguments
from specdec.cli.options import add_request_options, request_options
from specdec.engines.bundle import Bundle
from specdec.engines.errors import MissingExtraError
from specdec.engines.threads import default_threads
from specdec.runtime import Decoder
from specdec.runtime.options import Options
from specdec.runtime.records.files import read_with_references
from specdec.tools.bench.race import Report, Totals, bench, ways_to_compare
from specdec.tools.tables import FigureTable, figure

if TYPE_CHECKING:
    from specdec.tools.bench.peers import Measurement

_PEERS = ("ctranslate2", "transformers")
_SPEECH_PEER = "faster-whisper"


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_device(parser, batch_size=1)
    add_request_options(parser, speech_too=True)
    arguments.add_input(parser, required=True)
    add = parser.add_argument
    add("--limit", type=arguments.positive, default=100, metavar="N", help="texts (default: 100)")
    add("--against", metavar="MODEL", help="also time this checkpoint in the peers, a process each")
    add("--peers", nargs="+", choices=(*_PEERS, _SPEECH_PEER), help="default: the first two; for speech, the last")
    add("--starts", type=arguments.positive, default=1, metavar="N", help="with --against, time the best of N starts")
    add("--report", type=Path, metavar="FILE", help="sweep the settings, and plot them in this HTML file")
    add("--references", metavar="FILE", help="with --report, the right output for each input line")
    add("--budget", type=float, default=0.5, metavar="BLEU", help="that beta and tau may cost (default: 0.5)")
    add("--json", action="store_true", help="print the report as JSON")


def run(args: Namespace) -> int:
    options, resolved = request_options(args)
    if resolved.split != "none":
        raise arguments.UsageError("bench times texts in one piece. Pass --split none, and a sentence on each line")
    manifest = Bundle.open(args.bundle).manifest
    usable_peers = _PEERS if manifest.speech is None else (_SPEECH_PEER,)
    args.peers = args.peers or usable_peers
    if not set(args.peers) <= set(usable_peers):
        raise arguments.UsageError(f"this model's peers are: {', '.join(usable_peers)}. Leave out --peers")
    if manifest.speech is not None and (args.report or (args.against and args.batch_size > 1)):
        raise arguments.UsageError("for speech there is no --report, and --against takes one recording at a time")
    if args.report:
        return _report(args, options, resolved)
    if args.references:
        raise arguments.UsageError("--references is for --report")
    if resolved.num_beams > 1 and not args.against:
        raise arguments.UsageError("beams run without speculation, so compare them with a peer: --against MODEL")
    lines = arguments.read_input(args, manifest)
    if args.against:
        return _against_peers(args, options, [line.text for line in lines], with_beams=resolved.num_beams > 1)
    with arguments.open_decoder(args) as decoder, arguments.progress(args, total=len(lines)) as bar:
        report = bench(decoder, lines, bar.update, **options)
    print(json.dumps(dataclasses.asdict(report), indent=2) if args.json else _table(report))
    return 0


def _report(args: Namespace, options: dict[str, Any], resolved: Options) -> int:
    if args.against or resolved.num_beams > 1 or resolved.do_sample:
        raise arguments.UsageError("--report sweeps greedy decoding. Leave out --against, beams and sampling")
    if args.report.suffix.lower() not in (".html", ".htm") or not args.report.parent.is_dir() or args.report.is_dir():
        raise arguments.UsageError(f"--report {args.report} must name an .html file in a folder that exists")
    if not args.budget >= 0:
        raise arguments.UsageError("--budget must be 0 or more")
    try:
        from specdec.tools.bench import report, sweeps
    except ModuleNotFoundError as error:
        raise MissingExtraError("The report", "bench") from error

    def open_decoder(batch_size: int | None) -> Decoder:
        return arguments.open_decoder(Namespace(**vars(args) | {"batch_size": batch_size}))

    lines = read_with_references(args.input, args.format, args.limit, args.references, args.field)
    with arguments.progress(args, total=2 * len(lines)) as bar:
        study = sweeps.study(open_decoder, lines, args.budget, bar.update, **options)
    args.report.write_text(report.as_html(study), encoding="utf-8")
    tables = [*(table.as_markdown() for table in report.tables(study)), report.advice(study)]
    print(json.dumps(dataclasses.asdict(study), indent=2) if args.json else "\n\n".join(tables))
    return 0


def _table(report: Report) -> str:
    def row(label: str, totals: Totals) -> list[str | None]:
        phases = (
            totals.seconds,
            totals.encode_seconds,
            totals.draft_seconds,
            totals.verify_seconds,
            totals.other_seconds,
        )
        times = [_ms_a_text(seconds, report.texts) for seconds in phases]
        return [label, *times, figure(totals.tokens_per_step, ".2f"), figure(totals.acceptance, ".0%")]

    heads = "ms a text", "total", "encode", "draft", "verify", "other", "tokens a step", "accepted"
    ways = {"plain": report.plain, "copying": report.copying, "speculative": report.speculative}
    table = FigureTable(heads, [row(label, totals) for label, totals in ways.items() if totals is not None])
    over_copying = report.copying.seconds / report.speculative.seconds if report.copying else None
    gain = _gain(report.speedup, report.decode_speedup, over_copying)
    return (
        f"{report.texts} texts, {report.precision}, {report.device} ({report.backend}), batch {report.batch_size}\n"
        f"{table.as_text()}\n"
        f"{gain} Same ids on {report.same_output} of {report.texts}."
    )


def _against_peers(args: Namespace, options: dict[str, Any], texts: list[str], with_beams: bool) -> int:
    from specdec.tools.bench.peers import Setup, System, compare

    with arguments.open_decoder(args) as decoder:  # so that the peers run where we do
        setup = Setup(decoder.device, args.threads or default_threads(), args.batch_size, decoder.backend, args.starts)
    bundle = Bundle.open(args.bundle)
    systems = [System(peer, peer, options) for peer in args.peers]
    if with_beams:
        systems.append(System("beams", "specdec", options))
    else:
        systems += [System(name, "specdec", way) for name, way in ways_to_compare(bundle.manifest, options).items()]
    with arguments.progress(args, total=len(texts)) as bar:
        rows = compare(bundle, args.against, systems, texts, setup, bar.update)

    plain, *copying, speculative = rows[-2:] if with_beams else rows[len(args.peers) :]  # beams: a peer and ours
    same = sum(a == b for a, b in zip(plain.texts, speculative.texts, strict=True))
    if args.json:
        figures = [{name: value for name, value in vars(row).items() if name != "texts"} for row in rows]
        print(json.dumps(vars(setup) | {"texts": len(texts), "same_output": same, "systems": figures}, indent=2))
        return 0

    place = f"{setup.device} ({setup.backend})"
    print(
        f"{len(texts)} texts, {bundle.manifest.precision}, {place}, batch {setup.batch_size}, {setup.threads} threads"
    )
    print(_peers_table(rows, len(texts)).as_text())
    if not with_beams:
        decode_speedup = None
        if plain.encode_seconds and speculative.encode_seconds:
            decode_speedup = (plain.seconds - plain.encode_seconds) / (speculative.seconds - speculative.encode_seconds)
        over_copying = copying[0].seconds / speculative.seconds if copying else None
        gain = _gain(plain.seconds / speculative.seconds, decode_speedup, over_copying)
        print(f"{gain} Same text on {same} of {len(texts)}.")
    return 0


def _peers_table(rows: "list[Measurement]", texts: int) -> FigureTable:
    """Speed and memory are relative to the first system."""
    first = rows[0]
    heads = "", "ms a text", "speed", "encode ms", "tokens", "a step", "start s", "peak MB", "memory"
    cells = [
        (
            row.system,
            _ms_a_text(row.seconds, texts),
            figure(first.seconds / row.seconds, ".2f", "x"),
            _ms_a_text(row.encode_seconds, texts),
            figure(row.tokens / texts, ".1f"),
            figure(row.tokens / row.steps if row.steps else None, ".2f"),
            figure(row.start_seconds, ".2f"),
            figure(row.peak_mb, ".0f"),
            figure(row.peak_mb / first.peak_mb if row.peak_mb and first.peak_mb else None, ".2f", "x"),
        )
        for row in rows
    ]
    return FigureTable(heads, cells)


def _ms_a_text(seconds: float | None, texts: int) -> str | None:
    return None if seconds is None else f"{1000 * seconds / texts:.1f}"


def _gain(speedup: float, decode_speedup: float | None, over_copying: float | None) -> str:
    after_encoder = "" if decode_speedup is None else f" ({decode_speedup:.2f}x after the encoder)"
    beside_copying = "" if over_copying is None else f", and {over_copying:.2f}x copying alone"
    return f"Speculation: {speedup:.2f}x{after_encoder}{beside_copying}."
