"""Lightning restores the reason for which `EarlyStopping` ended a run, and then trains on regardless."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason

from lightning_cosmos.errors import log

_KEY = "cosmos_early_stopping"
_SETTINGS = ("patience", "min_delta", "stopping_threshold", "divergence_threshold", "check_finite")


class EarlyStops:
    """Keeps a run stopped for as long as the settings that stopped it stay. Make it before the checkpoint is loaded."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._stoppers = [each for each in trainer.early_stopping_callbacks if isinstance(each, EarlyStopping)]
        self._configured = {each.state_key: _settings(each) for each in self._stoppers}
        self._stored: dict[str, dict[str, Any]] | None = None

    def add_to(self, checkpoint: dict[str, Any]) -> None:
        if self._configured:
            checkpoint[_KEY] = self._configured

    def load(self, checkpoint: dict[str, Any]) -> None:
        self._stored = checkpoint.get(_KEY, {})

    def enforce(self) -> None:
        """Call it once the callbacks are restored."""
        for stopper in self._stoppers if self._stored is not None else ():
            configured, stored = self._configured[stopper.state_key], (self._stored or {}).get(stopper.state_key)
            changed = configured != (stored or _settings(stopper))
            stopper.patience = int(configured["patience"])  # the checkpoint has put back its own
            if changed:
                stopper.stopping_reason, stopper.stopping_reason_message = EarlyStoppingReason.NOT_STOPPED, None
            elif stopper.stopping_reason != EarlyStoppingReason.NOT_STOPPED:
                self._trainer.should_stop = True
                if self._trainer.is_global_zero:
                    log.info(f"EarlyStopping on {stopper.monitor} has ended this run. To go on, change or remove it.")


def _settings(stopper: EarlyStopping) -> dict[str, Any]:
    return {name: None if (value := getattr(stopper, name)) is None else float(value) for name in _SETTINGS}
