"""When an island sends each fragment, and when each result lands. It has no tensors, threads or clocks.

Where a result lands depends on the step alone, never on when it arrived, so a run repeats exactly.
"""

from dataclasses import dataclass, field
from typing import Literal

from skerry import ranges
from skerry.diloco.log.header import Header
from skerry.diloco.log.records import Member, Offer, Verdict
from skerry.ranges import Ranges

_MOST_WARMUP = 40
"""Steps. Adam's second moment takes about this long to settle, with its usual beta."""
_FEWEST_TIMED = 3
"""Steps after each sending. The first of them shares the device with the copying of the update."""


@dataclass
class Unsent:
    """What a fragment has been trained on since it was last sent."""

    targets: int = 0
    steps: int = 0
    summed_lr: float = 0.0
    applied_lr: float = 0.0
    """Summed too, but with the warm-up that follows a restart."""
    lr_before: float = 0.0
    """The mean inner learning rate of the steps before these. 0 if it is not known."""

    @property
    def mean_lr(self) -> float:
        return self.summed_lr / max(1, self.steps)


@dataclass(frozen=True)
class InFlight:
    """A fragment from its sending to its landing."""

    offer: Offer
    fragment: int
    lands_at: int


@dataclass
class MergeSchedule:
    header: Header
    """As of the last landing. The exchange thread's may be further on."""
    step: float
    """With pacing, one of the island's steps can count for more than one."""
    next_merge: int
    tokens: int
    unsent_rows: int = 0
    fragments: list[Unsent] = field(default_factory=list)
    in_flight: list[InFlight] = field(default_factory=list)
    """Oldest first."""
    warmup_left: int = 0
    """Steps until an optimizer that was emptied has the full learning rate again."""
    stride: float = 1
    """What each step up to the next merge counts for. It holds all the way, so that the fastest takes them all."""
    is_late: bool = False
    """It has begun this round after the others, so even without pacing it does not keep them waiting."""
    has_skipped: bool = False
    """It has come to the next merge early, for lack of rows."""
    is_hurried: bool = False
    """Another island waits at the next merge, so this one takes no further step before it."""
    resized_at: int = 0
    """The step at which it last learnt of a new length of round. It may be past merges of that one by then."""

    @classmethod
    def at(cls, header: Header, tokens: int) -> "MergeSchedule":
        """Of an island that has the global weights, and no work of its own."""
        return cls(header, header.step, header.merges, tokens, fragments=[Unsent() for _ in header.merged_at])

    def restarted_at(self, header: Header) -> "MergeSchedule":
        """At the full learning rate, an empty optimizer would move much further than the others'."""
        restarted = MergeSchedule.at(header, self.tokens)
        if header.step and header.founded:
            restarted.warmup_left = restarted._warmup_steps
            restarted.is_late = True
        return restarted

    @property
    def _warmup_steps(self) -> int:
        return min(self.header.in_force.inner_steps, _MOST_WARMUP)

    @property
    def lr_scale(self) -> float:
        return 1 - self.warmup_left / (self._warmup_steps + 1)

    @property
    def unmerged_rows(self) -> int:
        """The rows at the front of the island's lease that it has trained on."""
        return self.unsent_rows + sum(sent.offer.rows for sent in self.in_flight)

    def is_timed(self, me: Member) -> bool:
        """Whether the next step counts towards the island's speed, which is while the slowest is training too.

        Islands may share cores. The one that the others wait for would then seem ever faster, and take over the run.
        """
        chosen = self.header.in_force
        slowest_steps = chosen.inner_steps / chosen.fragments / max(self.header.strides.values(), default=1)
        return self.unsent_rows // me.workload.batch < max(_FEWEST_TIMED, slowest_steps)

    def rows(self, me: Member, ahead: int) -> Ranges:
        """Those of the next step, or of one that many further on."""
        lease = self.header.leases.rows_of(me.name, me.workload.data)
        unused = ranges.after(lease, self.unmerged_rows + ahead * me.workload.batch)
        return ranges.first(unused, me.workload.batch)

    def add_step(self, me: Member, targets: int, lr: float, is_waited_for: bool) -> None:
        """`is_waited_for` says that another island has come to the next merge, and that this one is to hurry."""
        if not self.unsent_rows:
            self.stride = self.header.strides.get(me.name, 1)
        self.unsent_rows += me.workload.batch
        self.tokens += me.workload.batch * me.workload.seq_len
        for unsent in self.fragments:
            unsent.targets += targets
            unsent.steps += 1
            unsent.summed_lr += lr
            unsent.applied_lr += lr * self.lr_scale
        self.warmup_left = max(0, self.warmup_left - 1)

        self.step = min(self.step + self.stride, self.header.steps)
        is_nearer_now = self.due - self.step < max(self.stride / 2, self.stride - 1)  # Never more than a step late.
        if me.paces and is_nearer_now:
            self.step = max(self.step, self.due)
        self.is_hurried = is_waited_for
        self._hurry()

    def _hurry(self) -> None:
        """To the next merge, by way of each landing before it, since that may bring the merge forward."""
        if self.is_hurried:
            self.step = max(self.step, self._next_event)

    @property
    def _next_event(self) -> int:
        return min([self.due, *map(self._landing, self.in_flight[:1])])

    @property
    def due(self) -> int:
        """The step of the next merge."""
        return min(max(self.header.due(self.next_merge), self.resized_at), self.header.steps)

    def _landing(self, sent: InFlight) -> int:
        return min(sent.lands_at, self.header.steps)

    def next_action(self, me: Member) -> Literal["land", "send", "skip"] | None:
        """What is due at this step, in the order of the steps at which it fell due. None if it is to train."""
        if self.in_flight and self._landing(self.in_flight[0]) <= min(self.step, self.due):
            return "land"
        if self.due <= self.step:  # In a round that has just been shortened, its fragment may still be in flight.
            return "land" if len(self.in_flight) == len(self.fragments) else "send"
        return "skip" if ranges.count(self.rows(me, 0)) < me.workload.batch else None

    def skip(self) -> None:
        """With no rows left, to the next step at which something is due."""
        self.step = self._next_event
        self.has_skipped |= self.step == self.due

    def send(
        self, peak_lr: float, fault: str | None = None, verdict: Verdict | None = None, gain: float = 0.0
    ) -> InFlight:
        """The next fragment, with whatever it has been trained on. An island that leaves sends it before it is due."""
        fragment = self.next_merge % len(self.fragments)
        unsent = self.fragments[fragment]
        step = min(self.due, int(self.step))
        # Fragments land in order, even if the delay has fallen. The lease is kept up to there.
        soonest = max([step + self.header.in_force.delay, *(sent.lands_at for sent in self.in_flight)])
        lands_at = min(soonest, self.header.steps)
        offer = Offer(
            id="",
            step=step,
            rows=self.unsent_rows,
            targets=unsent.targets,
            steps=unsent.steps,
            norm=None,
            lr_ratio=round(unsent.mean_lr / unsent.lr_before, 4) if unsent.steps and unsent.lr_before else None,
            lands_at=lands_at,
            is_early=self.has_skipped,
            is_paced=self.stride > 1 and not self.is_hurried,
            fault=fault,
            verdict=verdict,
            gain=gain,
            lr_part=round(unsent.applied_lr / max(1, unsent.steps) / peak_lr, 6),
        )
        self.in_flight.append(InFlight(offer, fragment, lands_at))
        self.unsent_rows = 0
        self.is_late = False
        self.has_skipped = False
        self.is_hurried = False
        self.fragments[fragment] = Unsent(lr_before=unsent.mean_lr)
        self.next_merge += 1
        return self.in_flight[-1]

    def land(self, header: Header) -> InFlight:
        """The oldest fragment in flight, whose merge has led to `header`."""
        landed = self.in_flight.pop(0)
        if header.in_force.inner_steps != self.header.in_force.inner_steps:
            self.resized_at = min(int(self.step), landed.lands_at)  # A slow island's one step may span many rounds.
        self.header = header
        self.step = min(max(self.step, header.step), header.steps)
        self._hurry()
        return landed

    def let_in(self, header: Header) -> None:
        """Joining renews the lease, without a merge. Nothing may be in flight."""
        self.header = header
        self.fragments = self.fragments or [Unsent() for _ in header.merged_at]
