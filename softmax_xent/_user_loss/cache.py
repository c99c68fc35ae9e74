"""Compiled kernels on disk. An entry is the SHA-256 of its key and its cubin, and then the cubin.

The cache only saves time, so whatever is wrong with it, the kernel is compiled again.
"""

import contextlib
import hashlib
import os
import stat
import uuid
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    if chosen := os.environ.get("SOFTMAX_XENT_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "softmax_xent")


def load_or_build(parts: Iterable[bytes], build: Callable[[], bytes]) -> bytes:
    """Returns the cached cubin, or builds it. `parts` must hold all that `build` depends on."""
    key, place = _digest(*map(_digest, parts)), folder()
    entry = place / f"{key.hex()}.cubin"
    with contextlib.suppress(OSError):
        place.mkdir(mode=0o700, parents=True, exist_ok=True)
    if os.path.isdir(place) and not _is_private(place.stat()):
        warnings.warn(
            f"softmax_xent keeps no kernels in {place}, since other users can write there. Set "
            "SOFTMAX_XENT_CACHE to a folder that only you can write.",
            stacklevel=1,
        )
        return build()
    # The open file is checked too, since a parent's owner could have swapped the folder by now.
    with contextlib.suppress(OSError), entry.open("rb") as file:
        digest, stored = file.read(_DIGEST_BYTES), file.read()
        if _is_private(os.fstat(file.fileno())) and digest == _digest(key, stored):
            return stored
    cubin = build()
    with contextlib.suppress(OSError):
        _replace(entry, _digest(key, cubin) + cubin)
    return cubin


def _is_private(status: os.stat_result) -> bool:
    """Whether only this user can write the file. An entry is code that the GPU runs, and its digest
    does not authenticate it."""
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _digest(*parts: bytes) -> bytes:
    return hashlib.sha256(b"".join(parts)).digest()


def _replace(entry: Path, content: bytes) -> None:
    """Writes an entry atomically, so that another process sees all of it or none."""
    unfinished = entry.with_suffix(f".{uuid.uuid4().hex}")
    try:
        unfinished.touch(0o644)
        unfinished.write_bytes(content)
        unfinished.replace(entry)
    finally:
        unfinished.unlink(missing_ok=True)
