"""Updates as bytes. A new codec is a class, a line here, and its name in `config.diloco`."""

from collections.abc import Callable

from skerry.config.diloco import DilocoConfig
from skerry.diloco.merge.codecs.dense import Bf16, Fp32, Int4, Int8
from skerry.diloco.merge.codecs.interface import Codec
from skerry.diloco.merge.codecs.topk import TopK

CODECS: dict[str, Callable[[DilocoConfig], Codec]] = {
    "none": lambda config: Fp32(),
    "bf16": lambda config: Bf16(),
    "int8": lambda config: Int8(),
    "int4": lambda config: Int4(),
    "topk": lambda config: TopK(config.topk),
}


def make_codec(config: DilocoConfig) -> Codec:
    return CODECS[config.codec](config)
