"""Starts the engines and the HTTP server, and runs them until a signal stops the server."""

import asyncio
import gc
import ipaddress
import logging
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import NamedTuple

import uvicorn
import uvloop

from isoserve import __version__
from isoserve.client.connection import EngineLauncher
from isoserve.client.startup import launcher_for
from isoserve.config import Config, ServerConfig
from isoserve.engine.launch import EngineProcess
from isoserve.errors import SetupError
from isoserve.processing.model_text import ModelText
from isoserve.server.admission import bounded
from isoserve.server.app import create_app
from isoserve.server.connections import HttpConnection, HttpServer, allow_connections
from isoserve.server.listener import cannot_listen
from isoserve.server.service import Service
from isoserve.server.startup import running
from isoserve.server.summary import summary

logger = logging.getLogger("isoserve")


class _Model(NamedTuple):
    config: Config
    engines: EngineLauncher
    text: ModelText


def run(configs: Sequence[Config], listener: socket.socket, loading: Sequence[list[EngineProcess]]) -> None:
    """Serves the models of `configs`. `loading` has each one's engines that have already been started."""
    _check_tls(configs[0].server)
    HttpConnection.max_connections = allow_connections()
    # While a thread preprocesses a request, the event loop waits this long for the GIL after a system call.
    sys.setswitchinterval(0.001)
    # uvicorn drains and then raises the signal again. Exiting by an exception lets the clean-up run.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    models = [
        _Model(config, launcher_for(config, own), ModelText(config))
        for config, own in zip(map(bounded, configs), loading, strict=True)
    ]
    uvloop.run(_serve(models, listener))


async def _serve(models: Sequence[_Model], listener: socket.socket) -> None:
    try:
        async with AsyncExitStack() as stack:
            first = await stack.enter_async_context(running(*models[0]))
            for model in models[1:]:
                await stack.enter_async_context(running(*model, first))
            await _listen(first, listener)
    finally:
        # After a second Ctrl-C or --shutdown-timeout, requests are still open. This lets them send an error.
        await asyncio.sleep(0.05)
        # Any that remain are about to be cancelled, and uvicorn would log a traceback for each.
        logging.getLogger("uvicorn.error").disabled = True


async def _listen(service: Service, listener: socket.socket) -> None:
    server = service.config.server
    logged = () if server.disable_log_stats else service.services
    stats = [asyncio.create_task(each.metrics.log_forever()) for each in logged]
    try:
        options = uvicorn.Config(
            create_app(service),
            http=HttpConnection,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level=server.uvicorn_log_level,
            access_log=not server.disable_uvicorn_access_log,
            timeout_keep_alive=server.keep_alive_timeout,
            ssl_keyfile=server.ssl_keyfile,
            ssl_certfile=server.ssl_certfile,
            ssl_ca_certs=server.ssl_ca_certs,
            ssl_cert_reqs=server.ssl_cert_reqs,
        )
        try:
            listener.listen(options.backlog)
        except OSError as error:
            raise cannot_listen(server, error) from error
        logger.info("Version: isoserve %s.", __version__)
        for each in service.services:
            for line in summary(each.config, each.processor.info):
                logger.info("%s", line)
            if each.processor.defaults and not each.processor.info.pooling:
                logger.info("Sampling defaults from the generation config: %s.", each.processor.defaults)
        if server.allow_runtime_lora_updating:
            logger.warning("Clients can load adapters from this machine's folders and from the hub.")
        _announce(server, listener)
        # The objects that exist at this point live until exit, so the garbage collector can skip them.
        gc.freeze()
        while_draining = [each.client.fail_if_paused for each in service.services]
        await HttpServer(options, server.shutdown_timeout, while_draining).serve([listener])
    finally:
        for task in stats:
            task.cancel()


def _check_tls(server: ServerConfig) -> None:
    if not server.ssl_certfile:
        if server.ssl_keyfile or server.ssl_ca_certs or server.ssl_cert_reqs:
            raise SetupError("The other --ssl- flags need --ssl-certfile; add it or remove them.")
        return
    import ssl

    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(server.ssl_certfile, server.ssl_keyfile, password="")
        if server.ssl_ca_certs:
            context.load_verify_locations(server.ssl_ca_certs)
    except OSError as error:
        raise SetupError(
            f"Can't load the TLS files ({error}); the --ssl- flags must name unencrypted PEM files."
        ) from error


def _announce(server: ServerConfig, listener: socket.socket) -> None:
    if server.uds:
        logger.info("Listening on %s", server.uds)
        return
    host, port = listener.getsockname()[:2]
    if not server.api_key and not ipaddress.ip_address(host).is_loopback:
        logger.warning(
            "Anyone who can reach this machine can use the server; set --api-key or --host 127.0.0.1."
        )
    scheme = "https" if server.ssl_certfile else "http"
    logger.info("Listening on %s://%s:%d", scheme, f"[{host}]" if ":" in host else host, port)
