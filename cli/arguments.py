"""The parser, the flags that several commands share, and the code that acts on those flags."""

import argparse
import logging
import sys
from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn, get_args

from tqdm import tqdm

from specdec.engines.backends.choice import BACKENDS
from specdec.engines.backends.gpu.opening import EMULATED
from specdec.engines.bundle import Bundle
from specdec.engines.bundle.manifest import Manifest
from specdec.runtime import Decoder, InputError
from specdec.runtime.options import SPEECH_OPTIONS, Options, bundle_defaults, resolve_options
from specdec.runtime.options.parsing import syntax_of
from specdec.runtime.options.resolve import beams_for
from specdec.runtime.options.schema import ALL_OPTIONS, Option, find_option
from specdec.runtime.records.files import Format, list_recordings, read_lines
from specdec.runtime.records.record import Record

_ABOUT_REQUEST_OPTIONS = """\
The flags below default to the bundle's settings, which `specdec info` shows.
To switch off a setting that is a number or token ids, pass `none`."""
_BAR = "{percentage:3.0f}%|{bar}| {n:,.0f} of {total:,.0f} {unit} [{elapsed} so far, {remaining} left]"
_BAR_WITHOUT_TOTAL = "{n:,.0f} {unit} [{elapsed} so far]"


class UsageError(Exception):
    """The command line is wrong. The exit status is 2."""


@contextmanager
def usage_errors() -> Iterator[None]:
    """Report an InputError as a mistake in the command line."""
    try:
        yield
    except InputError as error:
        raise UsageError(error) from None


class _HelpFormatter(argparse.RawDescriptionHelpFormatter):
    def add_usage(self, usage: str | None, actions: Iterable[argparse.Action], *_: Any, **__: Any) -> None:
        """Show only the required flags, since the others would fill the first screen."""
        required = [action for action in actions if action.required or not action.option_strings]
        super().add_usage(usage, [argparse.Action(["options"], "options", nargs=0), *required], [])


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, summary: str | None, example: str) -> None:
        description = f"{summary}\n\nexample:\n  {example}"
        super().__init__(prog, description=description, allow_abbrev=False, formatter_class=_HelpFormatter)

    def group(self, title: str) -> Callable[..., None]:
        """Start a group of flags. Return a function that adds one, as in `add("-o --output FILE", "its help")`."""
        group = self.add_argument_group(title)

        def add(spelling: str, description: str, **settings: Any) -> None:
            flags = spelling.split()
            if not flags[-1].startswith("-"):
                settings["metavar"] = flags.pop()
            if settings.get("default") not in (None, "", [], argparse.SUPPRESS) and "default" not in description:
                description += " (default: %(default)s)"
            group.add_argument(*flags, help=description, **settings)

        return add

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message.rstrip('.')}. See {self.prog} --help.\n")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"expected a whole number from 1, not {text!r}")
    return int(text)


