"""Reading whole sources back, to compare them."""

from skerry import Config
from skerry.data.corpus import Corpus
from skerry.data.rows import Block
from skerry.data.shards import ShardOpener
from skerry.data.sources import Inputs
from skerry.data.stream import StreamCache


def config_of(settings):
    sections = {}
    for key, value in settings.items():
        section, name = key.split(".")
        sections.setdefault(section, {})[name] = value
    return Config(**sections)


def tokens_of(texts):
    return [id for text in texts for id in (*text.encode(), 256)]


def stream_of(settings, vocab_size=1 << 32):
    """The training data's tokens, in the order of its files."""
    inputs = Inputs(config := config_of(settings))
    opener = ShardOpener(config, inputs.chat, vocab_size, StreamCache(1, {}), quiet=True)
    files = [shard.open(True) for source in inputs.train for shard in opener.open(source)]
    return [id for file in files for id in file.read(0, file.tokens).tolist()]


def corpus_of(settings, sizes=None):
    config = config_of({"data.seq_len": 8} | settings)
    return Corpus(config, Inputs(config), 1 << 32, sizes or {}, quiet=True)


def rows_of(corpus, positions, seq_len=8):
    corpus.fill(list(positions), block := Block(len(positions), seq_len))
    return block.ids.tolist()
