import os
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_cosmos import storage, uploads
from lightning_cosmos.callbacks import Checkpointer
from lightning_cosmos.checkpoints import find
from lightning_cosmos.cli import run_folder
from lightning_cosmos.console import log


class RunTrainer(Trainer):
    """Lightning's Trainer, whose `fit` first claims the run folder and resumes what it finds there."""

    run_config: dict[str, Any]
    resuming = False

    def checkpoint_folders(self) -> tuple[str, str]:
        saver = next((c for c in self.checkpoint_callbacks if isinstance(c, Checkpointer)), None)
        return (saver or Checkpointer()).folders(self)

    def fit(self, model: LightningModule, *args: Any, **kwargs: Any) -> None:
        if self.fast_dev_run:  # type: ignore[attr-defined]
            return super().fit(model, *args, **kwargs)
        root, (folder, fallback) = self.default_root_dir, self.checkpoint_folders()
        with ExitStack() as stack:
            if self.is_global_zero:
                stack.enter_context(run_folder.locked(root))
            earlier = run_folder.stored_config(root)
            own = bool(find.list_checkpoints(folder, *([fallback] if earlier else [])))
            changed = run_folder.changes(earlier, self.run_config) if earlier else {}
            if own:
                run_folder.refuse_settled(earlier or {}, self.run_config, root)
            if self.is_global_zero:
                self._record_config(earlier is None, changed if own else {}, bool(changed))
            start = kwargs.get("ckpt_path") or (folder if own else self.run_config.get("ckpt_path"))
            self.resuming = start is not None
            super().fit(model, *args, **{**kwargs, "ckpt_path": start})

    def _record_config(self, is_new: bool, resumed_changes: dict[str, tuple[Any, Any]], changed: bool) -> None:
        if is_new:
            run_folder.set_aside(self.checkpoint_folders()[1])
        if is_new or changed:
            run_folder.store_config(self.default_root_dir, self.run_config, replaces_another=changed)
        for key, (before, now) in list(resumed_changes.items())[:10]:
            log.info(f"Changed since the last start: --{key} from {before} to {now}")
        if slurm_logs := os.environ.get("SLURM_LOG_DIR"):
            config = storage.read_bytes(storage.join(self.default_root_dir, run_folder.CONFIG_FILE))
            uploads.put(storage.join(slurm_logs, run_folder.CONFIG_FILE), config)
