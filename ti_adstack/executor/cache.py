"""A disk cache of object code, shared between processes without locks.

An entry is a checksum followed by the code. Entries are spread over 16 folders, each with an equal share
of the size limit, so that a write has only one small folder to prune.
"""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import platformdirs

SIZE_LIMIT = 256 * 2**20
_SHARDS = 16
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    return Path(os.environ.get("TI_ADSTACK_CACHE") or platformdirs.user_cache_dir("ti_adstack"))


def get_or_build(inputs: Iterable[bytes], build: Callable[[], bytes]) -> bytes:
    """Returns what `build` returns. `inputs` must hold everything that this depends on."""
    key = hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in inputs)).hexdigest()
    path = folder() / f"objects-{key[0]}" / key
    with suppress(OSError):
        entry = path.read_bytes()
        code = entry[_CHECKSUM_BYTES:]
        if entry[:_CHECKSUM_BYTES] == _checksum(key, code):
            with suppress(OSError):
                os.utime(path)  # pruning goes by last use
            return code
    code = build()
    with suppress(OSError):
        _write(path, _checksum(key, code) + code)
        _prune(path.parent)
    return code


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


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
