"""The request options on the command line: as flags, as an export's defaults, and as fields of a file."""

from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from typing import Any

from specdec.cli.arguments import UsageError, as_argument_type
from specdec.engines.bundle import Bundle
from specdec.engines.errors import InputError
from specdec.runtime.options import SPEECH_OPTIONS, TEXT_OPTIONS, Options, resolve_options
from specdec.runtime.options.parsing import Syntax, syntax_of
from specdec.runtime.options.schema import Option, find_option

_ALL_OPTIONS = SPEECH_OPTIONS | TEXT_OPTIONS


def add_request_options(parser: ArgumentParser, speech_too: bool = False) -> None:
    if speech_too:
        _add_flags(parser, {name: (option, _any_syntax(name)) for name, option in _ALL_OPTIONS.items()})
    else:
        _add_flags(parser, {name: (option, syntax_of(option)) for name, option in TEXT_OPTIONS.items()})


def add_speech_options(parser: ArgumentParser) -> None:
    _add_flags(parser, {name: (option, syntax_of(option)) for name, option in SPEECH_OPTIONS.items()})


def _any_syntax(name: str) -> Syntax:
    """Get an option's syntax for a command that takes either kind of model. Speech's temperature may be a list."""
    syntax = syntax_of(_ALL_OPTIONS.get(name) or find_option(name))
    if name != "temperature":
        return syntax
    of_speech = syntax_of(SPEECH_OPTIONS[name])
    return syntax._replace(parse=lambda text: (of_speech if "," in text else syntax).parse(text))


def _add_flags(parser: ArgumentParser, options: dict[str, tuple[Option, Syntax]]) -> None:
    titles = dict.fromkeys(option.group for option, _ in options.values())
    groups = {title: parser.add_argument_group(title) for title in titles}
    for name, (option, syntax) in options.items():
        flag = f"--{name.replace('_', '-')}"
        add = groups[option.group].add_argument
        if syntax.placeholder is None:
            add(flag, action=BooleanOptionalAction, default=SUPPRESS, help=option.description)
        else:
            parse = as_argument_type(syntax.parse)
            add(flag, type=parse, metavar=syntax.placeholder, default=SUPPRESS, help=option.description)


def given_options(args: Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(args).items() if name in _ALL_OPTIONS}


def request_options(args: Namespace) -> tuple[dict[str, Any], Options]:
    """The options that were given, and all of them with the bundle's defaults. The bundle is not loaded for this."""
    given = given_options(args)
    manifest = Bundle.open(args.bundle).manifest
    try:
        return given, resolve_options(manifest, given)
    except InputError as error:
        raise UsageError(error) from None


@as_argument_type
def option_and_value(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise ArgumentTypeError(f"expected NAME=VALUE, such as num_beams=4, not {text!r}")
    name = name.replace("-", "_")
    return name, _any_syntax(name).parse(value)


@as_argument_type
def option_and_field(text: str) -> tuple[str, str]:
    name, _, field = text.partition("=")
    option = name.replace("-", "_")
    find_option(option)  # which refuses an unknown one
    return option, field or option
