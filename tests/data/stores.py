"""Reading whole sources back, to compare them."""

import numpy as np

from skerry import Config
from skerry.data.sampling.corpus import Corpus
from skerry.data.sampling.rows import RowBuffer
from skerry.data.sampling.shards import ShardOpener
from skerry.data.sampling.stream import StreamCache
from skerry.data.sources.inputs import Inputs
from skerry.data.tokens.prepared import NO_TARGET


def config_of(settings):
    sections = {}
    for key, value in settings.items():
        section, name = key.split(".")
        sections.setdefault(section, {})[name] = value
    return Config(**sections)


def tokens_of(texts):
    return [id for text in texts for id in (*text.encode(), 256)]


def _files_of(settings, packed, vocab_size=1 << 32):
    inputs = Inputs(config := config_of(settings))
    opener = ShardOpener(config, inputs.chat, vocab_size, StreamCache(1, {}), quiet=True)
    return [shard.open(packed) for source in inputs.train for shard in opener.open(source)]


def stream_of(settings, vocab_size=1 << 32):
    """The training data's tokens, in the order of its files."""
    return [id for file in _files_of(settings, True, vocab_size) for id in file.read(0, file.tokens).tolist()]


def corpus_of(settings, sizes=None):
    config = config_of({"data.seq_len": 8} | settings)
    return Corpus(config, Inputs(config), 1 << 32, sizes or {}, quiet=True)


def rows_of(corpus, positions, seq_len=8):
    corpus.fill(list(positions), block := RowBuffer(len(positions), seq_len))
    return block.ids.tolist()


def examples_of(settings):
    """The training data's documents, each as its ids and whether each of those is a target."""
    examples = []
    for file in _files_of(settings, packed=False):
        for marked in np.split(file.read(0, file.tokens).astype(np.int64), file.ends[:-1]):
            examples.append(((marked % NO_TARGET).tolist(), (marked < NO_TARGET).tolist()))
    return examples
