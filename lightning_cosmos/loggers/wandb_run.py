import netrc
import os
import tempfile
import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal
from urllib.parse import urlparse

import yaml
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities import rank_zero_only

from lightning_cosmos import internals, storage
from lightning_cosmos.errors import brief, log, require
from lightning_cosmos.loggers.rows import EVAL_FILE, STEP, load_metrics
from lightning_cosmos.storage import uploads
from lightning_cosmos.storage.redaction import redact_prose

ID_FILE = "wandb_id.txt"
_OURS = {"self", "save_dir", "dir", "config_exclude_keys", "config_include_keys", "anonymous", "tensorboard"}
_LABELS = {
    "name": "run_name",
    "group": "run_group",
    "job_type": "run_job_type",
    "tags": "run_tags",
    "notes": "run_notes",
}


def _public(value: Any) -> Any:
    return storage.redact(value, redact_prose)


def _as_stored(value: Any) -> Any:
    """A config's objects end up in W&B as their text. Those whose text holds a password become text here."""
    if isinstance(value, Mapping):
        return {key: _as_stored(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_stored(item) for item in value]
    return value if redact_prose(text := str(value)) == text else text


class WandbRunLogger(WandbLogger):
    """Lightning's W&B logger, with one run across restarts, no prompt, and the run finished at the end.

    With no API key it logs offline. The arguments not listed here go to `wandb.init` as they are.

    Args:
        save_dir: The run folder, a path or URL. It keeps the run's id in `wandb_id.txt`.
        dir: A local folder for W&B's own files. By default `save_dir`, or the user's cache if that is remote.
        config_exclude_keys: Top-level config keys to leave out.
        config_include_keys: The only top-level config keys to keep.
        anonymous: Accepted for older configs; W&B no longer has anonymous runs.
        tensorboard: An older name for `sync_tensorboard`.
        fork_from: Applies to the first start only; restarts continue the new run.
        resume_from: Likewise.
    """

    def __init__(
        self,
        save_dir: str = ".",
        *,
        project: str | None = None,
        entity: str | None = None,
        name: str | None = None,
        group: str | None = None,
        job_type: str | None = None,
        tags: list[str] | None = None,
        notes: str | None = None,
        dir: str | None = None,
        id: str | None = None,
        mode: Literal["online", "offline", "disabled", "shared"] | None = None,
        resume: bool | Literal["allow", "never", "must", "auto"] | None = None,
        fork_from: str | None = None,
        resume_from: str | None = None,
        config_exclude_keys: list[str] | None = None,
        config_include_keys: list[str] | None = None,
        allow_val_change: bool | None = None,
        anonymous: str | None = None,
        force: bool | None = None,
        tensorboard: bool | None = None,
        sync_tensorboard: bool | None = None,
        monitor_gym: bool | None = None,
        save_code: bool | None = None,
    ) -> None:
        given = dict(locals())
        require(sum(map(bool, (resume, fork_from, resume_from))) < 2, "Set one of resume, fork_from and resume_from.")
        require(not (config_exclude_keys and config_include_keys), "Set config_exclude_keys or config_include_keys.")
        require(dir is None or storage.is_local(dir), f"W&B's dir must be a local folder, not {dir}; use save_dir.")
        self.run_folder = storage.normalize(save_dir)
        local = self.run_folder if storage.is_local(save_dir) else str(storage.cache_dir("wandb", save_dir))
        self.local_folder = storage.normalize(dir) if dir else local
        self.config_keys = (config_include_keys, config_exclude_keys or [])
        self.anonymous = anonymous
        self.options: dict[str, Any] = {name: given[name] for name in given.keys() - _OURS if given[name] is not None}
        self.options["project"] = project or os.environ.get("WANDB_PROJECT", "lightning_cosmos")
        self.options |= {name: _public(self.options[name]) for name in _LABELS.keys() & self.options.keys()}
        self.options |= {"sync_tensorboard": True} if tensorboard else {}
        self._reset()

    def _reset(self) -> None:
        self._run: Any = None
        super().__init__(save_dir=self.local_folder, project=self.options["project"], name=self.options.get("name"))

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if not key.startswith("_")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset()

    @property
    def experiment(self) -> Any:
        if self._run is None and rank_zero_only.rank == 0:  # type: ignore[attr-defined]
            self._start()
        return super().experiment

    def _stored_id(self) -> str | None:
        try:
            return storage.within(20, lambda: storage.read_bytes(f"{self.run_folder}/{ID_FILE}")).decode().strip()
        except FileNotFoundError:
            return None
        except Exception as error:
            log.warning(f"cannot read {ID_FILE} ({brief(error)}); W&B gets a new run.")
            return ""

    def _start(self) -> None:
        import wandb

        options, stored = dict(self.options), self._stored_id()
        if stored and options.get("id", stored) == stored:
            options.update(id=stored, resume="allow", fork_from=None, resume_from=None)
        elif "resume_from" in options:
            options.setdefault("id", options["resume_from"].partition("?")[0])
        options.setdefault("id", os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12])
        options.setdefault("resume", None if options.get("fork_from") or options.get("resume_from") else "allow")
        if stored not in ("", options["id"]):
            uploads.put(f"{self.run_folder}/{ID_FILE}", f"{options['id']}\n".encode())
        if self.anonymous not in (None, "never"):
            log.warning("W&B no longer has anonymous runs; `anonymous` has no effect.")
        os.makedirs(self.local_folder, exist_ok=True)
        settings = wandb.setup().settings
        for name, setting in _LABELS.items():  # W&B takes these from the environment too
            if label := getattr(settings, setting):
                options.setdefault(name, _public(label))
        options.setdefault("mode", os.environ.get("WANDB_MODE") or settings.mode)
        later = f"`wandb sync {self.local_folder}/wandb/offline-run-*` sends the run later."
        if options["mode"] in ("online", "shared") and not _has_api_key(settings):
            log.info(f"No W&B API key found, so W&B logs offline; {later}")
            options["mode"] = "offline"
        try:
            self._open(options)
        except wandb.errors.CommError as error:
            log.warning(f"W&B cannot be reached ({brief(error)}), so it logs offline; {later}")
            self._open({**options, "mode": "offline"})

    def _open(self, options: dict[str, Any]) -> None:
        if options["mode"] == "offline":
            options = {**options, "force": None}  # W&B would only warn that it ignores it
        # W&B's own record of the command line, console and git remote would bypass our redaction.
        private = {"x_disable_meta": True, "disable_git": True, "console": "off"}
        super().__init__(save_dir=self.local_folder, settings=private, **options)
        internals.leave_out_anonymous(self)
        self._run = super().experiment

    @rank_zero_only
    def log_hyperparams(self, params: Any) -> None:
        include, exclude = self.config_keys
        items = (params if isinstance(params, Mapping) else vars(params)).items()
        chosen = {key: value for key, value in items if key not in exclude and (not include or key in include)}
        super().log_hyperparams(_public(_as_stored(chosen)))

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        super().log_metrics(_public(metrics), step)

    def log_table(
        self, key: str, columns: Any = None, data: Any = None, dataframe: Any = None, step: int | None = None
    ) -> None:
        frame = None if dataframe is None else dataframe.map(_public)
        super().log_table(key, _public(columns), _public(data), frame, step)

    def log_image(self, key: str, images: list[Any], step: int | None = None, **kwargs: Any) -> None:
        super().log_image(key, images, step, **_public(kwargs))

    def log_audio(self, key: str, audios: list[Any], step: int | None = None, **kwargs: Any) -> None:
        super().log_audio(key, audios, step, **_public(kwargs))

    def log_video(self, key: str, videos: list[Any], step: int | None = None, **kwargs: Any) -> None:
        super().log_video(key, videos, step, **_public(kwargs))

    @rank_zero_only
    def finalize(self, status: str) -> None:
        if self._run is not None:
            super().finalize(status)
            self._run.finish(exit_code=int(status == "failed"))
            self._reset()
            uploads.flush()


