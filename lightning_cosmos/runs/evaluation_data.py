"""The data of an evaluation: the first run's, as the user has changed it, cut down to what no run has trained on."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import yaml
from jsonargparse import Namespace
from lightning.pytorch import LightningDataModule

from lightning_cosmos import storage
from lightning_cosmos.data import EpisodeDataModule, FolderDataModule, StreamDataModule
from lightning_cosmos.data.folders.buckets import Bucket
from lightning_cosmos.data.unseen import Unseen
from lightning_cosmos.errors import listed, require
from lightning_cosmos.modules import ActionModule, PolicyModule
from lightning_cosmos.robot import POLICY
from lightning_cosmos.runs.arguments import as_option
from lightning_cosmos.runs.configs import read_config
from lightning_cosmos.runs.contenders import Contender, normalized
from lightning_cosmos.runs.wiring import CosmosCLI

_OF_WHAT_A_POLICY_SEES = ("cameras", "height", "width", "past_frames", "past_states")
_BY_NAME = ("cameras", "state")  # NVIDIA's world models do not mind what these are called
_OF_THE_SIZE = ("data.num_frames", "data.height", "data.width")
_REMEDY = "For scores on unseen data, give a folder of other files: --data.root DIR"


class Options(CosmosCLI):
    """Parses a config, and builds a part of it only when asked."""

    def instantiate_classes(self) -> None:
        self.model = None

    def build(self, part: str, **changes: Any) -> Any:
        config = self.config[part].clone()
        config.init_args.update(Namespace(**changes))
        return self.parser.instantiate_classes(Namespace(**{part: config}))[part]


class EvaluationData:
    def __init__(
        self,
        runs: Sequence[Contender],
        configs: Sequence[str],
        overrides: Mapping[str, Any],
        given: LightningDataModule | None,
    ) -> None:
        self.runs, self.given = [run for run in runs if run.checkpoint], given
        self._with_splits = [run for run in runs if run.checkpoint or run.data_state]  # a robot's exports too
        self.typed = {key.removeprefix("--").replace("init_args.", "") for key in overrides}
        for key in self.typed:
            takes = key.partition(".")[0] in ("data", *(["model"] if configs else []))
            require(takes, f"--{key} cannot change here: evaluate takes --data options, and --model with a --config.")
        first = next((run for run in runs if run.config), None) or next(iter(self.runs or runs), None)
        args = [f"--config={config}" for config in configs] or _data_options(first, self.typed)
        args += [as_option(key.removeprefix("--"), value) for key, value in overrides.items()]
        self.options = Options([*args, "--seed_everything=false", "--log_level=INFO"], "evaluate")
        self.run_folder = self.options.config.trainer.default_root_dir
        self._keeps_split = bool(configs and not self.runs) or "data.val_fraction" in self.typed
        self._lacks_size = not configs and not self.runs
        if given is None and isinstance(self.options.build("data"), FolderDataModule):
            self._choose_folders(self.options.config.data.init_args, first)

    def _choose_folders(self, data: Namespace, first: Contender | None) -> None:
        is_other = "data.root" in self.typed and not (first and normalized(data.root) == first.folders("data.root"))
        if is_other and "data.val_root" not in self.typed and self.runs:
            data.val_root = _val_root_inside(data.root, first)
        is_gone = data.root and "data.root" not in self.typed and not storage.list_names(data.root)
        if "data.val_root" in self.typed and is_gone:
            data.root = None
        if data.cache and "data.cache" not in self.typed:  # the truth is the footage, where there is any
            if "data.val_root" in self.typed or (data.root and not is_gone):
                data.cache = None
            else:
                data.root = data.val_root = None

    def for_model(self, module: Any) -> LightningDataModule:
        if self.given is not None:
            return copy.copy(self.given)  # `settle` changes it, and its trainer would keep the model in memory
        if (
            self._lacks_size and not isinstance(module, ActionModule) and (size := module.release_size())
        ):  # the first model's, for all
            own = dict(zip(("num_frames", "height", "width", "fps"), size, strict=True))
            self.options.config.data.init_args.update(Namespace(**self._untyped(own)))
        self._lacks_size, data = False, self.options.build("data")
        robot = getattr(module, "_robot", None) if isinstance(module, PolicyModule) else None
        if robot is None or not isinstance(data, EpisodeDataModule):
            return data
        own = {name: getattr(robot, name) for name in _OF_WHAT_A_POLICY_SEES}
        return self.options.build("data", **self._untyped(own))  # the steps and their actions stay the same

    def _untyped(self, values: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in values.items() if f"data.{name}" not in self.typed}

    def settle(self, data: Any, seed: int | None) -> list[str]:
        """After its `setup`, choose the samples and their noise. Returns what to tell of that."""
        if not isinstance(data, StreamDataModule):
            return []
        unseen = Unseen(data)
        related = [run for run in self._with_splits if _may_have_read(run, data) or unseen.are_of(run.data_state)]
        if not self._keeps_split and not (related and "data.max_val_files" in self.typed):
            unseen.hold_out_as([run.data_state for run in related])
        data.val_seed = (data.val_seed or 0) if seed is None else seed
        notes = []
        for run in related:
            if unseen.is_apart and _may_have_read(run, data):
                notes.append(f"{run.name} may have trained on these files, as its data holds them. {_REMEDY}")
            elif seen := unseen.trained_on(run.data_state):
                count = f"{len(seen)} of these files ({listed(seen, 3)})"
                notes.append(f"{run.name} did not hold out {count}, so its scores may be too good. {_REMEDY}")
            elif unseen.is_guessed(run.data_state):
                problem = (
                    f"{run.name} does not list its held-out files, and the files or their split have changed since"
                )
                notes.append(f"{problem}, so it may have trained on these. {_REMEDY}")
        return storage.redact(notes)


def place_of(data: Any) -> str:
    if isinstance(data, FolderDataModule):
        return storage.redact(str(data.val_root or data.footage() or data.cache))
    if isinstance(data, EpisodeDataModule):
        return storage.redact(", ".join(data.roots)) or "the built-in robot world"
    return type(data).__name__


def with_overlays_as_options(configs: list[str], overrides: Mapping[str, Any]) -> tuple[list[str], dict[str, Any]]:
    """Configs such as `buckets`, which name neither a model nor a folder, change a run's data and do not replace it."""
    changes: dict[str, Any] = {}
    for config in (yaml.safe_load(read_config(source)[0]) for source in configs):
        data = config.get("data") if isinstance(config, dict) and len(config) == 1 else None
        if not isinstance(data, dict) or data.keys() & {"root", "class_path", "init_args"}:
            return configs, dict(overrides)
        changes |= {f"data.{name}": value for name, value in data.items()}
    return [], changes | dict(overrides)


