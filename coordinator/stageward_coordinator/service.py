"""The coordinator as a process: two listeners, and a term of leadership whenever it can get the lease."""

import asyncio
import logging
import socket
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

import grpc
import uvicorn

from stageward.addresses import Address
from stageward.errors import BadInput
from stageward_coordinator.cluster import Cluster
from stageward_coordinator.rest.app import make_app
from stageward_coordinator.rest.prefix import UnderPrefix
from stageward_coordinator.store import Deposed, Store, StoreAway
from stageward_coordinator.store.lease import Lease
from stageward_coordinator.store.write_behind import WriteBehind, read_all
from stageward_coordinator.tokens import Tokens
from stageward_coordinator.watchdog.alerts.notifications import Destination, notify
from stageward_coordinator.watchdog.jobs.retention import Retention
from stageward_coordinator.watchdog.jobs.stored import HISTORY
from stageward_coordinator.watchdog.nodes.rpc import Control
from stageward_proto.control_pb2_grpc import add_ControlServicer_to_server
from stageward_proto.transport import SERVER_OPTIONS

log = logging.getLogger(__name__)

_STANDBY_RETRY_S = 0.1


@dataclass(frozen=True)
class Settings:
    """What the flags of `stageward coordinator` decide."""

    http: Address
    grpc: Address
    tokens: Tokens
    store: Store
    tls: tuple[Path, Path] | None = None
    """The files of the certificate chain and of its key, for both ports."""
    destinations: Sequence[Destination] = ()
    public_url: str | None = None
    """The address at which people reach the dashboard, for the links in alerts. It may have a path."""
    retention: Retention = Retention()  # noqa: RUF009


class _HttpServer(uvicorn.Server):
    """A uvicorn server that leaves signals alone, and sleeps until it is told to leave."""

    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.leaving = asyncio.Event()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # Signals belong to whoever runs the service.

    async def main_loop(self) -> None:
        # uvicorn's own loop wakes ten times a second, which ranks on the same machine would pay for.
        await self.leaving.wait()


class Service:
    """Serves REST and gRPC for as long as it runs, and leads whenever it holds the store's lease."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.cluster: Cluster | None = None
        """None while this coordinator is a standby."""
        self.leading = asyncio.Event()
        self._is_elected = False

    async def await_lead(self, patience_s: float) -> None:
        """Return once it leads, or has not been elected within `patience_s`. Taking a large cluster over is slow."""
        while self.cluster is None:
            with suppress(TimeoutError):
                async with asyncio.timeout(patience_s):
                    await self.leading.wait()
            if not self._is_elected:
                return

    async def listen(self) -> None:
        """Bind both ports. Afterwards `http` and `grpc` hold the addresses, with any port 0 made real."""
        settings = self._settings
        if settings.tls:
            try:
                ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(*settings.tls)
            except OSError as error:
                raise BadInput(
                    f"--tls-cert and --tls-key: they should be a PEM certificate and its key ({error})."
                ) from None
        try:
            listener = socket.create_server(settings.http, family=settings.http.family, backlog=1024)
        except OSError as error:
            raise BadInput(f"--http: cannot listen on {settings.http} ({error.strerror}). Choose another.") from None
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.http = settings.http._replace(port=listener.getsockname()[1])
        self._rpc = grpc.aio.server(options=SERVER_OPTIONS)
        add_ControlServicer_to_server(Control(settings.tokens, self), self._rpc)
        try:
            self.grpc = settings.grpc._replace(port=self._add_port(str(settings.grpc)))
        except RuntimeError:
            listener.close()
            raise BadInput(f"--grpc: cannot listen on {settings.grpc}. Choose another.") from None
        self._listener = listener

    def _add_port(self, address: str) -> int:
        if self._settings.tls is None:
            return self._rpc.add_insecure_port(address)
        certificate, key = (path.read_bytes() for path in self._settings.tls)
        return self._rpc.add_secure_port(address, grpc.ssl_server_credentials([(key, certificate)]))

    @property
    def url(self) -> str:
        """The address at which people reach it."""
        if self._settings.public_url:
            return self._settings.public_url.rstrip("/")
        address = self.http
        if address.host in ("0.0.0.0", "::"):  # That stands for all interfaces, and leads nobody anywhere.
            address = address._replace(host=socket.gethostname())
        scheme = "https" if self._settings.tls else "http"
        return f"{scheme}://{address}"

    async def run(self) -> None:
        """Serve, and lead or stand by, until this is cancelled."""
        app = make_app(self._settings.tokens, lambda: self.cluster, self.grpc, tls=bool(self._settings.tls))
        prefix = unquote(urlsplit(self.url).path)
        served = UnderPrefix(app, prefix) if prefix else app
        config = uvicorn.Config(served, log_config=None, access_log=False, lifespan="off", timeout_graceful_shutdown=1)
        if self._settings.tls:
            config.ssl_certfile, config.ssl_keyfile = self._settings.tls
        http = _HttpServer(config)
        serving = asyncio.create_task(http.serve([self._listener]))
        await self._rpc.start()
        try:
            while True:
                try:
                    await self._lead(await self._elected())
                except Deposed:
                    log.warning("Another coordinator has taken over. This one is now a standby.")
                except StoreAway as error:
                    log.warning("The store went away while it was read (%s).", error)
                    await asyncio.sleep(_STANDBY_RETRY_S)
        finally:
            http.leaving.set()
            await self._rpc.stop(None)
            await serving

    async def _elected(self) -> int:
        """Wait for the lease, and return its epoch."""
        store = self._settings.store
        last_news = ""
        while True:
            try:
                epoch = await asyncio.to_thread(store.acquire)
                if epoch:
                    return epoch
                news = f"Another coordinator holds {store}. Standing by."
            except StoreAway as error:
                news = f"The store is away ({error}). Standing by."
            if news != last_news:
                log.warning(news)
                last_news = news
            await asyncio.sleep(_STANDBY_RETRY_S)

    async def _lead(self, epoch: int) -> None:
        """Lead for one term. Raise `Deposed` when that ends, or `StoreAway` if the store cannot be loaded."""
        store = self._settings.store
        lease = Lease(store)
        self._is_elected = True
        # The tasks that keep the lease and write the store outlast the others, so that the last changes are saved.
        store_tasks = [asyncio.create_task(lease.keep())]
        cluster_tasks = []
        try:
            writer = WriteBehind(store, await asyncio.to_thread(read_all, store, but_for=[HISTORY]))
            cluster = await asyncio.to_thread(Cluster, writer, lease, epoch, self._settings.retention)
            writing = asyncio.create_task(writer.keep())
            store_tasks.append(writing)
            await cluster.take_over_jobs()
            cluster_tasks.append(asyncio.create_task(cluster.run()))
            cluster_tasks.append(asyncio.create_task(notify(cluster.alerts, self._settings.destinations, self.url)))
            await asyncio.sleep(0)
            self.cluster = cluster
            self.leading.set()
            log.info("Leading, with the state in %s.", store)
            ended, _ = await asyncio.wait([*store_tasks, *cluster_tasks], return_when=asyncio.FIRST_COMPLETED)
            ended.pop().result()
        finally:
            led_cluster = self.cluster
            self.cluster = None
            self._is_elected = False
            self.leading.clear()
            for task in cluster_tasks:
                task.cancel()
            if led_cluster and not writing.done():
                await led_cluster.save_all()
            for task in store_tasks:
                task.cancel()
            await asyncio.gather(*store_tasks, return_exceptions=True)
            with suppress(StoreAway):
                await asyncio.to_thread(lease.release)
