"""What a pass costs on this machine: measured at launch, and refined by every step."""

from collections.abc import Mapping

import numpy as np

# Row counts with a cost of their own. The planner chooses among them.
LADDER = np.array([1, 2, 3, *(base << shift for shift in range(7) for base in (4, 5, 6, 7)), 512])

_NOISE = 0.08  # of one timing, as a share of it
_DRIFT = 0.002  # per step, how much of the first doubt returns


class CostModel:
    """seconds = base(rows) + per_key * keys + per_pair * keys * rows per request, kept by a Kalman filter.

    `keys` is the sum of the requests' lengths: each is read once, and multiplied with each of its request's rows.
    """

    def __init__(self, measured: Mapping[int, float], key_share: float, pair_share: float) -> None:
        """The shares are first guesses: a key's bytes against the weights', and a pair's arithmetic against a row's."""
        rows = np.array(sorted(measured))
        seconds = np.minimum.accumulate([measured[count] for count in rows[::-1]])[::-1]  # noise only ever adds
        # Past what was measured, assume that arithmetic is the limit.
        base = np.interp(LADDER, rows, seconds) * np.maximum(LADDER / rows[-1], 1)
        self._mean = np.append(base, [key_share * base[0], pair_share * base[-1] / LADDER[-1]])

        # Costs err together when the machine is busy, and neighbouring row counts err alike.
        doubt = np.full((len(self._mean),) * 2, 0.3**2)
        doubt[:-2, :-2] += 0.15**2 * np.exp(-2 * abs(np.log2(LADDER[:, None] / LADDER)))
        doubt[[-2, -1], [-2, -1]] += 1, 4**2  # attention's arithmetic can run far below the products' rate
        self._first_doubt = doubt * np.outer(self._mean, self._mean)
        self._doubt = self._first_doubt.copy()
        self._floor = self._mean / 50

    def seconds(self, rows: np.ndarray | int, requests: int, keys: int) -> np.ndarray:
        base = np.maximum.accumulate(self._mean[:-2])
        per_key, per_pair = self._mean[-2:]
        products = np.interp(rows, LADDER, base) * np.maximum(rows / LADDER[-1], 1)
        return products + keys * (per_key + per_pair * rows / requests)

    def record(self, rows: int, requests: int, keys: int, seconds: float) -> None:
        if rows > LADDER[-1]:
            return
        above = max(int(np.searchsorted(LADDER, rows)), 1)
        share = (rows - LADDER[above - 1]) / (LADDER[above] - LADDER[above - 1])
        features = np.zeros_like(self._mean)
        features[[above - 1, above, -2, -1]] = 1 - share, share, keys, keys * rows / requests

        self._doubt += (self._first_doubt - self._doubt) * _DRIFT
        expected, shared = features @ self._mean, self._doubt @ features
        variance = features @ shared + (_NOISE * expected) ** 2
        bound = 2 * variance**0.5  # a stall says little about the next step
        self._mean = np.maximum(
            self._mean + shared * (min(max(seconds - expected, -bound), bound) / variance), self._floor
        )
        self._doubt -= np.outer(shared, shared / variance)
