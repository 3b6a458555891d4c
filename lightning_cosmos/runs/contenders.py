"""The models of an evaluation: runs, single checkpoints, released weights, and what a run started from."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from lightning_cosmos import contracts, storage
from lightning_cosmos.checkpoints.find import FOLDER
from lightning_cosmos.checkpoints.format import EMA_KEY
from lightning_cosmos.checkpoints.io import VerifiedCheckpointIO
from lightning_cosmos.checkpoints.ranks import Ranks
from lightning_cosmos.errors import require
from lightning_cosmos.modules import DiffusionModule
from lightning_cosmos.modules.actions.bridge import released_robot
from lightning_cosmos.modules.base import CLASS_KEY, UNDESCRIBED_KEY
from lightning_cosmos.modules.policy.description import POLICY_KEY, mode_of
from lightning_cosmos.modules.policy.files import open_policy
from lightning_cosmos.modules.released import require_encoders
from lightning_cosmos.modules.start_weights import SOURCE_KEY
from lightning_cosmos.networks.sources import portable
from lightning_cosmos.robot import FORWARD_DYNAMICS, POLICY, Robot
from lightning_cosmos.runs import loading
from lightning_cosmos.runs.arguments import start_folder, with_checked_configs
from lightning_cosmos.runs.folder import CONFIG_FILE, flatten, stored_config
from lightning_cosmos.runs.policy_exports import module_from_files

_OF_THE_PLACE = ("trainer.default_root_dir", "checkpoint.dirpath", "wandb.")  # they differ between any two runs


@dataclass
class Contender:
    name: str
    open: Callable[[], DiffusionModule]  # each is opened when its turn comes, so only one takes memory
    mode: str | None  # what it does with a robot's actions; None for a video model
    weights: str  # ema, plain or base
    path: str | None = None
    robot: Robot | None = None
    checkpoint: dict[str, Any] = field(default_factory=dict)
    folder: str | None = None  # of its run, if that has a config
    config: dict[str, Any] = field(default_factory=dict)
    moved_data: list[str] = field(default_factory=list)  # options that say where the config's data is, seen from here
    data_state: Mapping[str, Any] = field(default_factory=dict)

    def folders(self, option: str) -> list[str]:
        """Those of `data.root` or `data.val_root`."""
        moved = dict(each.removeprefix("--").split("=", 1) for each in self.moved_data)
        return normalized(moved.get(option) or flatten(self.config).get(option))

    def located(self, path: str | None) -> str | None:
        """A path of its config, as seen from here."""
        home = start_folder(self.folder, flatten(self.config)) if self.folder else None
        return found if path and home and os.path.exists(found := os.path.join(home, path)) else path

    def about(self) -> dict[str, Any]:
        own = {"run": self.name, "checkpoint": self.path, "weights": self.weights}
        return storage.redact(own) | {"iteration": self.checkpoint.get("global_step")}


def normalized(folders: Any) -> list[str]:
    several = [] if folders is None else folders if isinstance(folders, list) else [folders]
    return [os.path.realpath(each) if storage.is_local(each) else each for each in map(storage.normalize, several)]


def contenders(places: Sequence[storage.Location], ema: bool, pretrained: storage.Location | None) -> list[Contender]:
    """Weights that one of the runs started from take that run's settings, which makes their losses comparable."""
    found = [_contender(os.fspath(place), ema, pretrained) for place in places]
    tuned = [run for run in found if not flatten(run.config).get("model.init_from")]
    bases = {run.checkpoint[SOURCE_KEY]: run for run in reversed(tuned) if run.checkpoint.get(SOURCE_KEY)}
    found = [base_of(bases[key], pretrained) if (key := portable(each.name)) in bases else each for each in found]
    for each in found:
        if each.path is None and not open_policy(each.name):  # weights alone; now, and not at this one's turn
            require_encoders(each.name, pretrained)
    return found