def argument_type(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """Wrap a parser that raises InputError, since argparse shows only an ArgumentTypeError's message."""

    def parse_argument(text: str) -> Any:
        try:
            return parse(text)
        except InputError as error:
            raise ArgumentTypeError(str(error)) from None

    return parse_argument


def add_bundle(parser: Parser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE", help="the folder that `specdec export` wrote")


def add_input(parser: Parser, required: bool, speech_too: bool = True) -> Callable[..., None]:
    """Return the function that adds further flags to the group."""
    add = parser.group("input")
    files = (
        "one text per line, or CSV, TSV, JSON, JSON Lines, Parquet, SRT or WebVTT. It may be gzipped, and - is stdin"
    )
    if speech_too:
        files += '. For a speech model, give a folder of recordings, or JSON Lines with an "audio" field'
    add("-i --input FILE", files, required=required)
    add("--format", "the input's format (default: detect it)", choices=get_args(Format), default="auto")
    add("--encoding NAME", "the input's encoding, such as cp1252 for Excel's plain CSV (default: UTF-8 or UTF-16)")
    add("--field NAME", "the column or key that holds the texts (default: text)")
    return add


def read_input(args: Namespace, manifest: Manifest) -> list[Record]:
    """Read the first `--limit` texts. For a speech model, each text is a recording's path."""
    if manifest.speech is not None:
        return list_recordings(args.input, args.field, args.encoding)[: args.limit]
    return read_lines(args.input, args.format, args.limit, args.field, args.encoding)


def add_model_files(parser: Parser) -> None:
    add = parser.group("the model's files")
    add("--tokenizer NAME", "the tokenizer's name or folder, if it is not beside the model")
    add("--config NAME", "the config's name, folder or file, if there is no config.json beside the weights")
    add("--revision REV", "the branch, tag or commit of a model on Hugging Face")
    add("--subfolder DIR", "the subfolder that holds the model")
    add("--base MODEL", "a PEFT adapter's base model, if it is not where the adapter says")


def add_model(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face name or folder, a PEFT adapter, or a .pt file")
    add_model_files(parser)
    add = parser.group("the model's settings")
    add("--drop-setting NAME", "ignore this generation setting", dest="drop_settings", action="append", default=[])
    add("--source-lang CODE", "a multilingual model's default source language, or a fairseq model's own")
    add("--target-lang CODE", "a multilingual model's default target language, or a fairseq model's own")
    add = parser.group("fairseq checkpoints")
    add("--source-dict FILE", "the source dictionary (default: dict.LANGUAGE.txt or dict.txt beside the model)")
    add("--target-dict FILE", "the target dictionary (default: dict.LANGUAGE.txt or dict.txt beside the model)")
    add("--bpe-codes FILE", "tokenize with Moses and these subword-nmt codes")
    add("--sentencepiece FILE", "tokenize with this SentencePiece model")
    add("--gpt2-bpe DIR", "tokenize with GPT-2's encoder.json and vocab.bpe from this folder")


def add_compute_capability(add: Callable[..., None]) -> None:
    add(
        "--compute-capability GPU",
        "the GPUs to build for, such as 8.9 or L4,A10 (default: this machine's GPU, or without one, 8.0 and later)",
        dest="compute_capabilities",
        type=lambda text: text.split(","),
        action="extend",
        default=[],
    )


def add_device(parser: Parser, batch_size: int | None = None) -> None:
    add = parser.group("device")
    add("--device DEVICE", "auto, cpu, cuda or cuda:N", default="auto")
    add("--backend", "auto takes the fastest that works", choices=("auto", *BACKENDS, EMULATED), default="auto")
    add("--threads N", "the number of CPU threads (default: the cores that this process may use)", type=positive)
    add("--batch-size N", "the most inputs to decode together", type=positive, default=batch_size)


def open_decoder(args: Namespace) -> Decoder:
    """Open the command's bundle. A flag that the Decoder refuses is a usage error."""
    with usage_errors():
        return open_bundle(args, args.bundle)


def open_bundle(args: Namespace, bundle: str, **settings: Any) -> Decoder:
    """Open a bundle with the device flags."""
    slots = args.batch_size
    if slots is not None:  # each beam takes a slot, up to the bundle's limit
        manifest = Bundle.open(bundle).manifest
        beams = beams_for(manifest, bundle_defaults(manifest), given_options(args))
        slots = max(slots, min(slots * beams, manifest.limits.batch_size))
        if beams < manifest.default_beams:  # or the Decoder would add slots for beams that the flags switch off
            settings["defaults"] = {"num_beams": beams, **settings.get("defaults", {})}
    return Decoder(bundle, args.device, args.threads, backend=args.backend, max_batch_size=slots, **settings)


def add_request_options(parser: Parser, options: Mapping[str, Option]) -> None:
    """Add a flag for each of TEXT_OPTIONS, SPEECH_OPTIONS or ALL_OPTIONS."""
    parser.add_argument_group("request options", _ABOUT_REQUEST_OPTIONS)
    titles = dict.fromkeys(option.group for option in options.values())
    groups = {title: parser.group(f"request options for {title}") for title in titles}
    for name, option in options.items():
        add = groups[option.group]
        placeholder, parse = syntax_of(option)
        if placeholder is None:
            add(as_flag(name), option.description, action=argparse.BooleanOptionalAction, default=argparse.SUPPRESS)
        else:
            parse = argument_type(option_parser(name) if options is ALL_OPTIONS else parse)
            add(f"{as_flag(name)} {placeholder}", option.description, type=parse, default=argparse.SUPPRESS)


def as_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def option_parser(name: str) -> Callable[[str], Any]:
    """Get an option's parser for a command that takes either kind of model. Speech's temperature may be a list."""
    parse = syntax_of(ALL_OPTIONS.get(name) or find_option(name)).parse
    if name != "temperature":
        return parse
    return lambda text: syntax_of(SPEECH_OPTIONS[name]).parse(text) if "," in text else parse(text)


def given_options(args: Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(args).items() if name in ALL_OPTIONS}


def request_options(args: Namespace, manifest: Manifest) -> tuple[dict[str, Any], Options]:
    """Return the request options that were given as flags, and the result of applying them to the bundle's defaults."""
    given = given_options(args)
    with usage_errors():
        return given, resolve_options(manifest, given)


def refuse_splitting(given: Mapping[str, Any], other: str) -> None:
    """A comparison switches `split` and `protect` off, so a flag that asks for one cannot be followed."""
    if given.get("split") == "sentences" or given.get("protect") is True:
        raise UsageError(
            f"{other} does not split or protect a text. Leave out --split and --protect, "
            "and put one sentence on each line"
        )


class _ProgressBar(tqdm):  # type: ignore[type-arg]
    @property
    def format_dict(self) -> dict[str, Any]:
        has_total = self.total and self.n <= self.total  # a file can grow after it is counted
        return {**super().format_dict, "bar_format": _BAR if has_total else _BAR_WITHOUT_TOTAL}


@contextmanager
def progress(args: Namespace, unit: str, total: float | None = None, initial: int = 0) -> Iterator["tqdm[Any]"]:
    """Show a progress bar on stderr if that is a terminal. Log lines appear above the bar."""
    is_hidden = args.quiet or not sys.stderr.isatty()
    bar = _ProgressBar(total=total, initial=initial, unit=unit, smoothing=0, leave=False, disable=is_hidden)
    with bar, ExitStack() as stack:
        if not is_hidden:
            from tqdm.contrib.logging import logging_redirect_tqdm  # takes 20 ms

            stack.enter_context(logging_redirect_tqdm([logging.getLogger("specdec")]))
        yield bar
