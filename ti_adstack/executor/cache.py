"""A disk cache of object code and of models, shared between processes without locks.

An entry is a checksum followed by the contents. Entries are spread over 16 folders, each with an equal share
of the size limit, so that a write has only one small folder to prune.
"""

import hashlib
import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import platformdirs

SIZE_LIMIT = 256 * 2**20
_SHARDS = 16
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    return Path(os.environ.get("TI_ADSTACK_CACHE") or platformdirs.user_cache_dir("ti_adstack"))


def get_or_build(inputs: Sequence[bytes], build: Callable[[], bytes]) -> bytes:
    """Returns what `build` returns. `inputs` must hold everything that this depends on."""
    if (contents := read(inputs)) is None:
        write(inputs, contents := build())
    return contents


def read(inputs: Sequence[bytes]) -> bytes | None:
    path = _path(inputs)
    with suppress(OSError):
        entry = path.read_bytes()
        contents = entry[_CHECKSUM_BYTES:]
        if entry[:_CHECKSUM_BYTES] == _checksum(path.name, contents):
            with suppress(OSError):
                os.utime(path)  # pruning goes by last use
            return contents
    return None


def write(inputs: Sequence[bytes], contents: bytes) -> None:
    path = _path(inputs)
    with suppress(OSError):
        _write(path, _checksum(path.name, contents) + contents)
        _prune(path.parent)


def _path(inputs: Sequence[bytes]) -> Path:
    key = hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in inputs)).hexdigest()
    return folder() / f"objects-{key[0]}" / key


def _checksum(key: str, contents: bytes) -> bytes:
    return hashlib.sha256(key.encode() + contents).digest()


def _write(path: Path, entry: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # A draft left by a failed write is pruned like any entry.
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
        draft.write(entry)
    os.replace(draft.name, path)


def _prune(shard: Path) -> None:
    with os.scandir(shard) as files:
        newest_first = sorted(files, key=lambda file: file.stat().st_mtime_ns, reverse=True)
    size = 0
    for file in newest_first:
        size += file.stat().st_size
        if size > SIZE_LIMIT // _SHARDS:
            Path(file.path).unlink(missing_ok=True)
