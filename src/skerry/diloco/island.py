"""What an island brings to the exchange, on one rank."""

import secrets
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from skerry.checkpoint.format.manifest import Provenance
from skerry.config import Config
from skerry.data.sampling.corpus import Shareable
from skerry.data.sampling.loader import Data
from skerry.data.sampling.mix import DataMix
from skerry.data.tokens.tokenizer import Tokenizer
from skerry.diloco.audit import Checks
from skerry.diloco.checks import island_name
from skerry.diloco.log.admission import Wish
from skerry.diloco.log.header import Pool
from skerry.diloco.log.records import Member, Speed, Workload
from skerry.diloco.log.settings import recipe_of, settings_of
from skerry.diloco.merge import fused
from skerry.diloco.merge.footprint import codec_of
from skerry.diloco.merge.lanes import lanes_of
from skerry.diloco.merge.state import GlobalState
from skerry.diloco.transport.secret import read_secret
from skerry.hashing import digest
from skerry.metrics.observer import Observer
from skerry.models.build import Model
from skerry.models.spec import ModelSpec
from skerry.parallel.channel import Channel
from skerry.parallel.device import core_share
from skerry.parallel.world import World


@dataclass(frozen=True)
class LoopHooks:
    """What the exchange needs of the training loop."""

    should_stop: Callable[[], bool]
    weights_replaced: Callable[[], None]
    follow_mix: Callable[[DataMix], None]
    await_written: Callable[[], None]
    """Returns once no save is reading the tensors that `Sync.state` gave."""


@dataclass(frozen=True)
class Island:
    member: Member
    """Its addresses and its speed are yet to be filled in."""
    wish: Wish
    config: Config
    spec: ModelSpec
    tokenizer: Tokenizer | None
    provenance: Provenance
    shared_data: Shareable
    """Empty without `data.share`."""
    is_whole: bool
    """Whether the lanes hold all of the model's tensors."""
    rank: int
    channel: Channel
    """To the island's other ranks, for the exchange thread alone."""
    state: GlobalState
    checks: Checks | None
    """For the training thread alone."""
    observer: Observer
    cancelled: threading.Event
    """Set by the training thread when waiting should end."""

    @property
    def name(self) -> str:
        return self.member.name


def _place_of(run_dir: Path) -> str:
    """Clones of one machine have its name and its paths, but not its boot, and containers have other inodes."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    folder = run_dir.stat()
    return digest(socket.gethostname(), boot.exists() and boot.read_text(), folder.st_dev, folder.st_ino)[:16]


def island_of(
    config: Config,
    model: Model,
    world: World,
    data: Data,
    observer: Observer,
    provenance: Provenance,
    went_back_at: float,
    checks: Checks | None = None,
    is_reopened: bool = False,
    rewards: str | None = None,
) -> Island:
    """`rewards` is their fingerprint. Collective."""
    spec = model.spec
    diloco = config.diloco
    if codec_of(diloco).name == "entropy":
        fused.kernels()  # Building them in the first merge would make this island late for it.

    place = _place_of(Path(config.run.dir))
    id, name, started, place = world.host.broadcast([secrets.token_hex(6), island_name(config), time.time(), place])
    member = Member(
        id=id,
        name=name,
        started=started,
        place=place,
        addresses=[],
        workload=Workload(
            data.fingerprint, config.data.batch_size, config.data.seq_len, checks.is_noise if checks else None
        ),
        speed=Speed(world.size),
        min_islands=diloco.min_islands,
        carry_on=diloco.carry_on,
        paces=diloco.pacing,
        checks=checks is not None,
        uses_muon=config.optim.name == "muon",
    )
    tokenizer = data.tokenizer.fingerprint if data.tokenizer else None
    wish = Wish(
        settings=settings_of(config, spec.describe(), tokenizer, provenance.frozen, provenance.reference, rewards),
        recipe=recipe_of(config, data.fingerprint, provenance.first_weights),
        went_back_at=went_back_at,
        may_replace=diloco.store_is_reused,
        is_guest=bool(diloco.store and diloco.coordinator_address),
        pool=Pool(data.rows_per_epoch, data.mix),
        shares_data=config.data.share,
        has_secret=read_secret(diloco.secret_file) is not None,
        may_go_unencrypted=diloco.insecure or diloco.store_is_reused,
        is_joining=diloco.join,
        is_reopened=is_reopened,
    )
    owned = [lane for lane in lanes_of(spec) if lane.owner(world.size) == world.rank]
    return Island(
        member=member,
        wish=wish,
        config=config,
        spec=spec,
        tokenizer=data.tokenizer,
        provenance=provenance,
        shared_data=data.shareable if config.data.share else {},
        is_whole=not model.buffers and all(map(spec.trains, spec.shapes())),
        rank=world.rank,
        channel=Channel(world.size),
        state=GlobalState(owned, diloco, config.compute.threads or core_share(world.local_size)),
        checks=checks,
        observer=observer,
        cancelled=threading.Event(),
    )
