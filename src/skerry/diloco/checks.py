"""What can be known of an island before it is built."""

import socket
from pathlib import Path

from skerry.config import Config
from skerry.diloco.log.header import Header
from skerry.diloco.log.reading import Reader
from skerry.diloco.merge.lanes import lanes_of
from skerry.diloco.transport.peers import endpoint
from skerry.diloco.transport.secret import VARIABLE, read_secret
from skerry.diloco.transport.store import Store
from skerry.errors import InputError, RunError
from skerry.hashing import digest
from skerry.models.spec import ModelSpec
from skerry.storage.folders import check_shared_folder

_SECONDS_TO_LOOK = 5.0


def island_name(config: Config) -> str:
    host = socket.gethostname().partition(".")[0][:40]
    folder = digest(str(Path(config.run.dir).resolve()))[:4]
    return config.diloco.island or f"{host}-{folder}"


def check_islands(whole: Config, spec: ModelSpec) -> None:
    """Raises InputError."""
    config = whole.diloco
    if not read_secret(config.secret_file) and whole.data.share and not config.insecure:
        raise InputError(
            f"data.share would put the data into the store unencrypted, since {VARIABLE} is not set. Give every site "
            "the same secret, or set diloco.insecure = true."
        )
    folder = config.store_folder
    if folder and folder.resolve() == Path(whole.run.dir).resolve():
        raise InputError("diloco.store is shared by all islands, and run.dir is this one's own. Make them differ.")
    if folder:
        check_shared_folder(folder)
    if config.serves:
        endpoint(config)
    if config.fragments and config.fragments > (most := len(lanes_of(spec))):
        raise InputError(
            f"diloco.fragments = {config.fragments} is more than this model has parts. Use {most} or fewer."
        )


def has_moved_on(config: Config, own: Header) -> bool:
    """Whether the store's run has gone on from an island's state, with the same settings. False if it cannot tell."""
    try:
        store = Store(config.diloco.model_copy(update={"stall_timeout": _SECONDS_TO_LOOK}))
        run = store.find_run()
        last = store.run_steps(Reader().last_record(run)) if run else None
    except (InputError, RunError):  # An island that has finished needs no store.
        return False
    theirs = last.after if last else own
    is_later = theirs.records > own.records and theirs.merged_time >= own.merged_time
    is_later |= theirs.rolled_back_at > own.rolled_back_at
    return is_later and (theirs.run, theirs.settings) == (own.run, own.settings)
