"""Serve bundles over HTTP. Set SPECDEC_API_KEY to require a key."""

import logging
from argparse import Namespace
from contextlib import ExitStack
from typing import Any

from specdec.cli import arguments
from specdec.cli.arguments import Parser, positive
from specdec.engines.bundle.names import named_bundles
from specdec.runtime import Decoder
from specdec.runtime.options.schema import ALL_OPTIONS

log = logging.getLogger("specdec")

EXAMPLE = "specdec serve t5 --port 8000 --max-new-tokens 128"

# The client must be the side that closes an idle connection. If the server closes it, a request that is already on its
# way gets a reset. Connection pools and load balancers keep idle connections for up to ten minutes.
_KEEP_ALIVE_SECONDS = 620


def add_arguments(parser: Parser) -> None:
    about = 'folders that `specdec export` wrote; a request chooses one by giving its name as "model"'
    parser.add_argument("bundles", nargs="+", metavar="[NAME=]BUNDLE", help=about)
    add = parser.group("server")
    add("--host HOST", "the address to listen on; 127.0.0.1 (default) serves this machine only", default="127.0.0.1")
    add("--port PORT", "the port to listen on; 0 takes a free port", type=int, default=8000)
    add("--log-format", "the format of the log on stderr", choices=("text", "json"), default="text")
    add("--keep-alive SECONDS", "close a connection that is idle this long", type=positive, default=_KEEP_ALIVE_SECONDS)
    add("--drain-delay SECONDS", "keep serving this long after SIGTERM, while /ready gives 503", type=float, default=0)
    add = parser.group("limits")
    add("--max-queue N", "the most requests that may wait for each model; more get 503", type=int, default=256)
    add("--max-body-bytes N", "the largest request (default: 1 MiB)", type=positive, default=1 << 20)
    add("--max-audio-bytes N", "the largest request with audio (default: 100 MiB)", type=positive, default=100 << 20)
    arguments.add_device(parser)
    arguments.add_request_options(parser, ALL_OPTIONS)


def run(args: Namespace) -> int:
    if not 0 <= args.port <= 65535:
        raise arguments.UsageError(f"--port {args.port} must be from 0 to 65535")
    if not 0 <= args.drain_delay <= 3600:
        raise arguments.UsageError(f"--drain-delay {args.drain_delay:g} must be from 0 to 3600")
    from specdec.runtime.serving.logs import logging_to_stderr
    from specdec.runtime.serving.models import open_bundles
    from specdec.runtime.serving.server import serve

    def open_one(bundle: str, defaults: dict[str, Any]) -> Decoder:
        return arguments.open_bundle(args, bundle, max_queue=args.max_queue, warm_up=True, defaults=defaults)

    with logging_to_stderr(args.log_format), ExitStack() as stack:
        with arguments.usage_errors():
            decoders = open_bundles(named_bundles(args.bundles), arguments.given_options(args), open_one, stack)
        limits = args.max_body_bytes, args.keep_alive, args.drain_delay, args.max_audio_bytes
        try:
            serve(decoders, args.host, args.port, *limits)
        except KeyboardInterrupt:  # say so in the log, since printing would block if nobody reads stderr
            log.warning("Interrupted")
            return 130
    return 0
