"""Run the prediction service under uvicorn, in one or more worker processes."""

import ipaddress
import os
import socket
import sys
import tempfile
from contextlib import ExitStack, suppress
from functools import partial

import uvicorn
from pydantic import SecretStr
from uvicorn.config import STARTUP_FAILURE
from uvicorn.supervisors import Multiprocess

from bayesctr.runtime.garbage_collection import start_periodic_gc
from bayesctr.runtime.logging_config import configure_logging, logger
from bayesctr.runtime.supervisor import terminate_on_parent_exit
from bayesctr.settings import Settings, create_store, open_redis_url, split_comma_separated
from bayesctr_common.errors import InputError
from bayesctr_model.serialization import load_model
from bayesctr_service.app import ServiceApp
from bayesctr_service.http.authentication import ApiKeyAuthenticator
from bayesctr_service.metrics.recorder import MetricsRecorder
from bayesctr_service.model_loader import ActiveModel, ModelLoader
from bayesctr_service.protocol import PredictHttpProtocol
from bayesctr_service.routes.feedback import FeedbackHandler
from bayesctr_service.warmup import compile_service_kernels

KEEP_ALIVE_SECONDS = 650
"""Idle connection timeout. It exceeds that of common proxies, so that the proxy closes first."""
GIL_SWITCH_INTERVAL_SECONDS = 0.0001
"""Time for which a thread waits for the GIL before it asks the holder to release the GIL.

A short interval reduces `/predict` latency while another thread handles feedback or loads a model.
Python's default is 5 ms.
"""
GRACEFUL_SHUTDOWN_SECONDS = 15
"""Timeout for open requests to finish, which starts `Settings.drain_seconds` after SIGTERM."""
_WORKER_HEALTH_CHECK_TIMEOUT_SECONDS = 60
"""Time after which uvicorn restarts a worker process that does not respond to its health check."""


def run_server(settings: Settings, host: str, port: int, worker_count: int) -> None:
    """Serve HTTP requests until SIGTERM or Ctrl-C.

    Args:
        settings: Service settings. If `settings.model` is set, that file is served without Redis.
            Otherwise the live model in Redis is served.
        host: Address to listen on.
        port: TCP port to listen on.
        worker_count: Number of worker processes. With 1, this process serves the requests.
    """
    with configure_logging(settings), ExitStack() as stack:
        check_listen_address(host, port, has_api_key=bool(settings.api_keys))
        if settings.model:
            load_model(settings.model)  # Report an invalid file once, before any worker starts.
        else:
            redis_url = stack.enter_context(open_redis_url(settings))
            settings = settings.model_copy(update={"redis_url": SecretStr(redis_url)})
        if worker_count > 1:
            metrics_directory = stack.enter_context(
                tempfile.TemporaryDirectory(prefix="bayesctr-metrics-")
            )
            settings = settings.model_copy(update={"metrics_dir": metrics_directory})
        logger.info("Preparing the scoring kernels. The first start compiles them.")
        compile_service_kernels()  # Fill Numba's cache once, before any worker starts.
        _run_uvicorn(settings, host, port, worker_count)


def create_worker_app(settings: Settings) -> ServiceApp:
    """Prepare the current process to serve requests, and return its ASGI application.

    Args:
        settings: Service settings, with either `model` or `redis_url` set.
    """
    with configure_logging(settings):
        terminate_on_parent_exit()
        compile_service_kernels()
        store = None
        if settings.redis_url and not settings.model:
            store = create_store(settings, settings.redis_url.get_secret_value())
        model_loader = ModelLoader(store)
        if settings.model:
            model = load_model(settings.model)
            model_loader.activate_model(ActiveModel(version="file", revision=0, model=model))
        keep_fields = split_comma_separated(settings.keep_fields)
        app = ServiceApp(
            model_loader,
            FeedbackHandler(model_loader, store, keep_fields, settings.stream_max_bytes),
            ApiKeyAuthenticator(settings.api_keys),
            MetricsRecorder(settings.metrics_dir),
        )
        sys.setswitchinterval(GIL_SWITCH_INTERVAL_SECONDS)
        start_periodic_gc()
        return app


def check_listen_address(host: str, port: int, has_api_key: bool) -> None:
    """Check that the service can listen on an address, and is not exposed without an API key.

    Args:
        host: Address to listen on. An empty string means all IPv4 addresses.
        port: TCP port to listen on.
        has_api_key: Whether requests must have an API key.

    Raises:
        InputError: `host` is not a loopback address and `has_api_key` is false, or `host` and
            `port` cannot be resolved or bound.
    """
    try:
        address_infos = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)
        ip_addresses = [socket_address[0] for *_, socket_address in address_infos]
        is_loopback = all(ipaddress.ip_address(address).is_loopback for address in ip_addresses)
        if not (has_api_key or is_loopback):
            raise InputError(
                f"--host {host} is not a loopback address, and there is no API key. "
                "Set BAYESCTR_API_KEY, or serve on 127.0.0.1."
            )
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        # `create_server` appends the address to `error.strerror`, so use `os.strerror` instead.
        # A name resolution error has a negative errno, which `os.strerror` cannot describe.
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise InputError(
            f"Cannot listen on {host}:{port}: {cause}. Change --host or --port."
        ) from error


def _run_uvicorn(settings: Settings, host: str, port: int, worker_count: int) -> None:
    """Run uvicorn with an application factory that passes `settings` to the workers.

    `uvicorn.run` is reimplemented here because, with several workers, it accepts the factory only
    as an import string, which cannot have arguments.
    """
    config = uvicorn.Config(
        partial(create_worker_app, settings),
        factory=True,
        host=host,
        port=port,
        workers=worker_count,
        http=PredictHttpProtocol,
        ws="none",
        access_log=False,
        log_config=None,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_lame_duck=settings.drain_seconds,
        timeout_graceful_shutdown=GRACEFUL_SHUTDOWN_SECONDS,
        timeout_worker_healthcheck=_WORKER_HEALTH_CHECK_TIMEOUT_SECONDS,
    )
    if worker_count > 1:
        with suppress(KeyboardInterrupt):
            Multiprocess(config, sockets=[config.bind_socket()]).run()
        return
    server = uvicorn.Server(config)
    with suppress(KeyboardInterrupt):
        server.run()
    if not server.started:
        sys.exit(STARTUP_FAILURE)
