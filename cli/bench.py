"""Time plain against speculative decoding on your text, and against CTranslate2 and transformers."""

import dataclasses
import json
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from specdec.cli import arguments
from specdec.engines.bundle.files import Bundle
from specdec.engines.errors import MissingExtraError
from specdec.engines.threads import default_threads
from specdec.runtime import Decoder
from specdec.runtime.text.files import read_lines, read_with_references
from specdec.tools.bench.race import Report, Timing, bench

_PEERS = ("ctranslate2", "transformers")


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_decoding(parser, batch_size=1)
    arguments.add_input(parser, required=True)
    add = parser.add_argument
    add("--limit", type=arguments.positive, default=100, metavar="N", help="texts (default: 100)")
    add("--against", metavar="MODEL", help="also time this checkpoint in the peers, a process each")
    add("--peers", nargs="+", choices=_PEERS, default=_PEERS, help="default: both")
    add("--starts", type=arguments.positive, default=1, metavar="N", help="with --against, time the best of N starts")
    add("--report", type=Path, metavar="FILE", help="sweep the settings, and plot them in this HTML file")
    add("--references", metavar="FILE", help="with --report, the right output for each input line")
    add("--budget", type=float, default=0.5, metavar="BLEU", help="that beta and tau may cost (default: 0.5)")
    add("--json", action="store_true", help="print the report as JSON")


def run(args: Namespace) -> int:
    options = arguments.generation_options(args)
    if args.report:
        return _report(args, options)
    if args.references:
        raise arguments.UsageError("--references is for --report")
    if options.get("num_beams", 1) > 1 and not args.against:
        raise arguments.UsageError("beams run without speculation, so compare them with a peer: --against MODEL")
    lines = read_lines(args.input, args.format, args.limit)
    if args.against:
        return _against_peers(args, options, [line.text for line in lines])
    with arguments.open_decoder(args) as decoder, arguments.progress(args, total=len(lines)) as bar:
        report = bench(decoder, lines, bar.update, **options)
    print(json.dumps(dataclasses.asdict(report), indent=2) if args.json else _table(report))
    return 0


def _report(args: Namespace, options: dict[str, Any]) -> int:
    if args.against or options.get("num_beams", 1) > 1 or options.get("do_sample"):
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

    lines = read_with_references(args.input, args.format, args.limit, args.references)
    with arguments.progress(args, total=2 * len(lines)) as bar:
        study = sweeps.study(open_decoder, lines, args.budget, bar.update, **options)
    args.report.write_text(report.as_html(study), encoding="utf-8")
    tables = [*map(report.as_markdown, report.tables(study).values()), report.advice(study)]
    print(json.dumps(dataclasses.asdict(study), indent=2) if args.json else "\n\n".join(tables))
    return 0


def _table(report: Report) -> str:
    def row(label: str, timing: Timing) -> str:
        parts = timing.seconds, timing.encode_seconds, timing.draft_seconds, timing.verify_seconds, timing.other_seconds
        cells = "".join(f"{'-':>9}" if part is None else f"{1000 * part / report.texts:9.1f}" for part in parts)
        accepted = "-" if timing.acceptance is None else f"{timing.acceptance:.0%}"
        return f"{label:<12}{cells}{timing.tokens_per_step:15.2f}{accepted:>10}"

    decoding = "" if report.decode_speedup is None else f" ({report.decode_speedup:.2f}x after the encoder)"
    heads = "".join(f"{head:>9}" for head in ("total", "encode", "draft", "verify", "other"))
    return "\n".join(
        [
            f"{report.texts} texts, {report.precision}, {report.device} ({report.backend}), batch {report.batch_size}",
            f"{'ms a text':<12}{heads}{'tokens a step':>15}{'accepted':>10}",
            row("plain", report.plain),
            row("speculative", report.speculative),
            f"Speculation: {report.speedup:.2f}x{decoding}. Same ids on {report.same_output} of {report.texts}.",
        ]
    )


def _against_peers(args: Namespace, options: dict[str, Any], texts: list[str]) -> int:
    from specdec.tools.bench.peers import Setup, System, compare

    with arguments.open_decoder(args) as decoder:  # so that the peers run where we do
        setup = Setup(decoder.device, args.threads or default_threads(), args.batch_size, decoder.backend, args.starts)
    bundle, systems = Bundle.open(args.bundle), [System(peer, peer, options) for peer in args.peers]
    if options.get("num_beams", 1) == 1:
        systems.append(System("plain", "specdec", options | {"draft_length": 0}))
    systems.append(System("speculative" if len(systems) > len(args.peers) else "beams", "specdec", options))
    with arguments.progress(args, total=len(texts)) as bar:
        rows = compare(bundle, args.against, systems, texts, setup, bar.update)
    peer, plain, speculative = rows[0], rows[-2], rows[-1]
    same = sum(a == b for a, b in zip(plain.texts, speculative.texts, strict=True))
    if args.json:
        figures = [{name: value for name, value in vars(row).items() if name != "texts"} for row in rows]
        print(json.dumps(vars(setup) | {"texts": len(texts), "same_output": same, "systems": figures}, indent=2))
        return 0

    print(f"{len(texts)} texts, {bundle.manifest.precision}, {setup.device} ({setup.backend}), ", end="")
    print(f"batch {setup.batch_size}, {setup.threads} threads")
    heads = f"{'ms a text':>10}{'speed':>8}{'encode ms':>11}{'tokens':>8}{'a step':>8}"
    print(f"{'':<14}{heads}{'start s':>9}{'peak MB':>9}{'memory':>8}")
    for row in rows:
        encode = "-" if row.encode_seconds is None else f"{1000 * row.encode_seconds / len(texts):.1f}"
        per_step = f"{row.tokens / row.steps:.2f}" if row.steps else "-"
        memory = f"{row.peak_mb:9.0f}{row.peak_mb / peer.peak_mb:7.2f}x" if row.peak_mb and peer.peak_mb else ""
        speed = f"{1000 * row.seconds / len(texts):10.1f}{peer.seconds / row.seconds:7.2f}x"
        counts = f"{row.tokens / len(texts):8.1f}{per_step:>8}"
        print(f"{row.system:<14}{speed}{encode:>11}{counts}{row.start_seconds:9.2f}{memory}")
    if speculative.system == "beams":
        return 0
    decoding = ""
    if plain.encode_seconds and speculative.encode_seconds:
        ratio = (plain.seconds - plain.encode_seconds) / (speculative.seconds - speculative.encode_seconds)
        decoding = f" ({ratio:.2f}x after the encoder)"
    print(f"Speculation: {plain.seconds / speculative.seconds:.2f}x{decoding}. Same text on {same} of {len(texts)}.")
    return 0
