"""`isoserve verify`: checks that one request gets one answer, in a deployment or on a running server."""

import os
from collections.abc import Sequence

from isoserve.cli.syntax import Parser
from isoserve.cli.terminal import parse
from isoserve.cli.verify.compare import TOLERANCE
from isoserve.cli.verify.remote import check_server
from isoserve.cli.verify.server import Server


def main(arguments: Sequence[str]) -> int:
    if not {"--url", "--requests", "--against"} & {argument.partition("=")[0] for argument in arguments}:
        from isoserve.cli.verify import local

        return local.main(arguments)
    parser = Parser("isoserve verify", allow_abbrev=False)
    parser.add_argument("--url", required=True)
    parser.add_argument("--tolerance", type=float, default=TOLERANCE)
    for name in ("model", "api-key", "checks", "requests", "against", "against-model", "against-api-key"):
        parser.add_argument(f"--{name}")
    options = parse(parser, arguments)
    if not 0 <= options.tolerance <= 100:
        parser.error("--tolerance must be from 0 to 100")
    if options.requests is None and options.against is None:
        if options.against_model or options.against_api_key:
            parser.error("the --against- flags need --requests and --against")
        server = Server(options.url, options.api_key or os.environ.get("VLLM_API_KEY"), options.model)
        return check_server(server, options.checks, options.tolerance)
    if options.requests is None or options.against is None:
        parser.error("--requests and --against go together")
    if options.checks is not None:
        parser.error("--checks doesn't apply to --requests")
    from isoserve.cli.verify.replay import replay

    # No key comes from the environment, since nothing says which server it is for.
    first = Server(options.url, options.api_key, options.model)
    second = Server(options.against, options.against_api_key, options.against_model, "--against-")
    return replay(options.requests, (first, second), options.tolerance)
