"""Which frozen tensors `parallel.host_blocks` and `host_embedding` leave on the host. It imports no torch."""

from skerry.config import Config
from skerry.errors import InputError
from skerry.models.spec import ModelSpec


def may_leave_embedding(spec: ModelSpec) -> bool:
    """A head is needed whole in every pass, and an embedding only for the rows of a few tokens."""
    return spec.embedding != spec.head and not spec.trains(spec.embedding)


def streamed(spec: ModelSpec, count: int | None) -> dict[int, list[str]]:
    """By block, the tensors that are streamed. The blocks are spread out, which gives each copy the most time."""
    if not count:
        return {}
    blocks = list(spec.frozen_matrices)
    chosen = (blocks[number * len(blocks) // count] for number in range(count))
    return {block: spec.frozen_matrices[block] for block in chosen}


def streamed_bytes(spec: ModelSpec, count: int | None, element: int) -> list[int]:
    """Of each such block."""
    return [sum(spec.frozen_bytes(name, element) for name in names) for names in streamed(spec, count).values()]


def bytes_on_host(spec: ModelSpec, blocks: int | None, embedding: bool | None, element: int) -> int:
    return sum(streamed_bytes(spec, blocks, element)) + (spec.frozen_bytes(spec.embedding, element) if embedding else 0)


def check_on_host(config: Config, spec: ModelSpec) -> None:
    count = config.parallel.host_blocks
    if count and count > len(spec.frozen_matrices):
        raise InputError(
            f"parallel.host_blocks = {count}, and {len(spec.frozen_matrices)} of the model's blocks have frozen "
            "matrices. Lower it, or set lora.rank to freeze them all."
        )
    if config.parallel.host_embedding and not may_leave_embedding(spec):
        raise InputError("parallel.host_embedding is for an embedding that is frozen, and is not the head. Remove it.")
