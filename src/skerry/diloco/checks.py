"""What can be known of an island before any rank starts, and without the network."""

import socket
from pathlib import Path

from skerry.config import Config
from skerry.diloco.merge.lanes import lanes_of
from skerry.diloco.transport.peers import endpoint
from skerry.diloco.transport.secret import read_secret
from skerry.errors import InputError
from skerry.hashing import digest
from skerry.models.spec import ModelSpec
from skerry.storage.bucket import check_shared_folder


def island_name(config: Config) -> str:
    host = socket.gethostname().partition(".")[0][:40]
    folder = digest(str(Path(config.run.dir).resolve()))[:4]
    return config.diloco.island or f"{host}-{folder}"


def check_islands(whole: Config, spec: ModelSpec) -> None:
    """Raises InputError."""
    config = whole.diloco
    read_secret(config.secret_file)
    folder = config.store_folder
    if folder and folder.resolve() == Path(whole.run.dir).resolve():
        raise InputError("diloco.store is shared by all islands, and run.dir is this one's own. Make them differ.")
    if folder:
        check_shared_folder(folder)
    if config.serves:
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
