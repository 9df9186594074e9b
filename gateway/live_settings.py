"""The one owner of a serving dispatcher's settings. A reload and an experiment both ask it for a change."""

from dataclasses import replace

from gateway.core.dispatcher import Dispatcher
from gateway.core.durations import format_wait
from gateway.core.settings import Settings
from gateway.experiment.switchback.plan import ARM_SETTINGS, Arm, Weights

AS_CONFIGURED = "as configured"


class LiveSettings:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self.configured = dispatcher.settings
        self.arm: Arm | None = None  # laid over what is configured
        self.weights: Weights = {}  # likewise
        self.reason = AS_CONFIGURED
        self._dispatcher = dispatcher

    @property
    def configured_weights(self) -> Weights:
        return _weights(self.configured)

    def configure(self, settings: Settings) -> None:
        self._enforce(settings, self.arm, self.weights)

    def override(self, arm: Arm | None, weights: Weights, reason: str) -> None:
        """Only pools that a model lists, if at weight 0, can get a share."""
        self._enforce(self.configured, arm, weights)
        self.reason = reason

    def replicas(self, model: str, pool: str) -> int:
        return sum(r.pool == pool for each in self._dispatcher.pools for r in each.serving(model))

    def describe(self) -> dict[str, object]:
        settings = self._dispatcher.settings
        plain = {name: getattr(settings, name) for name in ARM_SETTINGS}
        weights = {"weights": _weights(settings)} if settings.pools else {}
        return plain | {"session_wait": format_wait(settings.session_wait), **weights, "reason": self.reason}

    def _enforce(self, configured: Settings, arm: Arm | None, weights: Weights) -> None:
        settings = arm.over(configured) if arm else configured
        for model, pools in weights.items():
            spec = settings.models.get(model)
            if spec and any((shares := {pool: pools.get(pool, 0.0) for pool in spec.pools}).values()):
                settings = replace(settings, models={**settings.models, model: replace(spec, pools=shares)})
        if settings != self._dispatcher.settings:
            self._dispatcher.configure(settings)
        self.configured, self.arm, self.weights = configured, arm, weights


def _weights(settings: Settings) -> Weights:
    return {name: model.pools for name, model in settings.models.items() if model.pools}
