"""How the native decoder's tensors are cut."""

from skerry.models.native.shape import DOWNS, GATES_AND_UPS, DecoderShape
from skerry.models.sharding import Sharding

_TP_DIMS = {
    "embed_tokens": 0,
    "lm_head": 0,
    "q_proj": 0,
    "k_proj": 0,
    "v_proj": 0,
    "o_proj": 1,
    "gate_proj": 0,
    "up_proj": 0,
    "down_proj": 1,
}


class DecoderSharding(Sharding):
    def __init__(self, shape: DecoderShape) -> None:
        self._shape = shape

    def tp_dim(self, name: str) -> int | None:
        return _TP_DIMS.get(name.split(".")[-2])

    def spreads_experts(self, name: str) -> bool:
        return name.endswith((GATES_AND_UPS, DOWNS))

    def tp_partial(self, name: str) -> bool:
        # The norms and the router see only their rank's tokens, or its heads.
        return self.tp_dim(name) is None and not self.spreads_experts(name)

    def tp_must_divide(self, seq_len: int) -> dict[str, int]:
        ffn = {} if self._shape.experts else {"model.ffn_dim": self._shape.ffn_dim}
        return {"model.kv_heads": self._shape.kv_heads, **ffn, "data.seq_len": seq_len}
