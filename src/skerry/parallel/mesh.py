"""The mesh of replicate x shard x tp as arithmetic: which box of a canonical tensor each rank holds."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from skerry.arithmetic import ceil_div
from skerry.config import Config
from skerry.errors import InputError

Shape = tuple[int, ...]


class Box(NamedTuple):
    """A block of a canonical tensor."""

    offset: Shape
    shape: Shape

    @classmethod
    def whole(cls, shape: Shape) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def stop(self) -> Shape:
        """One past the last index along each dimension."""
        return tuple(start + size for start, size in zip(self.offset, self.shape, strict=True))

    def narrow(self, dim: int, start: int, length: int) -> "Box":
        offset = list(self.offset)
        offset[dim] += start
        shape = list(self.shape)
        shape[dim] = length
        return Box(tuple(offset), tuple(shape))

    def chunk(self, dim: int, index: int, count: int) -> "Box":
        """One of `count` parts along `dim`, cut as `torch.chunk` and FSDP cut. It may be empty."""
        each = ceil_div(self.shape[dim], count)
        start = min(index * each, self.shape[dim])
        return self.narrow(dim, start, min(each, self.shape[dim] - start))

    def overlap(self, other: "Box") -> "Box | None":
        low = tuple(map(max, self.offset, other.offset))
        high = map(min, self.stop, other.stop)
        shape = tuple(stop - start for start, stop in zip(low, high, strict=True))
        return Box(low, shape) if all(size > 0 for size in shape) else None

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """The index of this box in a tensor that holds `outer`."""
        starts = (mine - theirs for mine, theirs in zip(self.offset, outer.offset, strict=True))
        return tuple(slice(start, start + size) for start, size in zip(starts, self.shape, strict=True))


class Place(NamedTuple):
    """A rank's index along each axis of the mesh."""

    replicate: int
    shard: int
    tp: int


@dataclass(frozen=True)
class Mesh:
    """Ranks count through tp first, so that tensor-parallel peers share a machine."""

    replicate: int = 1
    shard: int = 1
    tp: int = 1

    @property
    def size(self) -> int:
        return self.replicate * self.shard * self.tp

    @property
    def data_size(self) -> int:
        """How many ways the rows are split: along `replicate` and `shard`, whose ranks have different rows."""
        return self.replicate * self.shard

    def place(self, rank: int) -> Place:
        data_rank, tp = divmod(rank, self.tp)
        replicate, shard = divmod(data_rank, self.shard)
        return Place(replicate, shard, tp)

    def data_rank(self, rank: int) -> int:
        """Which share of the rows a rank has."""
        place = self.place(rank)
        return place.replicate * self.shard + place.shard

    def speaks_for_its_rows(self, rank: int) -> bool:
        """True for just one of the ranks that have the same rows, so that a sum over ranks counts each row once."""
        return self.place(rank).tp == 0

    def groups(self, axis: str) -> list[list[int]]:
        """The sets of ranks that differ only along one axis."""
        groups: dict[Place, list[int]] = {}
        for rank in range(self.size):
            groups.setdefault(self.place(rank)._replace(**{axis: 0}), []).append(rank)
        return list(groups.values())

    def box(self, shape: Shape, tp_dim: int | None, rank: int) -> Box:
        """Tensor parallelism cuts along `tp_dim`, if there is one; FSDP then cuts the rows."""
        place = self.place(rank)
        box = Box.whole(shape)
        if tp_dim is not None:
            box = box.chunk(tp_dim, place.tp, self.tp)
        return box.chunk(0, place.shard, self.shard) if shape else box

    def nearest(self, tp_dim: int | None, rank: int, reader: int = 0) -> bool:
        """Of the ranks that hold the same box, is `rank` the one that `reader` should take it from?"""
        own = self.place(rank)
        readers = self.place(reader)
        return own.replicate == readers.replicate and (tp_dim is not None or own.tp == readers.tp)


def divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def either(values: list[int]) -> str:
    """[1, 2, 4] as "1, 2 or 4"."""
    *rest, last = map(str, values)
    return f"{', '.join(rest)} or {last}" if rest else last


def mesh_of(config: Config, ranks: int) -> Mesh:
    """The mesh that the config asks for on this many ranks."""
    replicate = config.parallel.replicate
    shard = config.parallel.shard
    tp = config.parallel.tp
    if ranks % (replicate * tp) or (shard and replicate * shard * tp != ranks):
        wanted = replicate * (shard or 1) * tp
        noun = "ranks" if ranks > 1 else "rank"
        raise InputError(
            f"parallel.replicate x shard x tp = {replicate} x {shard or 'the rest'} x {tp} does not fit "
            f"{ranks} {noun}. Start {wanted} (parallel.nproc), "
            f"or make their product {ranks}, with each of them {either(divisors(ranks))}."
        )
    mesh = Mesh(replicate, ranks // (replicate * tp), tp)
    if config.data.batch_size < mesh.data_size:
        raise InputError(
            f"data.batch_size = {config.data.batch_size} leaves some of the {mesh.data_size} "
            f"data-parallel ranks without a row. Use {mesh.data_size} or a multiple of it."
        )
    return mesh
