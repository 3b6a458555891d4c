"""The episodes that a world model has not trained on, to start it from."""

from typing import Any, NamedTuple

from lightning_cosmos import storage
from lightning_cosmos.data import EpisodeDataModule
from lightning_cosmos.data.episodes.clips import ClipSamples
from lightning_cosmos.errors import InputError, listed, log, printable, require
from lightning_cosmos.modules import ActionModule
from lightning_cosmos.runs.contenders import Contender
from lightning_cosmos.runs.evaluating import only_new_warnings
from lightning_cosmos.runs.evaluation_data import EvaluationData


class HeldOutEpisodes(NamedTuple):
    clips: ClipSamples
    indices: list[int]

    def find(self, episode: int | str) -> int:
        """By its name, or by its place among the held-out ones."""
        names = self.clips.numbers
        if episode in names:
            if names[str(episode)] not in self.indices:
                log.warning(f"{episode} is not held out, so the model may have trained on it.")
            return names[str(episode)]
        if str(episode).isdecimal() and int(episode) < len(self.indices):
            return self.indices[int(episode)]
        choices = f"0 to {len(self.indices) - 1}, or a name: {listed([self.clips.name(i) for i in self.indices], 4)}"
        raise InputError(printable(f"There is no held-out episode {episode}. Use {choices}."))


def held_out_episodes(run: Contender, module: ActionModule, data_root: storage.Location | None) -> HeldOutEpisodes:
    """Those that `cosmos evaluate` would score."""
    require(data_root or run.config, f"{storage.redact(run.name)} does not say where its data is. Add --data.root DIR")
    with only_new_warnings():
        chosen = EvaluationData([run], [], {"data.root": data_root} if data_root else {}, None)
        data: Any = chosen.for_model(module)
        require(isinstance(data, EpisodeDataModule), "This run has no episodes to start from. Give an --image.")
        data.cache, data.frame_cache_mb = None, 0
        data.adapt_to(module, chosen.run_folder)
        data.setup()
        for note in chosen.settle(data, None):
            log.warning(note)
    robot = module.robot
    changes = robot.differences(data.robot) if robot.statistics else []
    require(not changes, f"This data is not of the world model's robot: {'; '.join(changes)}.")
    if not robot.statistics:  # NVIDIA's take any names
        fits = (data.robot.action_width, len(data.robot.cameras)) == (robot.action_width, len(robot.cameras))
        require(fits, "This world model is of one arm and one camera, and this data has more.")
    return HeldOutEpisodes(data.clips, sorted(data.val_entries["all"]))
