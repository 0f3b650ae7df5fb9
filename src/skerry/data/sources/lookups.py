"""Asking the network what a source holds: once for all of an island's ranks, and not at all for a known commit."""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from skerry.cache import cache_dir
from skerry.config.data import SourceConfig
from skerry.data.files import File
from skerry.data.sources.folders import Role
from skerry.data.sources.listing import Listing, commit_of, data_set, listing_of
from skerry.data.tokens.prepared import read_json, write_json
from skerry.errors import RunError
from skerry.hashing import digest
from skerry.models.hub import COMMIT
from skerry.redaction import redacted

log = logging.getLogger(__name__)


def pin_of(name: str, revision: str | None) -> str:
    """The key of a data set among a run's commits."""
    return f"{name}@{revision or ''}"


def _listing(answer: list[Any]) -> Listing:
    files, *rest = answer
    return Listing([File(*file) for file in files], *rest)


class Lookups:
    def __init__(
        self, commits: Mapping[str, str] | None = None, answers: Mapping[str, list[Any]] | None = None
    ) -> None:
        """`commits` are those that the run began with, and `answers` those that another rank has got."""
        self.commits = dict(commits or {})
        self.answers = dict(answers or {})
        """Listings as JSON."""

    def _keep(self, key: str, listing: Listing) -> None:
        answer = [[list(file) for file in listing.files], *listing[1:]]
        self.answers[key] = answer
        if redacted(answer) == answer:
            with suppress(OSError):
                (cache_dir() / "listings").mkdir(exist_ok=True)
                write_json(cache_dir() / "listings" / key, answer)

    def _answer(self, key: str, ask: Callable[[], Listing], is_fixed: bool) -> Listing:
        if key in self.answers:
            return _listing(self.answers[key])
        earlier = read_json(cache_dir() / "listings" / key)
        try:
            listing = _listing(earlier) if earlier and is_fixed else ask()
        except RunError as reason:
            if not earlier:
                raise
            log.warning("%s. Its files are taken to be those of the last time.", reason)
            listing = _listing(earlier)
        self._keep(key, listing)
        return listing

    def url(self, url: str, retries: int) -> Listing:
        return self._answer(digest(url), lambda: listing_of(url, retries), is_fixed=False)

    def on_hub(self, name: str, settings: SourceConfig, role: Role, retries: int) -> Listing:
        pin = pin_of(name, settings.revision)
        if pin not in self.commits:
            is_commit = COMMIT.fullmatch(settings.revision or "")
            self.commits[pin] = str(settings.revision) if is_commit else commit_of(name, settings.revision, retries)
        commit = self.commits[pin]
        key = digest(name, commit, settings.hf_config, settings.split or role)
        return self._answer(key, lambda: data_set(name, commit, settings, role, retries), is_fixed=True)
