"""Compiled kernels on disk. An entry is the SHA-256 of its key and its cubin, and then the cubin.

The cache only saves time, so whatever is wrong with it, the kernel is compiled again.
"""

import contextlib
import hashlib
import os
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    if chosen := os.environ.get("SOFTMAX_XENT_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "softmax_xent")


def load_or_build(parts: Iterable[bytes], build: Callable[[], bytes]) -> bytes:
    """`parts` must hold everything that the result of `build` depends on."""
    key = _digest(*map(_digest, parts))
    entry = folder() / f"{key.hex()}.cubin"
    with contextlib.suppress(OSError):
        stored = entry.read_bytes()
        if stored[:_DIGEST_BYTES] == _digest(key, stored[_DIGEST_BYTES:]):
            return stored[_DIGEST_BYTES:]
    cubin = build()
    with contextlib.suppress(OSError):
        _replace(entry, _digest(key, cubin) + cubin)
    return cubin


def _digest(*parts: bytes) -> bytes:
    return hashlib.sha256(b"".join(parts)).digest()


def _replace(entry: Path, content: bytes) -> None:
    """Another process sees all of the entry, or none of it."""
    entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    unfinished = entry.with_suffix(f".{uuid.uuid4().hex}")
    try:
        unfinished.write_bytes(content)
        unfinished.replace(entry)
    finally:
        unfinished.unlink(missing_ok=True)
