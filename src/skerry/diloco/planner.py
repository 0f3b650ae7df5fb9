"""From the shared state and a quorum's cards to a turn's plan. Pure, and the same on every island."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from skerry.diloco import book, defaults, links
from skerry.diloco.shared import Card, Entry, Offer, Plan, Shared, Terms
from skerry.hashing import digest
from skerry.optim.schedule import rate

CLIP = 4.0
"""An update may be this many times the size of the others' median."""
_CODEC_SECONDS = 1e-8


class Size(NamedTuple):
    """What the planner has to know of the model."""

    parameters: int
    layers: int
    update_bytes: int


class _Route(NamedTuple):
    shares: dict[str, tuple[int, int]]
    relays: dict[str, dict[str, str]]
    transfer: float
    """Seconds for the whole model's bytes."""
    latency: float


def lease_rows(inner_steps: int, steps_left: int, batch: int) -> int:
    """A lease lasts until the next one can be known: a round, and a round's delay."""
    return max(0, min(2 * inner_steps, steps_left)) * batch


def _clip(offer: Offer, others: list[Offer]) -> float:
    """An island that took more steps than another may have moved that much further."""
    norms = sorted(o.norm * max(1, offer.steps / max(1, o.steps)) for o in others if o.norm and o is not offer)
    return min(1.0, CLIP * norms[(len(norms) - 1) // 2] / offer.norm) if norms and offer.norm else 1.0


def _entries(shared: Shared, cards: Sequence[Card]) -> dict[str, Entry]:
    good = [(card, card.offer) for card in cards if card.offer and card.offer.norm is not None]
    offers, total = [offer for _, offer in good], sum(offer.targets for _, offer in good)
    return {
        card.name: Entry(
            offer=offer.id,
            tokens=offer.rows * card.seq_len,
            rows=book.split(shared.book.lease(card.name, card.data), offer.rows)[0],
            norm=offer.norm or 0.0,
            clip=_clip(offer, offers),
            weight=offer.targets / max(1, total),
        )
        for card, offer in good
    }


def _length(shared: Shared, terms: Terms, cards: Sequence[Card], step: int, tokens: int, merged: int) -> int:
    """The run's length in steps. One set in tokens follows the members, until two rounds before its end."""
    limit = min((card.token_limit for card in cards if card.token_limit), default=None)
    most = terms["run.steps"] or math.inf
    if limit is None:
        return max(step, int(most))
    unchanged = all(shared.terms.get(key) == terms[key] for key in ("run.steps", "run.tokens", "run.epochs"))
    soon = step + 2 * terms["diloco.inner_steps"]
    if shared.founded and unchanged and shared.steps <= soon:
        return shared.steps
    a_step = sum(card.batch * card.seq_len for card in cards)
    if merged and step > shared.step:
        a_step = max(1, merged // (step - shared.step))
    steps = step + max(0, -(-(limit - tokens) // a_step))
    return int(max(step, min(most, max(steps, soon) if shared.founded and unchanged else steps)))


def _choose(shared: Shared, terms: Terms, cards: Sequence[Card], size: Size, steps: int, route: _Route) -> Any:
    before, inner = shared.chosen, terms["diloco.inner_steps"]
    count = len(shared.merged_at) or defaults.fragments(terms, size.layers, route.transfer, route.latency)
    work = _CODEC_SECONDS * size.parameters / min(len(card.addresses) for card in cards)
    seconds = (route.transfer + work) / count + route.latency
    step_seconds = min((card.step_seconds for card in cards if card.step_seconds), default=before.get("step_s"))
    delay = defaults.delay(terms, count, seconds, step_seconds, before.get("delay", 0))
    islands = before.get("islands", len(cards))
    return {
        "fragments": count,
        "delay": delay,
        **defaults.outer(terms, islands, steps / inner, delay / inner),
        "islands": islands,
        "exchange_s": round(seconds, 3),
        "step_s": step_seconds,
    }


def _route(terms: Terms, cards: Sequence[Card], summers: list[str], size: int) -> _Route:
    rates, trip = links.measured(cards)
    if len(cards) <= 2 or terms["diloco.codec"] == "topk":
        return _Route({}, {}, size / min(rates.values(), default=math.inf), 3 * trip)
    follow = terms["diloco.follow_links"]
    shares = links.share_out(summers or [card.name for card in cards], rates, size, follow)
    relays = links.relays(shares, rates, size) if follow else {}
    return _Route(links.as_ranges(shares), relays, links.seconds_a_byte(shares, rates) * size, 4 * trip)


def _recipe(shared: Shared, terms: Terms, chosen: dict[str, Any], steps: int) -> dict[str, Any]:
    own = {key.removeprefix("diloco.outer_"): value for key, value in terms.items()}
    rounds = shared.first_round - (shared.first_step - steps) // shared.inner_steps
    phases = own["warmup_rounds"], own["decay_rounds"], own["decay"]
    return {
        "kind": terms["diloco.outer"],
        "lr": rate(chosen["outer_lr"], own["end_lr"], shared.round_of(shared.turn) - 1, rounds, *phases),
        "embedding_scale": chosen["outer_embedding_scale"],
        "momentum": chosen["outer_momentum"],
        "beta2": own["beta2"],
        "weight_decay": own["weight_decay"],
    }


def plan_turn(shared: Shared, cards: Sequence[Card], size: Size) -> Plan:
    """`cards` are the members that take part, in the order of their names."""
    terms = dict(shared.terms)
    for card in cards:
        terms |= card.terms
    inner = terms["diloco.inner_steps"]
    offered = [card.offer.step for card in cards if card.offer]
    step = max([shared.step, *offered])
    entries = _entries(shared, cards)
    merged = sum(entry.tokens for entry in entries.values())
    steps = _length(shared, terms, cards, step, shared.tokens + merged, merged)
    route = _route(terms, cards, [name for name, entry in entries.items() if entry.weight], size.update_bytes)
    chosen = _choose(shared, terms, cards, size, steps, route)

    merged_at = list(shared.merged_at) or [step] * chosen["fragments"]
    fragment = shared.turn % len(merged_at) if offered else None
    if fragment is not None:
        merged_at[fragment] = step
    wanted = {card.name: (card.data, lease_rows(inner, steps - step, card.batch)) for card in cards}
    lost = shared.lost | dict.fromkeys(shared.book.leases, step)
    id = digest([(card.id, card.number) for card in cards])[:16]
    after = replace(
        shared,
        run=shared.run or id,
        tokens=shared.tokens + merged,
        book=shared.book.dealt({name: book.count(entry.rows) for name, entry in entries.items()}, wanted),
        turn=shared.turn + bool(offered),
        merged_at=merged_at,
        steps=steps,
        commits=shared.commits + 1,
        via=id,
        terms=terms,
        chosen=chosen,
        lost={name: at for name, at in lost.items() if name not in wanted and at + 2 * inner >= step},
    )
    members = {
        card.name: {"ranks": len(card.addresses), "batch": card.batch, "seq_len": card.seq_len}
        | {"data": card.data, "step_s": card.step_seconds}
        for card in cards
    }
    left_out = [card.name for card in cards if card.offer and card.name not in entries]
    recipe = _recipe(shared, terms, chosen, steps) if offered else {}
    return Plan(id, fragment, entries, left_out, route.shares, route.relays, recipe, members, after)
