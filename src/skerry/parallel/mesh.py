"""The mesh of replicate x shard x cp x tp as arithmetic: which box of a canonical tensor each rank holds."""

import math
from dataclasses import asdict, dataclass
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


class Cut(NamedTuple):
    """How the ranks share a tensor, beyond FSDP's cut of its rows."""

    tp_dim: int | None = None
    """The dimension that tensor parallelism cuts, if any."""
    by_expert: bool = False
    """It is a stack of experts, which all the ranks of a replica share out, those along `tp` too."""


class Place(NamedTuple):
    """A rank's index along each axis of the mesh."""

    replicate: int
    shard: int
    cp: int
    tp: int


@dataclass(frozen=True)
class Mesh:
    """Ranks count through tp first and cp next, so that the peers which talk most share a machine."""

    replicate: int = 1
    shard: int = 1
    cp: int = 1
    tp: int = 1
    ep: int = 1
    """It is no axis: each run of this many ranks has all the experts between them."""

    @property
    def size(self) -> int:
        return self.replicate * self.replica_size

    @property
    def replica_size(self) -> int:
        """The ranks that hold one copy of the model."""
        return self.shard * self.cp * self.tp

    @property
    def data_size(self) -> int:
        """How many ways the rows are split: along `replicate` and `shard`, whose ranks have different rows."""
        return self.replicate * self.shard

    @property
    def expert_shards(self) -> int:
        """The ranks of a replica that compute with the same experts, and so shard them."""
        return self.replica_size // self.ep

    def sizes(self) -> dict[str, int]:
        """For people and for metrics. `cp` and `ep` appear only where they are in use."""
        return {axis: ranks for axis, ranks in asdict(self).items() if ranks > 1 or axis not in ("cp", "ep")}

    def place(self, rank: int) -> Place:
        rest, tp = divmod(rank, self.tp)
        data_rank, cp = divmod(rest, self.cp)
        replicate, shard = divmod(data_rank, self.shard)
        return Place(replicate, shard, cp, tp)

    def groups(self, *axes: str) -> list[list[int]]:
        """The sets of ranks that differ only along some axes."""
        groups: dict[Place, list[int]] = {}
        for rank in range(self.size):
            groups.setdefault(self.place(rank)._replace(**dict.fromkeys(axes, 0)), []).append(rank)
        return list(groups.values())

    def expert_groups(self) -> list[list[int]]:
        """The sets of ranks that have all the experts between them."""
        return [list(range(first, first + self.ep)) for first in range(0, self.size, self.ep)]

    def expert_shard_groups(self) -> list[list[int]]:
        """The sets of a replica's ranks that compute with the same experts."""
        return [replica[first :: self.ep] for replica in self.groups("shard", "cp", "tp") for first in range(self.ep)]

    def slices_an_expert(self, shape: Shape) -> int:
        """With more ranks than experts, FSDP cuts each expert's rows, where that comes out even."""
        experts, rows, _ = shape
        slices, ranks_left = divmod(self.replica_size, experts)
        return slices if slices and not ranks_left and rows % slices == 0 else 1

    def own_stack(self, shape: Shape) -> Shape:
        """A rank's experts, in as many slices as FSDP needs in order to cut them along the first dimension."""
        experts, rows, columns = shape
        slices = self.slices_an_expert(shape)
        return experts // self.ep * slices, rows // slices, columns

    def box(self, shape: Shape, cut: Cut, rank: int) -> Box:
        """Tensor or expert parallelism cuts first, and FSDP then cuts the rows."""
        box = Box.whole(shape)
        if cut.by_expert:
            shard, ep = divmod(rank % self.replica_size, self.ep)
            slices = self.slices_an_expert(shape)
            box = box.chunk(0, ep, self.ep).chunk(0, shard // slices, self.expert_shards // slices)
            return box.chunk(1, shard % slices, slices)
        place = self.place(rank)
        if cut.tp_dim is not None:
            box = box.chunk(cut.tp_dim, place.tp, self.tp)
        return box.chunk(0, place.shard * self.cp + place.cp, self.shard * self.cp) if shape else box

    def nearest(self, cut: Cut, rank: int, reader: int = 0) -> bool:
        """Of the ranks that hold the same box, is `rank` the one that `reader` should take it from?"""
        own = self.place(rank)
        readers = self.place(reader)
        differs_along_tp = cut.by_expert or cut.tp_dim is not None
        return own.replicate == readers.replicate and (differs_along_tp or own.tp == readers.tp)


def divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def either(values: list[int]) -> str:
    """[1, 2, 4] as "1, 2 or 4"."""
    *rest, last = map(str, values)
    return f"{', '.join(rest)} or {last}" if rest else last


def fewest_ranks(config: Config) -> int:
    """That the config's mesh can have."""
    parallel = config.parallel
    by_row = parallel.cp * parallel.tp
    return parallel.replicate * (parallel.shard * by_row if parallel.shard else math.lcm(by_row, parallel.ep))


def mesh_of(config: Config, ranks: int) -> Mesh:
    """The mesh that the config asks for on this many ranks."""
    parallel = config.parallel
    shard, ranks_left = divmod(ranks, parallel.replicate * parallel.cp * parallel.tp)
    if ranks_left or parallel.shard not in (None, shard):
        axes = {
            "replicate": parallel.replicate,
            "shard": parallel.shard or "the rest",
            "cp": parallel.cp,
            "tp": parallel.tp,
        }
        if parallel.cp == 1:
            del axes["cp"]
        noun = "ranks" if ranks > 1 else "rank"
        raise InputError(
            f"parallel.{' x '.join(axes)} = {' x '.join(map(str, axes.values()))} does not fit "
            f"{ranks} {noun}. Start {fewest_ranks(config)} (parallel.nproc), "
            f"or make their product {ranks}, with each of them {either(divisors(ranks))}."
        )
    mesh = Mesh(parallel.replicate, shard, parallel.cp, parallel.tp, parallel.ep)
    if mesh.replica_size % mesh.ep:
        raise InputError(
            f"parallel.ep = {mesh.ep} does not divide shard x cp x tp = {mesh.replica_size}. "
            f"Use {either(divisors(mesh.replica_size))}, or start more ranks (parallel.nproc)."
        )
    if ranks > 1 and parallel.streams:
        raise InputError(
            f"parallel.host_blocks and host_embedding are for one rank, and there are {ranks}. Remove them; with "
            "parallel.cpu_offload, FSDP keeps its shards on the host."
        )
    if "batch_size" in config.data.model_fields_set:  # Otherwise it may yet follow the data.
        check_rows(config, mesh)
    return mesh


def check_rows(config: Config, mesh: Mesh) -> None:
    if config.data.batch_size < mesh.data_size:
        raise InputError(
            f"data.batch_size = {config.data.batch_size} leaves some of the {mesh.data_size} "
            f"data-parallel ranks without a sequence. Use {mesh.data_size} or a multiple of it."
        )
