"""Arguments that several commands share."""

import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, get_args

from tqdm import tqdm

from specdec.engines.backends.choice import BACKENDS
from specdec.engines.backends.gpu.opening import EMULATED
from specdec.engines.bundle import Bundle
from specdec.engines.bundle.manifest import Manifest
from specdec.runtime import Decoder, InputError
from specdec.runtime.options import bundle_defaults
from specdec.runtime.options.parsing import whole_numbers
from specdec.runtime.records.files import Format, read_lines
from specdec.runtime.records.record import Record
from specdec.runtime.records.recordings import list_recordings

Value = TypeVar("Value")


class UsageError(Exception):
    """The command line itself is wrong."""


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"expected a whole number from 1, not {text!r}")
    return int(text)


def as_argument_type(read: Callable[[str], Value]) -> Callable[[str], Value]:
    """argparse shows the message only of its own kind of error."""

    def read_argument(text: str) -> Value:
        try:
            return read(text)
        except InputError as error:
            raise ArgumentTypeError(str(error)) from None

    return read_argument


numbers = as_argument_type(whole_numbers)


def add_input(parser: ArgumentParser, required: bool, speech_too: bool = True) -> None:
    add = parser.add_argument
    text = "a text a line, CSV, TSV, JSON, JSON Lines or Parquet; it may be gzipped; - for stdin"
    if speech_too:
        text += '. For a speech model: a folder of recordings, or JSON Lines with "audio"'
    add("-i", "--input", metavar="FILE", required=required, help=text)
    add("--format", choices=get_args(Format), default="auto", help="of the input (default: by name, or line 1)")
    add("--field", metavar="NAME", help="the column or key that holds the texts (default: text)")


def read_input(args: Namespace, manifest: Manifest) -> list[Record]:
    """The first `--limit` texts. For a speech model each is a recording's path."""
    if manifest.speech is not None:
        return list_recordings(args.input, args.field)[: args.limit]
    return read_lines(args.input, args.format, args.limit, args.field)


def add_model_files(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--tokenizer", metavar="NAME", help="a name or folder, if the tokenizer is not beside the model")
    add("--config", metavar="NAME", help="a name, folder or file, if no config.json is beside the weights")
    add("--revision", metavar="REV", help="a branch, tag or commit of a model on Hugging Face")
    add("--subfolder", metavar="DIR", help="the folder inside the model's that holds it")
    add("--base", metavar="MODEL", help="a PEFT adapter's base model, if it is not where the adapter says")


def add_model(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name or folder, a PEFT adapter, or a .pt file")
    add_model_files(parser)
    text = "go without this generation setting of the checkpoint's"
    add("--drop-setting", dest="drop_settings", action="append", default=[], metavar="NAME", help=text)
    add("--source-lang", metavar="CODE", help="the default of a multilingual model; for fairseq, the model's own")
    add("--target-lang", metavar="CODE", help="likewise")
    add = parser.add_argument_group("fairseq checkpoints").add_argument
    add("--source-dict", metavar="FILE", help="default: dict.LANGUAGE.txt or dict.txt beside the model")
    add("--target-dict", metavar="FILE", help="likewise")
    add("--bpe-codes", metavar="FILE", help="text goes through Moses tokenization and these subword-nmt codes")
    add("--sentencepiece", metavar="FILE", help="text goes through this SentencePiece model")
    add("--gpt2-bpe", metavar="DIR", help="text goes through GPT-2's encoder.json and vocab.bpe")


def add_target(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--compute-capability",
        dest="compute_capabilities",
        type=lambda text: text.split(","),
        action="extend",
        default=[],
        metavar="GPU",
        help="the GPUs to build for, such as 8.9 or L4,A10 (default: this machine's; without one, 8.0 and later)",
    )


def add_device(parser: ArgumentParser, batch_size: int | None = None) -> None:
    parser.add_argument("bundle", metavar="BUNDLE", help="the folder that specdec-export wrote")
    add_machine(parser, batch_size)


def add_machine(parser: ArgumentParser, batch_size: int | None = None) -> None:
    machine = parser.add_argument_group("device")
    machine.add_argument("--device", default="auto", help="auto (default), cpu, cuda or cuda:N")
    backends = "auto", *BACKENDS, EMULATED
    machine.add_argument("--backend", choices=backends, default="auto", help="default: the fastest usable")
    machine.add_argument("--threads", type=positive, metavar="N", help="default: the cores this process may use")
    machine.add_argument("--batch-size", type=positive, default=batch_size, metavar="N", help="texts decoded together")


def open_decoder(args: Namespace) -> Decoder:
    try:
        return open_bundle(args, args.bundle)
    except InputError as error:
        raise UsageError(error) from None


def open_bundle(args: Namespace, bundle: str, **settings: Any) -> Decoder:
    slots = args.batch_size
    if slots is not None:  # each beam takes one, as far as the bundle has them
        manifest = Bundle.open(bundle).manifest
        beams = getattr(args, "num_beams", bundle_defaults(manifest).get("num_beams"))
        if isinstance(beams, int):  # any other value is refused with the rest of the options
            slots = max(slots, min(slots * beams, manifest.limits.batch_size))
    return Decoder(bundle, args.device, args.threads, backend=args.backend, max_batch_size=slots, **settings)


def progress(
    args: Namespace, items: Iterable[Any] | None = None, total: int | None = None, initial: int = 0
) -> "tqdm[Any]":
    """A bar on stderr, which appears only once the work has taken a while. In a log it is redrawn seldom."""
    every = 0.2 if sys.stderr.isatty() else 10.0
    return tqdm(items, total=total, initial=initial, unit=" lines", delay=2.0, mininterval=every, disable=args.quiet)