def _contender(source: str, ema: bool, pretrained: storage.Location | None) -> Contender:
    if FOLDER not in storage.list_names(source) and (files := open_policy(source)):
        opened = partial(module_from_files, source, files, pretrained, {})
        return Contender(source, opened, files.mode or POLICY, "plain", robot=files.robot, data_state=files.data_state)
    if loading.is_a_model(source):
        opened, robot = partial(loading.model_from, source, ema, pretrained), released_robot(source)
        return Contender(source, opened, FORWARD_DYNAMICS if robot else None, "plain", robot=robot)
    reader = VerifiedCheckpointIO()
    elsewhere = flatten(_config_in(source)).get("checkpoint.dirpath")
    checkpoint = reader.open(elsewhere or source, Ranks(alone=True))
    loading.base_source(checkpoint, pretrained)  # a base that is gone is refused now, and not at this one's turn
    is_averaged = ema and EMA_KEY in checkpoint
    opened = partial(_trained, checkpoint, is_averaged, pretrained)
    found = Contender(source, opened, mode_of(checkpoint), "ema" if is_averaged else "plain", reader.loaded)
    found.checkpoint, inside = checkpoint, storage.parent(str(reader.loaded))
    found.data_state = contracts.trained_on(checkpoint)
    found.robot = Robot(**checkpoint[POLICY_KEY]["robot"]) if found.mode else None
    homes = [storage.normalize(source)] + ([storage.parent(inside)] if storage.name(inside) == FOLDER else [])
    for home in homes:
        if config := _config_in(home):
            found.folder, found.config = home, config
            found.moved_data = with_checked_configs([f"--config={storage.join(home, CONFIG_FILE)}"])[2:]
            break
    return found


def _config_in(folder: str) -> dict[str, Any]:
    config = (CONFIG_FILE in storage.list_names(folder) and stored_config(folder)) or {}
    return config if config.keys() >= {"model", "data"} else {}  # another project's means nothing here


def _trained(checkpoint: dict[str, Any], ema: bool, pretrained: storage.Location | None) -> DiffusionModule:
    return loading.module_from(dict(checkpoint), ema, pretrained)  # a copy, as loading adds the base's weights to it


def base_of(run: Contender, moved_to: storage.Location | None) -> Contender:
    """The run's model as it was before its first step."""
    require(run.checkpoint, f"{run.name} is no run or checkpoint, so its base is not known. Name the base itself.")
    checkpoint, options = run.checkpoint, flatten(run.config)
    source = checkpoint.get(SOURCE_KEY) or options.get("model.pretrained")
    source = os.fspath(moved_to) if moved_to and source else source
    start = {"pretrained": source, "init_from": run.located(options.get("model.init_from"))}
    problem = f"{run.name} records no `pretrained` or `init_from`, so it has no base"
    require(any(start.values()), f"{problem}. Leave out --base, and name an early checkpoint in its place.")
    stored = checkpoint["hyper_parameters"].items()
    arguments = {
        name: value for name, value in stored if not name.startswith("_") and name not in loading.TRAINING_ONLY
    }
    arguments |= start | {"init_from_ema": bool(options.get("model.init_from_ema"))}
    loading.move_encoders(arguments, checkpoint, moved_to)
    kind = loading.stored_class(checkpoint.get(CLASS_KEY), loading.usual_class(checkpoint))
    lost = checkpoint.get(UNDESCRIBED_KEY, ())
    opened = partial(loading.rebuilt, kind, arguments, lost, {}, is_stand_in=not checkpoint.get(CLASS_KEY))
    return untrained(start["init_from"] or start["pretrained"], opened, run.mode)


def untrained(source: Any, opened: Callable[[], Any], mode: str | None) -> Contender:
    return Contender(f"base ({source})", opened, mode, "base", str(source))


def differing_options(contenders: Sequence[Contender]) -> list[dict[str, Any]]:
    """For each, its values of the options in which the runs differ."""
    configs = [flatten(each.config) for each in contenders]
    known = [config for config in configs if config]
    keys = dict.fromkeys(key for config in known for key in config if not key.startswith(_OF_THE_PLACE))
    differing = [key for key in keys if any(config.get(key) != known[0].get(key) for config in known)]
    return [{key: config.get(key) for key in differing if config} for config in configs]
