"""A policy on disk, in NVIDIA's layout: weights, statistics and text embeddings. Our exports add `policy.json`."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from lightning.pytorch.cli import instantiate_class
from torch import Tensor

from lightning_cosmos import storage
from lightning_cosmos.data.episodes.task_embeddings import read_task_embeddings
from lightning_cosmos.errors import InputError, explained, listed, require
from lightning_cosmos.networks import sources, weight_files
from lightning_cosmos.networks.encoders.base import PretrainedEncoder
from lightning_cosmos.robot import Robot
from lightning_cosmos.storage.reading import decode_text, read_whole

STATISTICS_FILE, EMBEDDINGS_FILE, SETTINGS_FILE = "dataset_statistics.json", "t5_embeddings.pkl", "policy.json"
MODEL_FILE = "model.pt"
OWN_FOLDER = "."  # as an encoder's source in an export that holds it, so that the export can be moved
BASE_MODEL = "nvidia/Cosmos-Predict2-2B-Video2World"  # has the released policies' tokenizer and text encoder

_MAX_JSON_BYTES = 16 << 20
_RELEASED_ID = re.compile(r"(nvidia/(Cosmos-Policy-(LIBERO|RoboCasa|ALOHA)-Predict2-2B))(@.+)?")


class Release(NamedTuple):
    """What NVIDIA's files do not record."""

    cameras: list[str]
    chunk_size: int
    execute_steps: int
    sampler_steps: int
    jpeg_quality: int | None


RELEASES = {
    "libero": Release(["wrist_image", "primary_image"], 16, 16, 5, 95),
    "robocasa": Release(["wrist_image", "primary_image", "secondary_image"], 32, 16, 5, 95),
    "aloha": Release(["left_wrist_image", "right_wrist_image", "primary_image"], 50, 50, 10, None),
}


class PolicyFiles(NamedTuple):
    weights: str
    robot: Robot
    embeddings: dict[str, Tensor]
    arguments: dict[str, Any]  # of the module, as config
    module_class: str | None = None
    undescribed: Sequence[str] = ()  # arguments that the checkpoint could not record
    is_nvidias: bool = False
    mode: str | None = None  # of a model that learns from clips
    data_state: Mapping[str, Any] = {}  # which episodes its run held out

    def part(self, name: str) -> Any:
        """That argument as an object, if it is of one of our classes: start weights must not import other code."""
        recipe = self.arguments.get(name) or {}
        if name == "net" and recipe:
            recipe = {**recipe, "init_args": {**recipe["init_args"], "meta_init": True}}
        return instantiate_class((), recipe) if recipe.get("class_path", "").startswith("lightning_cosmos.") else None

    def with_parts(self, given: dict[str, Any]) -> dict[str, Any]:
        """A module's arguments, with the network and the encoders of these files where they name none."""
        parts = {name: self.part(name) for name in ("net", "tokenizer", "text_encoder") if given.get(name) is None}
        for name in ("tokenizer", "text_encoder"):
            if isinstance(encoder := (given | parts)[name], PretrainedEncoder) and encoder.source is None:
                encoder.source = getattr(self.part(name), "source", BASE_MODEL)
        return given | parts

    def has_embeddings_of(self, encoder: Any) -> bool:
        """Whether they are what this encoder would give, wherever it is loaded from."""
        if encoder is None or not (stored := self.arguments.get("text_encoder")):
            return True
        settings = {key: value for key, value in stored["init_args"].items() if key not in ("source", "dtype")}
        return stored["class_path"].endswith(f".{type(encoder).__name__}") and settings.items() <= vars(encoder).items()


def prefix_beside(weights_name: str) -> str:
    """Of the other files' names, so that several policies can share a folder."""
    return "" if weights_name == MODEL_FILE else f"{weights_name.rpartition('.')[0]}_"


def encoders_in(arguments: dict[str, Any]) -> list[dict[str, Any]]:
    """The arguments of those of a module's encoders that are loaded from somewhere."""
    both = ((arguments.get(name) or {}).get("init_args", {}) for name in ("tokenizer", "text_encoder"))
    return [settings for settings in both if settings.get("source")]


