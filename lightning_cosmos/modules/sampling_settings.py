"""A model's own sampler, guidance and size: the objective's, or those of the release that it names."""

from typing import Any

from lightning_cosmos.diffusion import EDM, Objective, RectifiedFlow
from lightning_cosmos.diffusion.sampling import AS_PRETRAINED, SampledObjective
from lightning_cosmos.errors import log, require
from lightning_cosmos.modules.text_path import TextPath
from lightning_cosmos.networks import AnimaTextEncoder
from lightning_cosmos.networks.recognition import ANIMA, Release, Size, named_release, recognise, usual_size
from lightning_cosmos.storage.redaction import redact

_USUAL_STEPS = 35
_OF_THE_NETWORK = ("scaling", "sigma_data", "conditional_frame_timestep")  # they decide what its inputs mean


class SamplingSettings(TextPath):
    objective: Objective
    _settled: Objective | None = None

    def _release(self) -> Release | None:
        """The first call writes its name and settings into the objective, where checkpoints record them."""
        objective = self.objective
        if not isinstance(objective, SampledObjective):
            return None
        if self._settled is not objective:
            if objective.sample_as == AS_PRETRAINED:
                objective.sample_as = self._name_of_base()
            if objective.sample_as:
                self._take_settings(objective, named_release(objective.sample_as))
            self._settled = objective
        return named_release(objective.sample_as) if objective.sample_as else None

    def _name_of_base(self) -> str | None:
        release = recognise(self.net, self.pretrained) if self.pretrained else None
        if release and release.family == "Text2Image" and isinstance(self.text_encoder, AnimaTextEncoder):
            release = ANIMA  # its bare network
        if release and not isinstance(self.objective, objective_class(release)):
            log.warning(f"{redact(self.pretrained)} looks like {release.name}, which trains with another objective.")
            return None
        if release and self.global_rank == 0:
            log.info(f"Sampling as {release.name}. If the base is another model, set --model.objective.sample_as.")
        return release.name if release else None

    def _take_settings(self, objective: SampledObjective, release: Release) -> None:
        kind = objective_class(release)
        require(isinstance(objective, kind), f"sample_as {release.name} needs the objective {kind.__name__}. Set that.")
        for name, theirs in release.objective.items():
            if (own := getattr(objective, name)) is None:
                setattr(objective, name, theirs)
            elif name in _OF_THE_NETWORK and own != theirs:
                log.warning(f"model.objective.{name} is {own} here, and {theirs} in {release.name}.")

    def configure_model(self) -> None:
        self._release()
        super().configure_model()

    def sampling_options(self, frames: int | None = None) -> dict[str, Any]:
        """The model's own arguments for `generate`, which `cosmos sample` uses unless it is given others."""
        return {"guidance": self._own_guidance(frames), "steps": self._own_steps(frames)}

    def release_size(self) -> Size | None:
        """The frames, height, width and frame rate of the released model that this one is sampled as."""
        release = self._release()
        return release.size_of(self.pretrained or "") if release else usual_size(self.net)

    def sample_fps(self, fps: float | None = None) -> float:
        """This frame rate, or for None that of the training clips, or else the released model's."""
        usual = None if fps or self.clip_fps else self.release_size()
        return usual.fps if usual else super().sample_fps(fps)

    def check_size(self, frames: int, height: int, width: int) -> None:
        """Refuse a size in pixels that the model cannot take, naming the nearest that it can."""
        if frames > 1 and (release := self._release()):
            remedy = "Set num_frames to 1. To use it for video all the same, set --model.objective.sample_as null."
            require(release.size.frames > 1, f"{release.name} makes images only, not {frames} frames. {remedy}")
        super().check_size(frames, height, width)

    def _own(self, setting: str, frames: int | None = None) -> Any:
        self._release()
        if not isinstance(self.objective, SampledObjective):
            return None
        chosen = getattr(self.objective, setting)
        return self.objective.usual(setting, frames) if chosen is None else chosen

    def _own_guidance(self, frames: int | None = None) -> float:
        own = self._own("guidance", frames)
        return (7.0 if self.tokenizer.spatial > 1 else 1.0) if own is None else own

    def _own_steps(self, frames: int | None = None) -> int:
        return self._own("sampling_steps", frames) or _USUAL_STEPS


def objective_class(release: Release) -> type[EDM | RectifiedFlow]:
    return RectifiedFlow if release.is_flow else EDM
