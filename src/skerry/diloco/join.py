"""Setting up a rank's end of a run: its lanes, its server, and its line to the coordinator."""

import secrets
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Self

from skerry.config import Config
from skerry.config.diloco import join_address
from skerry.data.loader import Data
from skerry.diloco.client import Client
from skerry.diloco.codecs import make_codec
from skerry.diloco.courier import Courier
from skerry.diloco.keeper import Keeper
from skerry.diloco.lanes import lanes_of
from skerry.diloco.lighthouse import Line
from skerry.diloco.meeting import Usher
from skerry.diloco.member import Member
from skerry.diloco.planner import Size
from skerry.diloco.secret import Keys, endpoint, read_secret
from skerry.diloco.server import Server, Shelf
from skerry.diloco.shared import Card, Shared
from skerry.diloco.terms import terms_of, token_limit
from skerry.hashing import digest
from skerry.metrics.observer import Observer
from skerry.models.spec import ModelSpec
from skerry.parallel.world import Channel, World


def default_name(config: Config) -> str:
    return f"{socket.gethostname().partition('.')[0][:40]}-{digest(str(Path(config.run.dir).resolve()))[:4]}"


class Station:
    """A context manager. Making and starting it are collective."""

    def __init__(self, config: Config, spec: ModelSpec, world: World, data: Data) -> None:
        self._config, self._world, self._data, diloco = config, world, data, config.diloco
        self.name: str = world.host.broadcast(diloco.island or default_name(config))
        self.terms = terms_of(config, spec, data.tokenizer.fingerprint if data.tokenizer else None)
        self.shapes, self.lanes = spec.shapes(), lanes_of(spec)
        codec = make_codec(diloco.codec, diloco.topk)
        self._size = Size(spec.parameters, spec.layers, sum(codec.size(lane.length) for lane in self.lanes))
        secret, (bind, self._host) = read_secret(diloco.secret_file), endpoint(diloco)
        self._keys, shelf = Keys(secret) if secret else None, Shelf()
        rate = diloco.max_upload_mbit and diloco.max_upload_mbit * 125_000 / world.size
        self._stack = stack = ExitStack()
        port = diloco.port and diloco.port + world.rank
        self.server = stack.enter_context(closing(Server(shelf, bind, port, self._keys, rate)))
        client = stack.enter_context(closing(Client(self._keys, diloco.connections, diloco.stall_timeout)))
        owned = [lane for lane in self.lanes if lane.owner(world.size) == world.rank]
        self.keeper = Keeper(self.name, owned, codec, diloco.outer, client, shelf)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def start(self, shared: Shared, observer: Observer, healthy: Callable[[], bool]) -> Courier:
        config, world, diloco = self._config, self._world, self._config.diloco
        id, started = world.host.broadcast([secrets.token_hex(6), time.time()])
        identity = Card(
            id=id,
            name=self.name,
            started=started,
            terms=self.terms,
            addresses=world.host.gather(join_address(self._host, self.server.port)),
            data=self._data.fingerprint,
            batch=config.data.batch_size,
            seq_len=config.data.seq_len,
            token_limit=token_limit(config, self._data.rows_per_epoch),
            min_islands=diloco.min_islands,
            carry_on=diloco.carry_on,
        )
        self.keeper.publish(shared)
        member, usher = Member(identity, shared, self._size, diloco.stall_timeout), None
        if world.rank == 0 and not member.done:
            assert diloco.coordinator
            line = Line(
                diloco.coordinator,
                f"{self.name}#{id}",
                diloco.stall_timeout,
                diloco.coordinator_timeout,
                healthy,
            )
            usher = Usher(self._stack.enter_context(closing(line)), self._keys)
        limits = self._size.update_bytes, diloco.stall_timeout
        return Courier(member, self.keeper, usher, Channel(world.size), observer, limits)
