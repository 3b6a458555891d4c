from lightning_cosmos import storage
from lightning_cosmos.checkpoints import find
from lightning_cosmos.data.folders.datamodule import FolderDataModule
from lightning_cosmos.errors import log, require
from lightning_cosmos.runs.wiring import CosmosCLI
from lightning_cosmos.storage.redaction import redact

_NOTES = "Train a model. Running the same command again resumes it. For example: cosmos fit --config quickstart"


def main(argv: list[str]) -> int:
    require(argv, "Say what to train. To try it: cosmos fit --config quickstart")
    cli = CosmosCLI(argv, "fit", _NOTES)
    trainer = cli.trainer
    trainer.fit(cli.model, datamodule=cli.datamodule)
    if not trainer.is_global_zero or trainer.fast_dev_run:  # type: ignore[attr-defined]
        return 0
    root = storage.normalize(trainer.default_root_dir)
    if trainer.has_trained:
        log.info(f"Finished at iteration {trainer.global_step}.")
    places = {"Run folder": root}
    try:
        names = storage.within(10, lambda: storage.list_names(root))
        places |= {
            name.partition(".")[0].title(): f"{root}/{name}" for name in ("metrics.jsonl", "samples") if name in names
        }
        if checkpoints := find.list_checkpoints(trainer.checkpoint_folders()[0]):
            places["Checkpoint"] = checkpoints[0].path
    except Exception as error:  # the run is safe; only this summary is not
        log.debug(f"cannot list the run folder: {error}")
    if isinstance(cli.datamodule, FolderDataModule) and trainer.has_trained and (data := cli.datamodule.footage()):
        places["Data"] = data
    for name, place in places.items():
        log.info(f"  {name + ':':12}{redact(place)}")
    return 0
