"""The real Network: gRPC between ranks, and torchft's lighthouse as the coordinator."""

from collections.abc import Callable
from contextlib import ExitStack, closing

from skerry.config.diloco import DilocoConfig, join_address
from skerry.diloco.direct.blobs import BlobTable
from skerry.diloco.direct.grpc_client import Client
from skerry.diloco.direct.grpc_server import Server
from skerry.diloco.direct.lighthouse import LighthouseClient
from skerry.diloco.direct.secret import Keys, endpoint, read_secret

_BYTES_A_MEGABIT = 125_000


class GrpcNetwork:
    def __init__(self, config: DilocoConfig, rank: int, ranks: int) -> None:
        self._config = config
        secret = read_secret(config.secret_file)
        self.keys = Keys(secret) if secret else None
        self.blobs = BlobTable()

        bind, advertised = endpoint(config)
        port = config.port + rank if config.port else 0
        bytes_a_second = config.max_upload_mbit * _BYTES_A_MEGABIT / ranks if config.max_upload_mbit else None
        self._stack = ExitStack()
        self._server = self._stack.enter_context(closing(Server(self.blobs, bind, port, self.keys, bytes_a_second)))
        self.address = join_address(advertised, self._server.port)
        self.fetcher = self._stack.enter_context(closing(Client(self.keys, config.connections, config.stall_timeout)))

    @property
    def bytes_sent(self) -> int:
        return self._server.bytes_sent

    def call_coordinator(self, id: str, healthy: Callable[[], bool]) -> LighthouseClient:
        config = self._config
        assert config.coordinator
        client = LighthouseClient(config.coordinator, id, config.stall_timeout, config.coordinator_timeout, healthy)
        return self._stack.enter_context(closing(client))

    def close(self) -> None:
        self._stack.close()
