"""What a quorum means: one pure function of its cards, which comes out the same on every island."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from skerry.diloco.shared import Card, Terms


@dataclass(frozen=True)
class Verdict:
    action: Literal["wait", "go", "exchange", "fetch", "commit", "finished"]
    winner: Card
    """A holder of the winning state."""
    holders: list[Card]
    active: list[Card]
    """The holders that take part."""
    behind: list[Card]
    refused: dict[str, str]
    twins: list[str]
    """Members whose name another has."""
    result: str | None = None
    why: str = ""


def _admit(cards: Sequence[Card]) -> tuple[list[Card], dict[str, str], list[str]]:
    """Those who are in the run set the terms; failing them, the best trained, the most, or the first."""
    spelled = {card.id: json.dumps(card.terms, sort_keys=True) for card in cards}
    alike = Counter(spelled.values())
    members: dict[str, Card] = {}
    refused, twins, run = {}, [], None
    agreed: Terms = {}
    in_force: Terms = {}
    for card in sorted(cards, key=lambda c: (not c.live, -c.tokens, -alike[spelled[c.id]], c.started, c.id)):
        theirs = agreed if card.live else in_force | agreed
        differs = next((key for key, value in card.terms.items() if theirs.get(key, value) != value), None)
        if differs:
            refused[card.id] = (
                f"{differs} is {card.terms[differs]!r} here, but {theirs[differs]!r} on the other islands. "
                "Give this island their value."
            )
        elif card.tokens and run and card.run != run:
            refused[card.id] = (
                f"this island's checkpoint is of run {card.run}, but the coordinator's islands train run {run}. "
                "Join them from an empty run.dir, or use another coordinator."
            )
        elif card.name in members:
            twins.append(card.id)
        else:
            members[card.name] = card
            agreed |= card.terms
            in_force = in_force or (card.chosen if card.live else {})
            run = run or (card.run if card.tokens else None)
    return sorted(members.values(), key=lambda card: card.name), refused, twins


def _connected(cards: list[Card]) -> list[Card]:
    """Drops members until none is left that another could not reach, the most troubled first."""
    kept = {card.id: card for card in cards}
    while edges := [(card.id, other) for card in kept.values() for other in card.missed if other in kept]:
        involved, accused = Counter(end for edge in edges for end in edge), Counter(edge[1] for edge in edges)
        blame = [(count, not kept[id].offer, accused[id], kept[id].name, id) for id, count in involved.items()]
        del kept[max(blame)[-1]]
    return list(kept.values())


def _reason_to_wait(verdict: Verdict) -> str:
    winner, holders, active, behind = verdict.winner, verdict.holders, verdict.active, verdict.behind
    if any(card.result == winner.via for card in behind):
        return "an island that missed the last vote"
    # If none of them has been in touch throughout, an absent island may be further on.
    if all(card.awaits is not None for card in holders):
        absent = set(winner.awaits or ()) - {card.name for card in holders + behind}
        if absent:
            return ", ".join(sorted(absent))
    starting = not any(card.live for card in holders)
    if starting and any(not card.missed for card in behind):
        return "islands that are fetching the shared state"
    needed = max(card.min_islands if starting or not card.carry_on else 1 for card in holders)
    if len(active) < needed:
        return f"{needed} islands (diloco.min_islands), with {len(active)} here"
    names = {card.name for card in active}
    if not winner.founded and any(names - {card.name, *card.links} for card in active):
        return "the links to be measured"
    return ""


def decide(cards: Sequence[Card]) -> Verdict:
    members, refused, twins = _admit(cards)
    held = Counter(card.state for card in members)
    winner = min(members, key=lambda c: (-c.tokens, not c.founded, -c.commits, -held[c.state], c.digest, c.name))
    holders = [card for card in members if card.state == winner.state]
    behind = [card for card in members if card.state != winner.state]
    active = _connected([card for card in holders if not card.resting] or holders)
    verdict = Verdict("wait", winner, holders, active, behind, refused, twins)
    if winner.done:
        return replace(verdict, action="finished")
    if why := _reason_to_wait(verdict):
        return replace(verdict, why=why)
    if results := Counter(card.result for card in active if card.result):
        # An absent island can have committed only what the members that stayed in touch hold.
        trusted = {card.result for card in active if card.awaits is None}
        result = min(results, key=lambda result: (result not in trusted, -results[result], result))
        return replace(verdict, action="commit" if results[result] == len(active) else "fetch", result=result)
    if any(card.offer or not card.ready for card in active):
        return replace(verdict, action="exchange")
    return replace(verdict, action="go")