def open_policy(source: str) -> PolicyFiles | None:
    """From a folder, its `.pt`, or a released policy's Hugging Face id. None for anything that is no policy."""
    if (match := _RELEASED_ID.fullmatch(source)) and sources.is_hub_id(source):
        names = (f"{match[2]}.pt", *(f"{match[3].lower()}_{name}" for name in (STATISTICS_FILE, EMBEDDINGS_FILE)))
        weights, *others = (f"{match[1]}/{name}{match[4] or ''}" for name in names)
        return _released(match[3].lower(), weights, *(str(sources.locate(file)) for file in others))
    is_file = source.endswith((".pt", ".pth"))
    folder = storage.parent(source) if is_file else storage.normalize(source)
    present = storage.list_names(folder)
    found = []
    for name in [storage.name(source)] if is_file else [name for name in present if name.endswith((".pt", ".pth"))]:
        released = [f"{kind}_" for kind in RELEASES if kind in name.lower() or not is_file]
        prefixes = [prefix for prefix in (prefix_beside(name), *released) if prefix + STATISTICS_FILE in present]
        found += [(name, prefix) for prefix in prefixes[:1]]
    if not found and not is_file and SETTINGS_FILE in present and {"transformer", "config.json"} & set(present):
        found = [("", "")]  # Cosmos 3's weights are the folder itself
    if not found:
        return None
    require(len(found) == 1, f"{source} holds several policies. Name one: {listed([name for name, _ in found])}.")
    ((name, prefix),) = found
    weights, start = storage.join(folder, name) if name else folder, storage.join(folder, prefix)
    if prefix + SETTINGS_FILE not in present:
        problem = f"{source} has no {prefix}{SETTINGS_FILE}, so the order of its frames is unknown"
        require(prefix[:-1] in RELEASES, f"{problem}. Restore it, or export the run again.")
        return _released(prefix[:-1], weights, start + STATISTICS_FILE, start + EMBEDDINGS_FILE)
    with explained(InputError, f"{start}{SETTINGS_FILE} is damaged", "Export the run again."):
        settings = _read_json(start + SETTINGS_FILE)
        weight_files.check_version(settings["format_version"], source)
        robot = Robot(**settings["robot"], statistics=_read_statistics(start + STATISTICS_FILE))
        widths = [len(robot.statistics[key]) for key in ("actions_min", "proprio_min")]
        require(widths == [robot.action_width, robot.state_width], f"{start}{STATISTICS_FILE} is another robot's.")
        embeddings = read_task_embeddings(start + EMBEDDINGS_FILE)
        for encoder in encoders_in(settings["arguments"]):
            encoder["source"] = folder if encoder["source"] == OWN_FOLDER else encoder["source"]
        module = [settings[key] for key in ("arguments", "class_path", "undescribed")]
        files = PolicyFiles(weights, robot, embeddings, *module)
        return files._replace(mode=settings.get("mode"), data_state=settings.get("data", {}))


def _released(kind: str, weights: str, statistics_file: str, embeddings_file: str) -> PolicyFiles:
    settings, statistics = RELEASES[kind]._asdict(), _read_statistics(statistics_file)
    embeddings = read_task_embeddings(embeddings_file)
    robot = Robot(
        cameras=settings.pop("cameras"),
        chunk_size=settings.pop("chunk_size"),
        state={"proprio": len(statistics["proprio_min"])},
        action_features=["actions"],
        action_width=len(statistics["actions_min"]),
        tasks=list(embeddings),
        statistics=statistics,
    )
    for name, part in (("tokenizer", "WanTokenizer"), ("text_encoder", "T5TextEncoder")):
        options = {"source": BASE_MODEL, "dtype": "bfloat16"}
        settings[name] = {"class_path": f"lightning_cosmos.networks.{part}", "init_args": options}
    return PolicyFiles(weights, robot, embeddings, settings, is_nvidias=True)


def _read_json(file: str) -> Any:
    try:
        return json.loads(decode_text(read_whole(file, _MAX_JSON_BYTES), lambda note: None))
    except InputError as error:
        raise InputError(f"{storage.redact(file)}: {error}") from error


def _read_statistics(file: str) -> dict[str, list[float]]:
    remedy = "It needs lists of numbers under actions_min, actions_max, proprio_min and proprio_max."
    with explained(InputError, f"Cannot use {storage.redact(file)}", remedy):
        lists = {key: values for key, values in _read_json(file).items() if isinstance(values, list)}
        statistics = {key: [float(number) for number in values] for key, values in lists.items()}
        for part in ("actions", "proprio"):
            for low, high in zip(statistics[f"{part}_min"], statistics[f"{part}_max"], strict=True):
                if not -math.inf < low <= high < math.inf:
                    raise ValueError(f"{part} range from {low} to {high}")
    return statistics
