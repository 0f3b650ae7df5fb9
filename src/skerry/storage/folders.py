"""Folders that the islands of several users write to."""

import glob
import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from skerry.errors import InputError


def check_shared_folder(folder: Path) -> None:
    """Raises InputError unless this user can do there all that a store needs. The folder need not exist yet."""
    there = next(own for own in [folder.absolute(), *folder.absolute().parents] if own.exists())
    # Unlike pathlib's, this glob passes over a folder that another island has just deleted.
    inside = [folder / own for pattern in ("*/", "*/*/") for own in glob.glob(pattern, root_dir=folder)]
    for own in [there, *inside]:
        if not os.access(own, os.R_OK | os.W_OK | os.X_OK) and own.exists():
            raise InputError(
                f"this user cannot write to {own}, and every island writes to the store. Give the sites' users a "
                f"group, and run `chgrp -R GROUP {folder}` and `chmod -R g+rwXs {folder}`; or choose another folder."
            )
    try:
        with tempfile.TemporaryDirectory(prefix=".links-", dir=there) as trial:
            (Path(trial) / "first").touch()
            os.link(Path(trial) / "first", Path(trial) / "second")
    except OSError as error:
        raise InputError(
            f"cannot make a hard link in {there} ({error.strerror}), and islands agree by those. Choose a folder on "
            "another file system. If this one is a mounted bucket, name the bucket by its URL."
        ) from None


def make_folders(top: Path, key: str) -> None:
    """With the top folder's permissions, whatever the umask, since other users' islands write to them too."""
    top.mkdir(parents=True, exist_ok=True)
    mode = stat.S_IMODE(top.stat().st_mode) & ~stat.S_ISVTX
    for parent in reversed(Path(key).parents[:-1]):
        with suppress(FileExistsError, FileNotFoundError):  # A folder goes with its last object.
            (top / parent).mkdir()
            (top / parent).chmod(mode)
