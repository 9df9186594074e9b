"""The one owner of a serving dispatcher's settings. A reload and an experiment both ask it for a change."""

from collections.abc import Mapping
from dataclasses import replace

from gateway.core.dispatcher import Dispatcher
from gateway.core.durations import format_wait
from gateway.core.settings import Settings
from gateway.experiment.switchback.plan import ARM_SETTINGS, Arm


class LiveSettings:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self.configured = dispatcher.settings
        self.arm: Arm | None = None  # laid over what is configured
        self.reason = "as configured"
        self.weights: dict[str, Mapping[str, float]] = {}  # by model, laid over the weights of its pools
        self._dispatcher = dispatcher

    def configure(self, settings: Settings) -> None:
        self._enforce(settings, self.arm)

    def override(self, arm: Arm | None, reason: str = "as configured") -> None:
        self._enforce(self.configured, arm)
        self.reason = reason

    def reweigh(self, model: str, weights: Mapping[str, float] | None) -> None:
        """Only pools that the model lists, if at weight 0, can get a share. None restores what is configured."""
        self.weights.pop(model, None)
        if weights is not None:
            self.weights[model] = weights
        self._enforce(self.configured, self.arm)

    def describe(self) -> dict[str, object]:
        settings = self._dispatcher.settings
        plain = {name: getattr(settings, name) for name in ARM_SETTINGS}
        return plain | {"session_wait": format_wait(settings.session_wait), "reason": self.reason}

    def _enforce(self, configured: Settings, arm: Arm | None) -> None:
        settings = arm.over(configured) if arm else configured
        for model, weights in self.weights.items():
            spec = settings.models.get(model)
            if spec and any((shares := {pool: weights.get(pool, 0.0) for pool in spec.pools}).values()):
                settings = replace(settings, models={**settings.models, model: replace(spec, pools=shares)})
        if settings != self._dispatcher.settings:
            self._dispatcher.configure(settings)
        self.configured, self.arm = configured, arm
