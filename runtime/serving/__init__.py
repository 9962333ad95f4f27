"""The HTTP server, on one machine or on Ray. app.py has the routes, and handler.py a request's path through them."""

from importlib.util import find_spec

from specdec.engines.errors import MissingExtraError

if not all(map(find_spec, ("fastapi", "fastapi_offline", "prometheus_client", "sse_starlette", "uvicorn"))):
    raise MissingExtraError("Serving", "serve")
