"""Which of a folder's files are data, and which of those belong to a split."""

import os
import re
from collections import defaultdict
from typing import Literal

from skerry.config.data import SourceConfig
from skerry.data.files import File
from skerry.errors import InputError

Role = Literal["train", "val"]
_SPLITS = {
    "train": "training|train",
    "validation": "validation|valid|val|dev|eval",
    "test": "testing|test|t10k",
}
_SPLIT_WORD = re.compile(
    "(?<![a-z])(?:" + "|".join(f"(?P<{split}>{words})" for split, words in _SPLITS.items()) + ")(?![a-z])", re.I
)
_MAY_NAME_A_SPLIT = re.compile("|".join(_SPLITS.values()))
_COUNTERS = re.compile(r"\d+|[-_]of[-_]|[-_. ]")
_NOT_DATA = re.compile(
    r"(readme|licen[sc]e|copying)(\.\w+)?|(state|dataset_(info|infos|dict)|(meta|meta_?data|manifest))\.json"
    r"|.*labels.*ubyte.*|.*\.idx|cache-[0-9a-f]{16}.*\.arrow",
    re.IGNORECASE,
)


def _data_files(files: list[File], settings: SourceConfig) -> list[File]:
    """Without what lies beside data: licences, metadata, labels, indexes, a tokenizer's files and unknown formats."""
    tokenizer_folders = {os.path.dirname(file.path) for file in files if file.path.endswith("/tokenizer_config.json")}
    takes_any = bool(settings.file_format)
    kept = []
    for file in files:
        parent, _, name = file.path.rpartition("/")
        of_tokenizer = parent in tokenizer_folders and re.search("token|vocab|merges|config|template", name)
        if (takes_any or file.format) and not of_tokenizer and not _NOT_DATA.fullmatch(name):
            kept.append(file)
    return kept


def _splits_by_name(files: list[File], folder: str) -> dict[str, list[File]]:
    """A tool writes a split's word alone, as in `val.jsonl` or `train/`, or in names that are otherwise alike.

    So the word in a title, such as "The Night Train", does not count.
    """
    splits = defaultdict(list)
    alike: dict[str, list[tuple[str, File]]] = defaultdict(list)
    for file in files:
        inside = file.path.removeprefix(folder)
        words = list(_SPLIT_WORD.finditer(inside))
        for word in words:
            before = inside[: word.start()].rpartition("/")[2]
            after = re.split(r"[/.]", inside[word.end() :])[0]
            if file.format == "mnist" or not _COUNTERS.sub("", before + re.sub("-[0-9a-f]{16}$", "", after)):
                splits[str(word.lastgroup)].append(file)
                break
        else:
            if words:
                alike[_COUNTERS.sub("", _SPLIT_WORD.sub("", inside))].append((str(words[-1].lastgroup), file))
    for group in alike.values():
        if len({split for split, _ in group}) > 1:
            for split, file in group:
                splits[split].append(file)
    return {split: sorted(own, key=lambda file: file.path) for split, own in splits.items()}


def chosen_split(there: list[str], where: str, settings: SourceConfig, role: Role) -> str:
    """Among the splits of a data set."""
    wanted = [settings.split] if settings.split else ["train"] if role == "train" else ["validation", "test"]
    split = next((split for split in wanted if split in there), None)
    if split is None:
        key = "data.split" if role == "train" else "data.val_split"
        raise InputError(f"{where} has no split {wanted[0]!r}. Set {key} to one of: {', '.join(there)}.")
    return split


def data_in(everything: list[File], folder: str, settings: SourceConfig, role: Role) -> list[File]:
    files = _data_files(everything, settings)
    if len(files) < len(everything) and os.path.join(folder, "dataset_dict.json") in {own.path for own in everything}:
        saved = defaultdict(list)  # `save_to_disk` has made a folder for each split.
        for file in files:
            saved[file.path.removeprefix(folder).strip("/").partition("/")[0]].append(file)
        return saved[chosen_split(list(saved), folder, settings, role)]

    named = [file for file in files if _MAY_NAME_A_SPLIT.search(file.path.lower(), len(folder))]
    splits = _splits_by_name(named, folder)
    if settings.split:
        word = re.compile(rf"(?<![a-z])({_SPLITS.get(settings.split, re.escape(settings.split))})(?![a-z])", re.I)
        chosen = splits.get(settings.split) or [file for file in files if word.search(file.path.removeprefix(folder))]
        if not chosen:
            raise InputError(f"{folder} has no split {settings.split!r}. It has: {', '.join(splits) or 'none'}.")
        return chosen
    held_out = splits.get("validation") or splits.get("test")
    if not held_out:
        return files
    if role == "val":
        return held_out
    # A few odd files beside the splits are no part of them. Where most files are odd, those are the data.
    if "train" in splits and 2 * sum(map(len, splits.values())) >= len(files):
        return splits["train"]
    others = {file.path for split, own in splits.items() if split != "train" for file in own}
    return [file for file in files if file.path not in others] or files
