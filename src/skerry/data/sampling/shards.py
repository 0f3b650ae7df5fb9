"""From a source's files to shards that rows can be read from: in place, from the cache, or streamed."""

import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from skerry.cache import cache_dir
from skerry.config import Config
from skerry.data.chat.formats import Wanted
from skerry.data.chat.marking import Chat
from skerry.data.files import File
from skerry.data.preparing.prepare import ProgressLine, Unit, describe, units_of
from skerry.data.preparing.warnings import tally_of, warn_of_doubts
from skerry.data.sampling.order import permute
from skerry.data.sampling.rows import ShardChain
from skerry.data.sampling.stream import StreamCache, StreamedShard
from skerry.data.sources.inputs import STREAM_BYTES, TOKENISED, Source, files_used
from skerry.data.tokens import prepared
from skerry.data.tokens.foreign import TokenisedShard
from skerry.data.tokens.prepared import Chunk, ShardCounts, ShardWriter, StoredShard, Tally
from skerry.data.tokens.tokenfile import Shard
from skerry.errors import InputError
from skerry.hashing import digest, key_of
from skerry.storage.bucket import is_url
from skerry.storage.locks import locked, private
from skerry.storage.urls import download

log = logging.getLogger(__name__)


class ShardOpener:
    """Opens sources, tokenising those that are neither cached nor streamed."""

    def __init__(
        self,
        config: Config,
        chat: Chat | None,
        vocab_size: int,
        stream: StreamCache,
        quiet: bool,
        as_prompts: bool = False,
    ) -> None:
        """With `as_prompts`, a source has a prompt in the place of each of its examples."""
        self._data = config.data
        wanted = Wanted.by(config.objective.name)
        self._wanted = wanted._replace(prompts=True) if as_prompts else wanted
        self._seed = config.run.seed
        self._chat = chat
        self._tokenizer = chat.tokenizer if chat else None
        self._vocab_size = vocab_size
        self._stream = stream
        self._quiet = quiet
        self._has_warned = False  # Of a streamed shard, or a token file. The others are likely to be the same.

    def open(self, source: Source) -> list[Shard]:
        """A source's shards, in the order of its files."""
        if not self._quiet and (words := files_used(source)):
            log.info("%s: %s", source.name, words)
        shards: list[Shard] = []
        for in_place, files in itertools.groupby(source.files, _in_place):
            if not in_place:
                shards += self._converted(source, list(files))
                continue
            for file in files:
                if file.format == "prepared":
                    shards += self._prepared(file, source.settings.stream)
                else:
                    shards.append(self._token_file(source, file))
        if source.settings.limit:
            return [self._sample(shards, source.settings.limit, source.streamed)]
        return shards

    def _token_file(self, source: Source, file: File) -> TokenisedShard:
        shard = TokenisedShard(file.path, file.format, source.settings, self._tokenizer)
        needs_documents = self._data.doc_mask or not self._data.pack
        if needs_documents and not shard.knows_documents:
            raise InputError(
                f"which id ends a document in {file.path}? Set data.eos_id (2 for Llama 2, 50256 for GPT-2, and "
                "for Llama 3 128000 in llm.c's files and 128001 in zeroband's) or data.tokenizer, or train with "
                "data.doc_mask = false."
            )
        if shard.tokens and (largest := shard.sample().max()) >= self._vocab_size:
            raise InputError(
                f"{file.path} has id {largest}, but the model's vocabulary is {self._vocab_size}. "
                "Raise model.vocab_size, or check data.token_bits and data.byte_order."
            )
        if needs_documents and not self._quiet and not self._has_warned and shard.lacks_ends():
            self._has_warned = True
            log.warning(
                "the id %d, which should end each document, does not occur in the start of %s. Set data.eos_id to the "
                "one that does; llm.c's Llama 3 files have 128000.", shard.eos_id, file.path,
            )  # fmt: skip
        return shard

    def _prepared(self, manifest: File, stream: bool | None) -> Sequence[Shard]:
        """The shards of a folder that `skerry prepare` wrote. `stream` is as `data.stream`."""
        listed = prepared.read_manifest(manifest, self._data.retries)
        base = manifest.path.rpartition("/")[0]
        if self._tokenizer and listed["tokenizer"] != self._tokenizer.fingerprint:
            raise InputError(
                f"{base} was prepared with another tokenizer than this run's. "
                "Remove data.tokenizer to use its own, or prepare it again."
            )
        if "templates" in listed and self._tokenizer and listed["templates"] != digest(self._tokenizer.templates):
            raise InputError(
                f"{base} was prepared with another chat template than this run's. "
                "Remove data.tokenizer and data.chat_template to use its own, or prepare it again."
            )
        if not is_url(base):
            return [StoredShard(Path(base) / counts["name"], counts) for counts in listed["shards"]]
        if stream is None:
            stream = sum(map(prepared.bin_bytes, listed["shards"])) > STREAM_BYTES
        shards: list[Shard] = []
        for counts in listed["shards"]:
            url = f"{base}/{counts['name']}"
            key = counts["hash"]
            fetch = partial(_copy_shard, url, counts, self._data.retries)
            if stream:
                self._stream.record_size(key, counts)
                shards.append(StreamedShard(url, counts["tokens"], key, key, fetch, self._stream))
            else:
                prefix = cache_dir() / "tokens" / key
                shards.append(StoredShard(prefix, fetch(prefix)))
        return shards

    def _converted(self, source: Source, files: list[File]) -> Sequence[Shard]:
        """Files that must be written as prepared shards first: now, or for a stream when rows need them."""
        units = units_of(source, files, self._chat, self._data.retries, self._wanted)
        progress = ProgressLine(units, quiet=self._quiet or source.streamed)
        if source.streamed:
            streamed = []
            for unit in units:
                file = unit.files[0]  # A streamed unit has only one.
                build = partial(self._build_streamed, unit, progress)
                stem = unit.stem_in(self._stream.folder)
                key = digest(unit.key, self._wanted) if self._wanted.prompts else unit.key
                streamed.append(StreamedShard(file.path, file.size, key, stem, build, self._stream))
            return streamed

        shards = []
        built_any = False
        folder = cache_dir() / "tokens"
        for unit in progress.each_unit():
            prefix = folder / unit.stem_in(folder)
            counts = prepared.finished(prefix)
            built_any |= counts is None
            shards.append(StoredShard(prefix, counts or unit.build(prefix, progress)))

        if not self._quiet:
            all_counts = [shard.counts for shard in shards]
            if built_any or any(own["skipped"] for own in all_counts):
                log.info("%s: %s", source.name, describe(all_counts))
            warn_of_doubts(source.name, source.settings, tally_of(all_counts))
        return shards

    def _build_streamed(self, unit: Unit, progress: ProgressLine, prefix: Path) -> ShardCounts:
        counts = unit.build(prefix, progress)
        if "doubts" in counts and not self._quiet and not self._has_warned:
            self._has_warned = True
            warn_of_doubts(unit.files[0].path, unit.settings, tally_of([counts]))
        return counts

    def _sample(self, shards: list[Shard], limit: int, streamed: bool) -> StoredShard:
        """`limit` documents drawn by the seed: from all shards, or from as few streamed ones as hold enough."""
        key = key_of(self._seed, "sample")
        fingerprints = [shard.fingerprint() for shard in shards]
        if streamed and self._chat and self._chat.fingerprint:
            fingerprints.append(self._chat.fingerprint)
        prefix = cache_dir() / "tokens" / digest(prepared.TEXT_FORMAT, fingerprints, limit, key)
        prefix.parent.mkdir(exist_ok=True)
        shuffled = permute(np.arange(len(shards)), len(shards), key)
        chain = ShardChain([shards[index] for index in shuffled], packed=False)

        def chunks() -> Iterator[Chunk]:
            chain.reach(limit if streamed else math.inf)
            _, pool = chain.known()
            if not pool:
                return
            # Sorted, so that each shard is opened once.
            chosen = np.sort(permute(np.arange(min(limit, pool)), pool, key))
            places = map(chain.find, chosen.tolist())
            for shard, in_shard in itertools.groupby(places, lambda place: place.shard):
                file = shard.open(packed=False)
                for place in in_shard:
                    start, stop = file.document(place.offset)
                    ids = file.read(start, stop)
                    yield Chunk(
                        ids,
                        ends=np.array([len(ids)]),
                        conversations=int(ids[0] >= prepared.NO_TARGET),
                        pairs=int(prepared.is_pair(ids)),
                        prompts=int(prepared.is_prompt(ids)),
                    )

        with locked(prefix.with_suffix(".lock")):
            writer = ShardWriter(prefix, bits=32, eos_id=None, resume=False)
            return StoredShard(prefix, prepared.finished(prefix) or writer.write(chunks(), Tally()))


def _in_place(file: File) -> bool:
    """Whether rows can be read from a file's own format."""
    return file.format == "prepared" or (file.format in TOKENISED and not is_url(file.path))


def _copy_shard(url: str, counts: ShardCounts, retries: int, prefix: Path) -> ShardCounts:
    """Downloads a shard of remote prepared data, unless it is there. Its counts go last, as they mark it whole."""
    prefix.parent.mkdir(exist_ok=True)
    with locked(prefix.with_suffix(".lock")):
        if not prepared.finished(prefix):
            own = private(prefix)
            for suffix in (".idx", ".bin"):
                download(url + suffix, own.with_suffix(suffix), retries)
            with suppress(FileNotFoundError):  # Another process has finished first, and has tidied up.
                prepared.adopt(own, prefix, counts)
            if not prepared.finished(prefix):
                raise InputError(f"{url}.bin is shorter than store.json says. Upload it again.")
    return counts
