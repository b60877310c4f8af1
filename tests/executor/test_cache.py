import os
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from unittest.mock import Mock

import pytest

from ti_adstack.executor import cache


def entries(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_builds_once_for_each_key():
    build = Mock(return_value=b"code")
    for inputs in [b"a", b"bc"], [b"ab", b"c"], [b"a", b"bc"]:
        assert cache.get_or_build(inputs, build) == b"code"
    assert build.call_count == 2


@pytest.mark.parametrize("damage", [lambda entry: b"", lambda entry: entry[:-1], lambda entry: entry[:-1] + b"!"])
def test_damaged_entry_is_rebuilt_and_replaced(damage, cache_folder):
    build = Mock(return_value=b"code")
    cache.get_or_build([b"key"], build)
    [path] = entries(cache_folder)
    path.write_bytes(damage(path.read_bytes()))
    assert [cache.get_or_build([b"key"], build) for _ in range(2)] == [b"code"] * 2
    assert build.call_count == 2


def test_two_writers_leave_one_whole_entry(cache_folder):
    both_missed = Barrier(2)
    codes = [b"a" * 2**20, b"b" * 2**21]

    def write(code):
        def build():
            both_missed.wait()
            return code

        return cache.get_or_build([b"key"], build)

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(write, codes)) == codes
    assert cache.get_or_build([b"key"], lambda: b"rebuilt") in codes
    assert len(entries(cache_folder)) == 1


def test_unwritable_folder_is_not_an_error(cache_folder):
    cache_folder.write_text("a file where the folder should be")
    assert cache.get_or_build([b"key"], lambda: b"code") == b"code"


def test_oldest_entries_are_dropped(cache_folder, monkeypatch):
    monkeypatch.setattr(cache, "SIZE_LIMIT", 40_000)
    for number in range(100):
        for path in entries(cache_folder):
            os.utime(path, (0, path.stat().st_mtime - 1))
        cache.get_or_build([bytes([number])], lambda: bytes(1000))
        assert cache.get_or_build([bytes([number])], lambda: b"dropped") == bytes(1000)
    assert sum(path.stat().st_size for path in entries(cache_folder)) <= 40_000
