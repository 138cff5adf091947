"""Lets the C++ wrappers use transformers' `Cache` objects."""

from typing import Any

from torch import Tensor

from wrapq import _C


class TransformersCache(_C.KvCache):
    """A view of a transformers `Cache`, which keeps the keys and values."""

    def __init__(self, cache: Any) -> None:
        super().__init__()
        self._cache = cache

    def length(self, layer: Any) -> int:
        return int(self._cache.get_seq_length(layer))

    def span(self, layer: Any, new_tokens: Any) -> tuple[int, int]:
        count, first = self._cache.get_mask_sizes(new_tokens, layer)
        return int(first), int(count)

    def update(self, layer: Any, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self._cache.update(keys, values, layer)
        return keys, values


def given_cache(cache: Any, keywords: dict[str, Any]) -> Any:
    """The cache of a call, which transformers takes as `cache` or as `past_key_values`."""
    return keywords.get("past_key_values") if cache is None else cache


def as_kv_cache(cache: Any) -> _C.KvCache | None:
    """`cache` may be None, a `KvCache` or a transformers `Cache`."""
    if cache is None or isinstance(cache, _C.KvCache):
        return cache
    if not hasattr(cache, "get_mask_sizes"):
        raise _C.Error(f"a cache is a wrapq.KvCache or a transformers Cache, not a {type(cache).__name__}.")
    return TransformersCache(cache)
