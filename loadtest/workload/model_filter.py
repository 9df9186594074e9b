"""A run loads one model, and a log may hold several."""

from collections import Counter
from pathlib import Path

from gateway.core.errors import InputError, suggestion

MOST_MODELS = 1000
MOST_SHOWN = 5


class ModelFilter:
    def __init__(self, wanted: str | None) -> None:
        self.wanted = wanted
        self._rows: Counter[str] = Counter()

    def keeps(self, model: object) -> bool:
        model = model.strip() if isinstance(model, str) else model
        if isinstance(model, str) and model and (len(self._rows) < MOST_MODELS or model in self._rows):
            self._rows[model] += 1
        return self.wanted in (None, model)

    @property
    def notes(self) -> tuple[str, ...]:
        if self.wanted or len(self._rows) < 2:
            return ()
        shown = ", ".join(f"{name[:100]!r}: {rows:,}" for name, rows in self._rows.most_common(MOST_SHOWN))
        return (f"The rows of {len(self._rows)} models ({shown}) all go to one; --trace-model NAME picks a model's.",)

    def check(self, path: Path) -> None:
        if self.wanted and self.wanted not in self._rows:
            fix = suggestion(self.wanted, list(self._rows)) if self._rows else "none names a model"
            raise InputError(f"{path}: no row to replay has the model {self.wanted!r}; {fix}")
