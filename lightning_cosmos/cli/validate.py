from lightning_cosmos import storage
from lightning_cosmos.checkpoints import find
from lightning_cosmos.errors import log, require
from lightning_cosmos.loggers.rows import EVAL_FILE
from lightning_cosmos.runs.folder import CONFIG_FILE
from lightning_cosmos.runs.wiring import CosmosCLI

_NOTES = (
    f"Validate a run's newest checkpoint, or --ckpt_path, with its averaged weights, and write {EVAL_FILE}. "
    "Use `cosmos validate RUN [options]`, or the options that `cosmos fit` had."
)


def main(argv: list[str]) -> int:
    if argv and not argv[0].startswith("-"):
        run, *rest = argv
        config = storage.join(run, CONFIG_FILE)
        require(
            storage.exists(config), f"{run} has no {CONFIG_FILE}. Give a run folder; a checkpoint goes in --ckpt_path."
        )
        # The stored ckpt_path is where the run started from, and its machines may not be here.
        argv = [f"--config={config}", f"--trainer.default_root_dir={run}", "--ckpt_path=null"]
        argv += ["--trainer.devices=1", "--trainer.num_nodes=1", *rest]
    cli = CosmosCLI(argv, "validate", _NOTES)
    trainer, model = cli.trainer, cli.model
    folders = trainer.checkpoint_folders()
    given = {"ckpt_path": cli.config.ckpt_path} if cli.config.ckpt_path else {}
    has_weights = getattr(model, "pretrained", None) or getattr(model, "init_from", None)
    require(
        given or has_weights or find.list_checkpoints(*folders),
        f"There is no checkpoint in {folders[0]}. Train first, or give --ckpt_path or --model.pretrained.",
    )
    trainer.validate(model, datamodule=cli.datamodule, verbose=False, **given)
    if trainer.is_global_zero:
        log.info(f"Wrote {storage.join(trainer.default_root_dir, EVAL_FILE)}")
    return 0
