"""Arguments that several commands share."""

import json
import sys
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Callable, Iterable
from typing import Any

from tqdm import tqdm

from specdec.engines.backends.choice import BACKENDS
from specdec.engines.bundle.files import Bundle
from specdec.runtime import Decoder, InputError
from specdec.runtime.options import OPTION_NAMES, resolve


class UsageError(Exception):
    """The command line itself is wrong."""


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"expected a whole number from 1, not {text!r}")
    return int(text)


def numbers(text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",") if part.strip()]
    except ValueError:
        raise ArgumentTypeError(f"expected whole numbers separated by commas, not {text!r}") from None


def _number_or(word: str, value: str | None) -> Callable[[str], int | str | None]:
    def convert(text: str) -> int | str | None:
        if text != word and not text.isdecimal():
            raise ArgumentTypeError(f"expected {word} or a whole number from 0, not {text!r}")
        return value if text == word else int(text)

    return convert


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        raise ArgumentTypeError(f"expected JSON such as [[5, 6], [7]], not {text!r}") from None


def _early_stopping(text: str) -> bool | str:
    return {"true": True, "false": False}.get(text.lower(), text)


_SWITCHES = {
    "truncate": "cut a source that is too long",
    "do-sample": "sample from the model's distribution",
    "logprobs": "with --json, give each token's log-probability",
    "renormalize-logits": "with beams, normalize again after the rules",
}
_GENERATION: dict[str, tuple[Callable[[str], Any], str, str]] = {
    "draft-length": (_number_or("auto", "auto"), "N", "auto (default), or the most tokens to draft a step; 0 for none"),
    "beta": (int, "N", "accept a drafted token that is among the N best; 1 (default) is lossless"),
    "tau": (float, "X", "with --beta, also require it to be within X of the best in log-probability"),
    "prefix": (str, "TEXT", "put this before each text, in place of the bundle's prefix"),
    "target-prefix": (str, "TEXT", "begin each output with this"),
    "source-lang": (str, "CODE", "for a multilingual model"),
    "target-lang": (str, "CODE", "for a multilingual model"),
    "num-beams": (int, "N", "search with N beams, without speculation; 1 (default) is greedy"),
    "num-return-sequences": (int, "N", "with beams and --json, give the N best"),
    "length-penalty": (float, "X", "with beams, divide a score by its length to this power"),
    "early-stopping": (_early_stopping, "WHEN", "with beams: true, false or never, as in transformers"),
    "temperature": (float, "X", "with --do-sample"),
    "top-k": (int, "N", "with --do-sample, draw among the N best; 0 for all"),
    "top-p": (float, "X", "with --do-sample, draw among the best that make up this probability"),
    "seed": (int, "N", "make sampling repeatable"),
    "max-new-tokens": (int, "N", "stop after N tokens"),
    "min-new-tokens": (int, "N", "allow no end token before N tokens"),
    "max-length": (int, "N", "like --max-new-tokens, counting the start token"),
    "min-length": (int, "N", "like --min-new-tokens, counting the start token"),
    "no-repeat-ngram-size": (int, "N", "never repeat N tokens in a row; 0 for no rule"),
    "repetition-penalty": (float, "X", "penalize tokens that were already output; 1 for no rule"),
    "suppress-tokens": (numbers, "IDS", "never output these ids"),
    "begin-suppress-tokens": (numbers, "IDS", "never begin with these ids"),
    "bad-words-ids": (_json, "JSON", "never output these sequences of ids"),
    "eos-token-id": (numbers, "IDS", "end at any of these ids"),
    "forced-bos-token-id": (_number_or("none", None), "ID", "begin with this id, or none"),
    "forced-eos-token-id": (_number_or("none", None), "ID", "put this id last when the length runs out, or none"),
}


def add_input(parser: ArgumentParser, required: bool) -> None:
    parser.add_argument(
        "-i", "--input", metavar="FILE", required=required, help='a text a line, or JSON Lines with "text"; - for stdin'
    )
    parser.add_argument(
        "--format", choices=("auto", "text", "jsonl"), default="auto", help="of the input (default: by name, or line 1)"
    )


def add_model_files(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--tokenizer", metavar="NAME", help="a name or folder, if the tokenizer is not beside the model")
    add("--config", metavar="NAME", help="a name, folder or file, if no config.json is beside the weights")
    add("--base", metavar="MODEL", help="a LoRA adapter's base model, if it is not where the adapter says")


def add_model(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name or folder, a LoRA adapter, or a .pt file")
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
        metavar="8.9",
        help="the GPUs to build for, with commas (default: this machine's; without one, 8.0 and later)",
    )


def add_device(parser: ArgumentParser, batch_size: int | None = None) -> None:
    parser.add_argument("bundle", metavar="BUNDLE", help="the folder that specdec-export wrote")
    machine = parser.add_argument_group("device")
    machine.add_argument("--device", default="auto", help="auto (default), cpu, cuda or cuda:N")
    machine.add_argument("--backend", choices=("auto", *BACKENDS), default="auto", help="default: the fastest usable")
    machine.add_argument("--threads", type=positive, metavar="N", help="default: the cores this process may use")
    machine.add_argument("--batch-size", type=positive, default=batch_size, metavar="N", help="texts decoded together")


def add_decoding(parser: ArgumentParser, batch_size: int | None = None) -> None:
    add_device(parser, batch_size)
    group = parser.add_argument_group("generation options (default: the bundle's)")
    for name, text in _SWITCHES.items():
        group.add_argument(f"--{name}", action=BooleanOptionalAction, default=SUPPRESS, help=text)
    for name, (convert, metavar, text) in _GENERATION.items():
        group.add_argument(f"--{name}", type=convert, metavar=metavar, default=SUPPRESS, help=text)


def generation_options(args: Namespace) -> dict[str, Any]:
    """The options that were given, checked against the bundle before it is loaded."""
    options = {name: value for name, value in vars(args).items() if name in OPTION_NAMES}
    try:
        resolve(Bundle.open(args.bundle).manifest, options)
    except InputError as error:
        raise UsageError(error) from None
    return options


def open_decoder(args: Namespace, **settings: Any) -> Decoder:
    slots = args.batch_size and args.batch_size * getattr(args, "num_beams", 1)  # each beam takes one
    try:
        return Decoder(args.bundle, args.device, args.threads, backend=args.backend, max_batch_size=slots, **settings)
    except InputError as error:
        raise UsageError(error) from None


def progress(args: Namespace, items: Iterable[Any] | None = None, total: int | None = None) -> "tqdm[Any]":
    """A bar on stderr, which appears only once the work has taken a while. In a log it is redrawn seldom."""
    every = 0.2 if sys.stderr.isatty() else 10.0
    return tqdm(items, total=total, unit=" lines", delay=2.0, mininterval=every, disable=args.quiet)
