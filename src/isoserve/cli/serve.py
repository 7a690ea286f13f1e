"""`isoserve serve`."""

import os
from collections.abc import Sequence
from contextlib import ExitStack

from isoserve.cli.syntax import parse_config
from isoserve.config.several import served_configs
from isoserve.engine.launch import first_engines
from isoserve.logs import start_logging
from isoserve.server.listener import bind


def main(arguments: Sequence[str]) -> None:
    start_logging()
    config = parse_config("isoserve serve", arguments)
    # The engine's threads own the cores.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    configs = served_configs(config)
    with bind(config.server) as listener, ExitStack() as engines:
        if len(configs) > 1:
            # This reads each model's config, which would delay the start of a single one.
            from isoserve.engine.sharing import share_memory

            configs = share_memory(configs)
        loading = [engines.enter_context(first_engines(each)) for each in configs]
        # Imported only now, so that the engines load their weights meanwhile.
        from isoserve.server.run import run

        run(configs, listener, loading)
