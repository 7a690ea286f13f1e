"""Builds the service that the routes share around a running engine client."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from isoserve.client.connection import EngineLauncher
from isoserve.client.startup import running_client
from isoserve.config import Config, served_names
from isoserve.processing.model_text import ModelText
from isoserve.processing.processor import Processor
from isoserve.server.metrics import Metrics
from isoserve.server.service import Service


@asynccontextmanager
async def running(
    config: Config, launcher: EngineLauncher, text: ModelText, first: Service | None = None
) -> AsyncIterator[Service]:
    """Yields the service once its engines are ready, for the server, `run-batch` and `verify`.

    For a model of `--with-model`, `first` is the service of the server's first model.
    """
    metrics = Metrics(config, served_names(config)[0], first.metrics if first else None)
    async with running_client(config, launcher, metrics.engines) as client:
        if config.enable_lora:
            metrics.follow_adapters(client.adapter_names)
        yield Service(
            config, Processor(config, text, client.info), client, metrics, first.services if first else []
        )
