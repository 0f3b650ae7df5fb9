"""Sharing out an exchange by the measured links, and how long it will take. Pure functions."""

from collections.abc import Sequence

from skerry.diloco.shared import Card

PARTS = 4096
QUICK_SECONDS = 0.2
"""An exchange this short is not worth adapting to. Runs on one machine stay below it, so they repeat exactly."""

Rates = dict[tuple[str, str], float]
"""Bytes a second from a sender to a receiver."""


def measured(cards: Sequence[Card]) -> tuple[Rates, float]:
    """Every link's rate, and the longest round trip. An unmeasured link is taken to be like its reverse."""
    names = {card.name for card in cards}
    seen = {(sender, c.name): link for c in cards for sender, link in c.links.items() if sender in names}
    known = {pair: max(1.0, rate) for pair, (rate, _) in seen.items()}
    usual = sorted(known.values())[len(known) // 2] if known else 1e9
    pairs = [(a.name, b.name) for a in cards for b in cards if a is not b]
    rates = {(a, b): known.get((a, b)) or known.get((b, a), usual) for a, b in pairs}
    # A busy host only ever adds to a round trip, so the lower of its two ends' figures is the better.
    trips = (min(trip, seen.get((b, a), (0, trip))[1]) for (a, b), (_, trip) in seen.items())
    return rates, max(trips, default=0.0)


def seconds_a_byte(shares: dict[str, float], rates: Rates) -> float:
    """A link carries the receiver's share of an update, then the sender's share of the result."""
    return max(((shares.get(a, 0) + shares.get(b, 0)) / rate for (a, b), rate in rates.items()), default=0.0)


def share_out(summers: list[str], rates: Rates, size: int, follow: bool) -> dict[str, float]:
    """Each summer's share of `size` bytes: equal, unless following the slowest links is clearly quicker."""
    equal = dict.fromkeys(summers, 1 / len(summers))
    if not follow or seconds_a_byte(equal, rates) * size < QUICK_SECONDS:
        return equal
    shares = equal
    for _ in range(8):
        load = dict.fromkeys(summers, 0.0)
        for (a, b), rate in rates.items():
            busy = (shares.get(a, 0) + shares.get(b, 0)) / rate
            load |= {end: max(load[end], busy) for end in (a, b) if end in load}
        wanted = {name: share / load[name] for name, share in shares.items()}
        total = sum(wanted.values())
        shares = {name: share / total for name, share in wanted.items()}
    return shares if seconds_a_byte(shares, rates) < 0.75 * seconds_a_byte(equal, rates) else equal


def as_ranges(shares: dict[str, float]) -> dict[str, tuple[int, int]]:
    ranges, start, reached = {}, 0, 0.0
    for name, share in shares.items():
        reached += share
        stop = min(PARTS, round(reached * PARTS))
        if stop > start:
            ranges[name], start = (start, stop), stop
    return ranges


def relays(shares: dict[str, float], rates: Rates, size: int) -> dict[str, dict[str, str]]:
    """Where a result's direct link is slow, an island whose two links are both several times faster."""
    names = sorted({name for pair in rates for name in pair})
    routes: dict[str, dict[str, str]] = {}
    for (summer, receiver), direct in rates.items():
        if shares.get(summer, 0) * size / direct < QUICK_SECONDS / 4:
            continue
        best = max(rates[summer, name] for name in names if name != summer)
        # Only an island that itself has no reason to use a relay may be one.
        options = [
            (min(rates[summer, via], rates[via, receiver]), via)
            for via in names
            if via not in (summer, receiver) and rates[summer, via] * 4 >= best
        ]
        if options and max(options)[0] > 4 * direct:
            routes.setdefault(receiver, {})[summer] = max(options)[1]
    return routes