def upload_run(
    run: storage.Location,
    *,
    project: str | None = None,
    entity: str | None = None,
    train: bool = True,
    eval: bool = True,
) -> int:
    """Replay a run folder's config and metrics into a new W&B run. Returns the number of rows sent.

    Of `metrics.eval.jsonl` only keys with a slash go up, `a/b` as `evals/a.b`.
    """
    rows = [(row.pop(STEP), row) for row in load_metrics(run)] if train else []
    for row in load_metrics(run, filename=EVAL_FILE) if eval else []:
        rows.append((row[STEP], {f"evals/{key.replace('/', '.')}": value for key, value in row.items() if "/" in key}))
    require(rows, f"{run} has no metrics to upload. Give a run folder that holds metrics.jsonl or {EVAL_FILE}.")
    config = {}
    for file, prefix in (("config.yaml", ""), ("job_env.yaml", "JOB_INFO/")):
        with suppress(FileNotFoundError):
            values = yaml.safe_load(storage.read_bytes(storage.join(run, file))) or {}
            config.update({f"{prefix}{key}": value for key, value in values.items()})
    files = storage.normalize(run) if storage.is_local(run) else str(storage.cache_dir("wandb", run))
    with tempfile.TemporaryDirectory() as id_folder:  # not the run's own id: it may have these steps already
        logger = WandbRunLogger(id_folder, dir=files, project=project, entity=entity, name=storage.name(run))
        try:
            logger.log_hyperparams(config)
            for step, row in rows:
                logger.log_metrics({k: v for k, v in row.items() if v is not None and k != "created_at"}, step)
        finally:
            logger.finalize("success")
    return len(rows)


def _has_api_key(settings: Any) -> bool:
    if settings.api_key or os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    with suppress(OSError, netrc.NetrcParseError):
        return urlparse(settings.base_url).netloc in netrc.netrc(os.environ.get("NETRC")).hosts
    return False
