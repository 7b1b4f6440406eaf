"""How much of a gap to fill, and in what slices. No I/O."""

from slurm_power.units import Amount, parse_amount

SLICE_S = 0.001
IDLE_SHARE = 0.1  # of a GPU's maximum; readings in long gaps make up for the guess
_CORRECTION_RANGE = (0.5, 2.0)  # A gap that has real work in it must not teach us to do nothing in the others.
_MIN_SIDE = 16
_FLOOR_RANGE_W = (10, 10_000)


def parse_floor(floor: str | float) -> Amount:
    """Watts, or a percentage of the GPU's maximum."""
    amount = parse_amount(str(floor))
    lowest = 100 * IDLE_SHARE if amount.is_percent else _FLOOR_RANGE_W[0]
    if not lowest < amount.value <= _FLOOR_RANGE_W[1]:
        raise ValueError(f"{amount} is no floor for one GPU; give watts like 500W, or over 10% and up to 100%")
    return amount


class Duty:
    """The share of a gap's time for which the matrices run. They are taken to draw the GPU's maximum."""

    def __init__(self, floor: Amount) -> None:
        self.floor = floor
        self._planned = _duty_for(floor.value / 100) if floor.is_percent else 0.0
        self._correction = 1.0
        self._floor_w = self._idle_w = 0.0

    @property
    def share(self) -> float:
        return min(1.0, self._planned * self._correction)

    def learn_limits(self, max_w: float, limit_w: float) -> None:
        self._floor_w = min(limit_w, self.floor.watts(max_w))
        self._idle_w = IDLE_SHARE * max_w
        self._planned = _duty_for(self._floor_w / max_w)

    def learn_draw(self, draw_w: float) -> None:
        """From a reading that lies wholly inside a gap."""
        if self._planned:
            wanted = self.share * (self._floor_w - self._idle_w) / max(draw_w - self._idle_w, 1)
            self._correction = min(max(wanted / self._planned, _CORRECTION_RANGE[0]), _CORRECTION_RANGE[1])


def _duty_for(share_of_max: float) -> float:
    return max(0.0, (share_of_max - IDLE_SHARE) / (1 - IDLE_SHARE))


class Slice:
    """Some products of square matrices that take about `SLICE_S` together. It starts tiny and follows the clock."""

    def __init__(self, largest: int) -> None:
        self._largest = largest
        self._work = float(_MIN_SIDE**3)

    def shape(self) -> tuple[int, int]:
        """The matrices' side, and how many products."""
        side = self._largest
        while side**3 > self._work:
            side //= 2
        return side, round(self._work / side**3)

    def took(self, seconds: float) -> None:
        # It grows slowly and shrinks fast: a slice that is too long delays the training.
        factor = min(max(SLICE_S / max(seconds, 1e-9), 0.5), 1.25)
        self._work = max(self._work * factor, _MIN_SIDE**3)
