"""`isoserve serve`."""

import os
from collections.abc import Sequence

from isoserve.cli.syntax import parse_config
from isoserve.engine.process import EngineProcess, replica_config
from isoserve.logs import start_logging
from isoserve.parallel.layout import checked
from isoserve.server.listener import bind


def main(arguments: Sequence[str]) -> None:
    start_logging()
    config = parse_config("isoserve serve", arguments)
    checked(config)
    # The engine's threads own the cores.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    with bind(config.server) as listener:
        loading = []
        try:
            if config.distributed_executor_backend == "mp":
                for replica in range(config.data_parallel_size):
                    loading.append(EngineProcess(replica_config(config, replica)))
            # Imported only now, so that the engines load their weights meanwhile.
            from isoserve.server.run import run

            run(config, listener, loading)
        finally:
            for engine in loading:
                engine.kill()
