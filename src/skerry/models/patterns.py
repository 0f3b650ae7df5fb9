"""Patterns for the names of a model's tensors and layers."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from skerry.errors import InputError


def matching(patterns: Iterable[str], names: Iterable[str]) -> list[str]:
    """The names that have a run of whole parts for which some pattern is a glob."""
    globs = [f"*.{pattern}.*" for pattern in patterns]
    return [name for name in names if any(fnmatchcase(f".{name}.", glob) for glob in globs)]


def shortest_patterns(chosen: Collection[str], modules: Iterable[str]) -> list[str]:
    """The last parts of the chosen modules' names, if those match no others; or else their whole names."""
    endings = sorted({name.rpartition(".")[2] for name in chosen})
    return endings if set(matching(endings, modules)) == set(chosen) else sorted(chosen)


def require_matches(key: str, patterns: Iterable[str], names: Collection[str], what: str) -> None:
    for pattern in patterns:
        if not matching([pattern], names):
            examples = dict.fromkeys(name.removesuffix(".weight").rpartition(".")[2] for name in names)
            raise InputError(
                f"{key} has {pattern!r}, which matches none of the model's {what}. A pattern is a glob for whole "
                f"parts of a name like {list(names)[len(names) // 2]}; there are {', '.join(examples)}."
            )
