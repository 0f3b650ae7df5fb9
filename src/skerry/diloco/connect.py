"""Choosing how this island meets the others. A further way is a package beside `direct/`, and a branch here."""

import socket
from pathlib import Path
from typing import TYPE_CHECKING

from skerry.config import Config
from skerry.config.diloco import DilocoConfig
from skerry.diloco.direct.lighthouse import require_torchft
from skerry.diloco.direct.secret import endpoint
from skerry.diloco.merge.lanes import lanes_of
from skerry.errors import InputError
from skerry.hashing import digest
from skerry.models.spec import ModelSpec

if TYPE_CHECKING:  # `check_islands` runs before any rank starts, and does without torch.
    from skerry.diloco.exchange import Exchange, Island
    from skerry.diloco.plan.messages import Header


def island_name(config: Config) -> str:
    host = socket.gethostname().partition(".")[0][:40]
    folder = digest(str(Path(config.run.dir).resolve()))[:4]
    return config.diloco.island or f"{host}-{folder}"


def check_islands(config: DilocoConfig, spec: ModelSpec) -> None:
    """Raises the InputErrors that need no network to find."""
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
    from skerry.diloco.direct.driver import DirectExchange
    from skerry.diloco.direct.grpc_network import GrpcNetwork

    return DirectExchange(island, header, GrpcNetwork(island.config, island.rank, island.ranks))
