"""How long drafts should be, from what they cost and their chances to be accepted.

A token's chance is that it and all before it in its draft are right.
"""

from collections.abc import Sequence
from typing import NamedTuple

from pydecode._engine.drafts import DraftOrder
from pydecode._engine.pace import Costs


class DraftLength(NamedTuple):
    """How many tokens to draft for each row, and what should come of that."""

    tokens: int
    speed_up: float

    @property
    def saving(self) -> float:
        """The share of each step without drafts that it saves."""
        return 1 - 1 / self.speed_up


def best_length(order: DraftOrder, rate: float, draft_step: float, budget: float) -> DraftLength:
    """Return the length that gives most tokens in a second, of those that cost at most `budget`.

    A token costs a `draft_step`, and is accepted at this `rate` after right ones.
    """
    costs = order.costs
    best = DraftLength(tokens=0, speed_up=1.0)
    drafted, accepted = 0, 0.0
    for length in range(1, max(order.limits) + 1):
        rows = sum(limit >= length for limit in order.limits)
        drafted += rows
        accepted += rows * rate**length
        cost = length * draft_step + costs.reading[drafted]
        speed_up = (1 + accepted / costs.rows) / (1 + cost + accepted * costs.accepting)
        if speed_up > best.speed_up and cost <= budget:
            best = DraftLength(length, speed_up)
    return best


def pays_to_go_on(
    order: DraftOrder,
    chances: Sequence[Sequence[float]],
    rate: float,
    draft_step: float,
    speed_up: float,
) -> bool:
    """Say whether to draw more tokens, after drafts of one length whose tokens have these chances.

    The time that they take could go to the next drafts instead, which give this `speed_up`.
    """
    costs = order.costs
    drawn = len(chances[0])
    drafted = drafted_so_far = sum(min(drawn, limit) for limit in order.limits)
    accepted = 0.0
    for length in range(drawn + 1, max(order.limits) + 1):
        for of_row, limit in zip(chances, order.limits, strict=True):
            if limit >= length:
                drafted += 1
                accepted += of_row[-1] * rate ** (length - drawn)
        added_cost = (length - drawn) * draft_step
        added_cost += costs.reading[drafted] - costs.reading[drafted_so_far]
        is_affordable = length * draft_step + costs.reading[drafted] <= costs.budget
        if is_affordable and accepted * _token_worth(costs, speed_up) > added_cost:
            return True
    return False


def lengths_worth_reading(
    chances: Sequence[Sequence[float]], costs: Costs, speed_up: float = 1.0
) -> list[int]:
    """Return how much of each row's guess to read: the likeliest tokens, as many as save most."""
    likeliest_first = sorted(
        ((chance, row) for row, of_row in enumerate(chances) for chance in of_row), reverse=True
    )
    best_count, best_saving, accepted = 0, 0.0, 0.0
    for count, (chance, _) in enumerate(likeliest_first, 1):
        accepted += chance
        saving = accepted * _token_worth(costs, speed_up) - costs.reading[count]
        if saving > best_saving and costs.reading[count] <= costs.budget:
            best_count, best_saving = count, saving
    lengths = [0] * len(chances)
    for _, row in likeliest_first[:best_count]:
        lengths[row] += 1
    return lengths


def _token_worth(costs: Costs, speed_up: float) -> float:
    """Return the time that an accepted token saves, in a call that has this speed-up."""
    return 1 / (costs.rows * speed_up) - costs.accepting
