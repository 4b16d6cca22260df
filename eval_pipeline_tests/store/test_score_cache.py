import io
import json
import tracemalloc
from contextlib import closing, contextmanager
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eval_pipeline.model import Score, StoreError
from eval_pipeline.model.suite import compute_digest
from eval_pipeline.store import score_cache, sorted_segment
from eval_pipeline.store.backends import open_object_store
from eval_pipeline.store.score_cache import ScoreCache

PREFIX = "judgements/platform/metric"


@pytest.fixture(params=["local", "s3"])
def files(request):
    return open_object_store(request.getfixturevalue("bucket") if request.param == "s3" else "s")


@contextmanager
def open_cache(files):
    with closing(ScoreCache(files, "platform", "metric")) as cache:
        cache.open_stored_scores()
        yield cache


def store_scores(files, numbers, value=1.0):
    with closing(ScoreCache(files, "platform", "metric")) as cache, cache.flush_in_background():
        for number in numbers:
            cache.add_score(compute_digest(number), Score(value, f"reason\n{number}"))


def find_numbers(cache, numbers):
    return [number for number in numbers if cache.get_score(compute_digest(number))]


@given(st.dictionaries(st.text("ab0", min_size=1, max_size=3), st.text()), st.integers(1, 60))
def test_sorted_segment_finds_exactly_its_keys(values, block_bytes):
    lines = {key: json.dumps([key, values[key]]).encode() for key in sorted(values)}
    with mock.patch.object(sorted_segment, "BLOCK_BYTES", block_bytes):
        segment = sorted_segment.SortedSegment(io.BytesIO(b"\n".join([*lines.values(), b""])))
        for key in [*lines, "0", "ab", "z"]:
            assert segment.find_line(key) == lines.get(key)


def test_compaction_keeps_latest_values_and_evicts_oldest(files, monkeypatch):
    monkeypatch.setattr(score_cache, "COMPACTION_SEGMENT_COUNT", 2)
    monkeypatch.setattr(score_cache, "MAX_SCORE_COUNT", 15)
    for numbers, value in [(range(10), 1.0), (range(8, 14), 0.5), (range(13, 20), 0.25)]:
        store_scores(files, numbers, value)
        with open_cache(files):
            assert len(files.list_names(PREFIX)) == 1
    with open_cache(files) as cache:
        assert find_numbers(cache, range(30)) == list(range(5, 20))
        assert [cache.get_score(compute_digest(n)).value for n in (7, 8, 13)] == [1, 0.5, 0.25]


def test_concurrent_compaction_hides_no_score(files, monkeypatch):
    monkeypatch.setattr(score_cache, "COMPACTION_SEGMENT_COUNT", 2)
    store_scores(files, [0])
    store_scores(files, [1])
    list_names = files.list_names

    def list_names_then_compact(prefix):
        names, files.list_names = list_names(prefix), list_names
        with open_cache(files):
            return names

    files.list_names = list_names_then_compact
    with open_cache(files) as cache:
        store_scores(files, [2])
        with open_cache(files) as later_cache:
            assert find_numbers(later_cache, range(4)) == [0, 1, 2]
        assert find_numbers(cache, range(2)) == [0, 1]


def test_lookups_use_neither_store_nor_memory(files):
    store_scores(files, range(score_cache.COMPACTION_ENTRY_COUNT))
    tracemalloc.start()
    with open_cache(files), open_cache(files) as cache:
        retained_bytes, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        files.delete_prefix(PREFIX)
        assert find_numbers(cache, range(-99, 20_000, 99)) == list(range(0, 20_000, 99))
    assert retained_bytes < 3_000_000


def test_damaged_segment_is_named():
    files = open_object_store("s")
    files.write(f"{PREFIX}/1-a.jsonl", b"[1]\n")
    with pytest.raises(StoreError, match=r"1-a\.jsonl is damaged"), open_cache(files):
        pass


@pytest.mark.parametrize("size", [5, 9 * 2**20], ids=["single", "multipart"])
def test_streamed_create_never_overwrites(files, size):
    Path("first").write_bytes(b"1" * size)
    Path("second").write_bytes(b"2" * size)
    assert files.get_size("a/b") is None
    assert files.create_from_path("a/b", Path("first"))
    assert not files.create_from_path("a/b", Path("second"))
    assert files.create_copy("c", "a/b")
    assert files.get_size("c") == size and files.read("c") == b"1" * size
