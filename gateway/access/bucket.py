"""A token bucket that is given the time."""

from dataclasses import dataclass


@dataclass(slots=True)
class Bucket:
    """Holds one minute's allowance. It may go into debt, because an answer's length is only known afterwards."""

    per_minute: float
    spent: float = 0.0  # and not yet refilled; the bucket is full at zero
    updated: float = 0.0

    def wait(self, amount: float, now: float) -> float:
        """Seconds until `amount` can be taken."""
        self._refill(now)
        lacking = self.spent + amount - self.per_minute
        return lacking * 60 / self.per_minute if lacking > 0 else 0.0

    def take(self, amount: float, now: float) -> None:
        """A negative amount is a refund."""
        self._refill(now)
        self.spent = self.spent + amount if self.spent > -amount else 0.0

    def _refill(self, now: float) -> None:
        if now > self.updated:
            left = self.spent - (now - self.updated) * self.per_minute / 60
            self.spent, self.updated = left if left > 0 else 0.0, now
