"""Choosing how this island meets the others. A further way is a package beside these two, and a branch here."""

import socket
from pathlib import Path
from typing import TYPE_CHECKING

from skerry.config import Config
from skerry.diloco.direct.endpoint import endpoint
from skerry.diloco.direct.lighthouse import require_torchft
from skerry.diloco.merge.lanes import lanes_of
from skerry.diloco.secret import read_secret
from skerry.errors import InputError
from skerry.hashing import digest
from skerry.models.spec import ModelSpec
from skerry.storage.bucket import folder_of

if TYPE_CHECKING:  # `check_islands` runs before any rank starts, and does without torch.
    from skerry.diloco.exchange import Exchange, Island
    from skerry.diloco.plan.messages import Header


def island_name(config: Config) -> str:
    host = socket.gethostname().partition(".")[0][:40]
    folder = digest(str(Path(config.run.dir).resolve()))[:4]
    return config.diloco.island or f"{host}-{folder}"


def check_islands(whole: Config, spec: ModelSpec) -> None:
    """Raises the InputErrors that need no network to find."""
    config = whole.diloco
    if config.store:
        read_secret(config.secret_file)
        folder = folder_of(config.store)
        if folder and folder.resolve() == Path(whole.run.dir).resolve():
            raise InputError("diloco.store is shared by all islands, and run.dir is this one's own. Make them differ.")
    else:
        require_torchft()
        endpoint(config)
    if config.fragments:
        lanes = lanes_of(spec)

        def none_is_empty(fragments: int) -> bool:
            return len({lane.fragment(fragments) for lane in lanes}) == fragments

        most = next(filter(none_is_empty, range(config.fragments, 0, -1)))
        if most < config.fragments:
            raise InputError(
                f"diloco.fragments = {config.fragments} is more than this model has parts. Use {most} or fewer."
            )


def open_exchange(island: "Island", header: "Header") -> "Exchange":
    """`header` is that of the state which the island starts with. Collective."""
    if island.config.store:
        from skerry.diloco.store.client import Store
        from skerry.diloco.store.driver import StoreExchange

        return StoreExchange(island, header, Store(island.config))
    from skerry.diloco.direct.driver import DirectExchange
    from skerry.diloco.direct.grpc_network import GrpcNetwork

    return DirectExchange(island, header, GrpcNetwork(island.config, island.rank, island.ranks))