def _val_root_inside(root: str | None, run: Contender | None) -> str | None:
    """A validation folder that lay inside the run's data has moved with it."""
    roots, val_roots = (run.folders(option) if run else [] for option in ("data.root", "data.val_root"))
    if not (root and roots and val_roots and val_roots[0].startswith(f"{roots[0]}/")):
        return None
    moved = storage.join(root, val_roots[0].removeprefix(f"{roots[0]}/"))
    return moved if storage.list_names(moved) else None


def _may_have_read(run: Contender, data: Any) -> bool:
    """Whether the scored folder lies in the one that the run trained on."""

    def lies_in(folder: str, option: str) -> bool:
        return any(f"{folder}/".startswith(f"{outer}/") for outer in run.folders(option))

    scored = normalized(getattr(data, "val_root", None) or getattr(data, "roots", None) or getattr(data, "root", None))
    return any(lies_in(folder, "data.root") and not lies_in(folder, "data.val_root") for folder in scored)


def _data_options(run: Contender | None, typed: set[str]) -> list[str]:
    """Its config's, or for an export or a checkpoint that has left its run folder, the sizes that it records."""
    if run is None:
        return []
    if run.config:
        return [f"--trainer.default_root_dir={run.folder}", as_option("data", run.config["data"]), *run.moved_data]
    if robot := run.robot:
        own: dict[str, Any] = {
            "chunk_size": robot.chunk_size,
            "state": list(robot.state),
            "actions": robot.action_features or None,
        }
        if run.mode != POLICY or robot.frame_stride > 1 or robot.relative_poses:
            own |= {name: getattr(robot, name) for name in ("cameras", "height", "width", "frame_stride")}
            own |= {"relative_poses": robot.relative_poses} | ({} if robot.statistics else dict.fromkeys(_BY_NAME))
        return [as_option("data", {"class_path": EpisodeDataModule, "init_args": own})]
    state = run.data_state
    sizes = dict(zip(("num_frames", "height", "width"), state.get("clip_size", ()), strict=False))
    sizes |= {name: state[name] for name in ("fps", "text_length") if state.get(name)}
    if (buckets := Bucket.among(state.get("buckets", ()))) and typed.isdisjoint(_OF_THE_SIZE):
        sizes["buckets"] = sorted({f"{each.width}x{each.height}" for each in buckets})
        sizes["bucket_frames"] = sorted({each.frames for each in buckets} - {1}) or [1]
    return [as_option(f"data.{name}", value) for name, value in sizes.items()]
