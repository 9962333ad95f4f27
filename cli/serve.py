"""Serve bundles over HTTP. Set SPECDEC_API_KEY to require a key."""

from argparse import ArgumentParser, Namespace
from contextlib import ExitStack

from specdec.cli import arguments, options
from specdec.runtime import Decoder, InputError, SharedCores

# Whichever side closes an idle connection first must be the client: if the server does, a request that is already on
# its way meets a reset. Pools and load balancers keep theirs for up to ten minutes.
_KEEP_ALIVE_SECONDS = 620


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    text = "folders that specdec-export wrote; a request chooses one by its name, as model"
    add("bundles", nargs="+", metavar="[NAME=]BUNDLE", help=text)
    arguments.add_machine(parser)
    add("--host", default="127.0.0.1", help="default: 127.0.0.1, this machine only")
    add("--port", type=int, default=8000, help="default: 8000; 0 takes a free one")
    text = "requests that may wait for each model; more get 503 (default: 256)"
    add("--max-queue", type=int, default=256, metavar="N", help=text)
    add("--max-body-bytes", type=arguments.positive, default=1 << 20, metavar="N", help="default: 1 MiB")
    text = "of a request with a recording (default: 100 MiB)"
    add("--max-audio-bytes", type=arguments.positive, default=100 << 20, metavar="N", help=text)
    add("--log-format", choices=("text", "json"), default="text", help="of the log, on stderr (default: text)")
    text = f"close a connection that is idle for this long (default: {_KEEP_ALIVE_SECONDS})"
    add("--keep-alive", type=arguments.positive, default=_KEEP_ALIVE_SECONDS, metavar="SECONDS", help=text)
    text = "after SIGTERM, take new requests for this long while /ready gives 503 (default: 0)"
    add("--drain-delay", type=float, default=0.0, metavar="SECONDS", help=text)
    options.add_request_options(parser, speech_too=True)


def run(args: Namespace) -> int:
    if not 0 <= args.port <= 65535:
        raise arguments.UsageError(f"--port {args.port} is not from 0 to 65535")
    if not 0 <= args.drain_delay <= 3600:
        raise arguments.UsageError(f"--drain-delay {args.drain_delay:g} is not from 0 to 3600")
    from specdec.runtime.serving.bundles import named_bundles, open_bundles
    from specdec.runtime.serving.logs import logging_to_stderr
    from specdec.runtime.serving.server import serve

    def open_one(bundle: str, cores: SharedCores | None) -> Decoder:
        defaults = options.given_options(args)
        return arguments.open_bundle(
            args, bundle, max_queue=args.max_queue, warm_up=True, defaults=defaults, cores=cores
        )

    with logging_to_stderr(args.log_format), ExitStack() as stack:
        try:
            decoders = open_bundles(named_bundles(args.bundles), open_one, stack)
        except InputError as error:
            raise arguments.UsageError(error) from None
        serve(
            decoders, args.host, args.port, args.max_body_bytes, args.keep_alive, args.drain_delay, args.max_audio_bytes
        )
    return 0
