"""How large the pools of a packed model are made, within the memory that they share."""

from pydecode._engine.runners.layout import CacheLayout, PoolSizes

# A pool that grows gets at least so many spare entries.
_MIN_GROWTH = PoolSizes(slots=256, window_slots=256, states=0)


def next_capacities(
    capacities: PoolSizes,
    needed: PoolSizes,
    layout: CacheLayout,
    budget: int,
    *,
    spare_is_free: bool,
) -> PoolSizes:
    """Return sizes for the pools, one of which has become too small. `budget` is in tokens.

    That one gets spare entries, and more of them if they take no memory until they are written.
    Where the budget does not allow for that, the pools share out what is left of it.
    """
    budget_bytes = budget * layout.token_bytes
    bytes_left = budget_bytes - layout.bytes_of(needed)
    wished = []
    for capacity, need, least_spare in zip(capacities, needed, _MIN_GROWTH, strict=True):
        spare = max(3 * need if spare_is_free else need // 4, least_spare)
        if bytes_left < 0:  # the rows that must run together take no more than they have to
            spare = need // 16
        wished.append(capacity if need <= capacity else need + spare)
    if bytes_left < 0 or layout.bytes_of(PoolSizes(*wished)) <= budget_bytes:
        return PoolSizes(*wished)
    share = bytes_left // sum(size > 0 for size in layout.entry_bytes)
    sizes = zip(wished, needed, layout.entry_bytes, strict=True)
    return PoolSizes(*(min(wish, need + share // max(size, 1)) for wish, need, size in sizes))
