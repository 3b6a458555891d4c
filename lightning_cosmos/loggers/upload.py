import tempfile
from contextlib import suppress

import yaml

from lightning_cosmos import storage
from lightning_cosmos.errors import require
from lightning_cosmos.loggers.rows import EVAL_FILE, STEP, load_metrics
from lightning_cosmos.loggers.wandb_run import WandbRunLogger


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
