from relfeed_service.storage.record_cache import RecordCache


def test_put_over_budget_evicts_least_recently_used():
    cache = RecordCache(10)
    for key in "abc":
        cache.put_entry(key, key, 3)
    cache.get_entry("a")
    cache.put_entry("d", "d", 3)
    assert [cache.get_entry(key) for key in "abcd"] == ["a", None, "c", "d"]
    assert cache.byte_count == 9


def test_entry_larger_than_budget_stays_until_next_put():
    cache = RecordCache(10)
    cache.put_entry("large", "value", 100)
    assert cache.get_entry("large") == "value"
    cache.put_entry("small", "value", 1)
    assert cache.get_entry("large") is None
