"""Updates as bytes. A new codec is a class, a line here, and its name in `config.diloco`."""

from skerry.diloco.merge.codecs.dense import Bf16, Fp32, Int4, Int8
from skerry.diloco.merge.codecs.entropy import COARSENESS, Entropy
from skerry.diloco.merge.codecs.interface import Codec
from skerry.diloco.merge.codecs.topk import TopK


def make_codecs(topk: int, coarseness: float | None) -> dict[str, Codec]:
    """All of them by name, since the one in force may change as a run goes."""
    codecs = [Fp32(), Bf16(), Int8(), Int4(), Entropy(coarseness or COARSENESS), TopK(topk)]
    return {codec.name: codec for codec in codecs}
