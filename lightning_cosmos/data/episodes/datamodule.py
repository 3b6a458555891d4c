import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, get_args

from lightning_cosmos import storage
from lightning_cosmos.data import split
from lightning_cosmos.data.episodes import world
from lightning_cosmos.data.episodes.cache import CachedTasks, EpisodeCache
from lightning_cosmos.data.episodes.clips import ClipSamples, contrasted
from lightning_cosmos.data.episodes.combining import commonest_tasks, open_together, statistics_of
from lightning_cosmos.data.episodes.mixture import Mixture, Pool
from lightning_cosmos.data.episodes.poses import Rotation
from lightning_cosmos.data.episodes.records import Columns, EpisodeDataset
from lightning_cosmos.data.episodes.samples import EpisodeSamples
from lightning_cosmos.data.source import SampleSource
from lightning_cosmos.data.stream import computed_order
from lightning_cosmos.data.stream_module import StreamDataModule
from lightning_cosmos.errors import InputError, printable, require
from lightning_cosmos.robot import ImaginesPictures, LearnsFromClips, Robot

_SKIPPED_SHOWN = 5


class EpisodeDataModule(StreamDataModule):
    """Robot episodes as an endless stream of steps, which resumes exactly on any number of ranks.

    It reads LeRobot v2.0, v2.1 and v3.0, the HDF5 layouts of LIBERO, RoboCasa and ALOHA, and Bridge's layout. For an
    `ActionModule`, a sample is a clip with its cameras tiled into one frame, and the actions between its frames.

    Args:
        root: A dataset's folder or URL, or a list of them.
        chunk_size: Actions that a policy predicts at once, or the frames that a clip has after its first.
        cameras: Their names, in the model's order. By default all that have pictures.
        state: The features that are joined into the state. By default the dataset's usual one.
        actions: Likewise, for the action.
        weights: Each root's share of the demonstration samples. By default its share of the steps.
        rollouts: Datasets of a policy's own attempts, with their outcomes. They teach the future and the value.
        rollout_fraction: The share of samples from rollouts, if there are any: half successes, half failures.
        demonstrations_as_rollouts: Also use the demonstrations as successful rollouts.
        gamma: The value's discount for each step.
        height: Each camera's pictures are stretched to this size. NVIDIA's policies take 224.
        width: See `height`.
        past_frames: Earlier pictures that the policy sees beside the present one.
        past_states: Likewise, states.
        batch_size: Samples of one micro-batch on one rank.
        val_fraction: The share of episodes held out, unless the dataset sets some aside itself.
        max_val_files: The most episodes to hold out of each dataset.
        max_val_samples: The most steps of them that a validation scores.
        cache: Take the tasks' embeddings from the folder that `cosmos prepare` filled.
        cache_frames: Keep the decoded pictures there too, at 3 bytes a pixel.
        num_workers: Loader processes on each rank.
        frame_cache_mb: Each of them keeps the decoded pictures in memory, if all fit in this.
        max_failed_fraction: The run stops when more than this share of the episodes, and more than one, fail.
        seed: Seed of the order, the augmentation and all noise. By default that of `seed_everything`, or 0.
        demo_files: With no `root`, write and use this many episodes of the built-in robot world.
        val_seed: Seed of validation: which episodes a new run holds out, and their noise. By default the noise follows
            `seed`, so runs with different seeds cannot be compared.
        frame_stride: Steps from one frame of a clip to the next. By default 1. All actions in between are kept.
        relative_poses: For clips, take the change of the arm's pose between frames as the action: `euler` as for
            Predict2, `rotation_6d` as for Cosmos 3. The state must be x, y, z, roll, pitch, yaw and gripper, for each
            arm. By default `euler` for Bridge's layout, and else the recorded actions.
    """

    _order = staticmethod(computed_order)  # a table of every step would take gigabytes in each worker
    _noun = "episodes"
    robot: Robot
    has_rollouts: bool

    def __init__(
        self,
        root: list[str] | str | os.PathLike | None = None,
        *,
        chunk_size: int,
        cameras: list[str] | None = None,
        state: list[str] | None = None,
        actions: list[str] | None = None,
        weights: list[float] | None = None,
        rollouts: list[str] | str | os.PathLike | None = None,
        rollout_fraction: float = 0.5,
        demonstrations_as_rollouts: bool = False,
        gamma: float = 0.99,
        height: int = 256,  # as in FolderDataModule, whose defaults a config keeps when it changes the class
        width: int = 256,
        past_frames: int = 0,
        past_states: int = 0,
        batch_size: int = 1,
        val_fraction: float = 0.05,
        max_val_files: int = 64,
        max_val_samples: int = 256,
        cache: str | None = None,
        cache_frames: bool = False,
        num_workers: int = 0,
        frame_cache_mb: int = 256,
        max_failed_fraction: float = 0.1,
        seed: int | None = None,
        demo_files: int = 0,
        val_seed: int | None = None,
        frame_stride: int | None = None,
        relative_poses: Rotation | None = None,
    ) -> None:
        held: dict[str, Any] = {"val_fraction": val_fraction, "max_val_files": max_val_files, "seed": seed}
        held["val_seed"] = val_seed
        super().__init__(
            batch_size=batch_size, num_workers=num_workers, max_failed_fraction=max_failed_fraction, **held
        )
        self._sizes: dict[str, Any] = {"chunk_size": chunk_size, "height": height, "width": width}
        self._sizes["frame_stride"] = 1 if frame_stride is None else frame_stride
        kinds = get_args(Rotation)
        require(relative_poses in (None, *kinds), f"data.relative_poses is {relative_poses}; use {' or '.join(kinds)}.")
        self.relative_poses = relative_poses
        for name, value in {**self._sizes, "max_val_samples": max_val_samples}.items():
            require(value >= 1, f"data.{name} is {value}; use 1 or more.")
        require(min(past_frames, past_states) >= 0, "data.past_frames and data.past_states cannot be negative.")
        require(0 < gamma <= 1, f"data.gamma is {gamma}; use a discount above 0, up to 1.")
        require(0 <= rollout_fraction <= 1, f"data.rollout_fraction is {rollout_fraction}; use a share from 0 to 1.")
        require(cache or not cache_frames, "data.cache_frames needs a place for them: --data.cache DIR")
        self._sizes |= {"past_frames": past_frames, "past_states": past_states}
        self.root, self.roots, self.rollouts = root, _listed(root), _listed(rollouts)
        fit = weights is None or (len(weights) == len(self.roots) and all(0 < w < float("inf") for w in weights))
        require(fit, f"data.weights is {weights}; give a positive number for each of the {len(self.roots)} roots.")
        self.columns = Columns(*(None if names is None else _listed(names) for names in (cameras, state, actions)))
        self.weights, self.rollout_fraction, self.gamma = weights, rollout_fraction, gamma
        self.demonstrations_as_rollouts = demonstrations_as_rollouts
        self.max_val_samples, self.demo_files = max_val_samples, demo_files
        self.cache, self.cache_frames, self.frame_cache_mb = cache, cache_frames, frame_cache_mb
        self._embeddings: Mapping[str, Any] = {}
        self.adapt_to(None)

    def adapt_to(self, module: Any, run_folder: str | None = None) -> None:
        """Make the samples that this module learns from. Under a trainer, there is no need to call it."""
        self._run_folder = run_folder
        self._makes_clips = isinstance(module, LearnsFromClips)
        self._imitates = not self._makes_clips or module.imitates
        self._future_pictures = module.future_pictures if isinstance(module, ImaginesPictures) else True

    @property
    def clip_size(self) -> tuple[int, int, int]:
        return self.robot.clip_size if self._makes_clips else (1, self._sizes["height"], self._sizes["width"])

    def datasets(self, run_folder: str | None = None) -> list[EpisodeDataset]:
        """Index them. The built-in world is first written into the run folder, if it is not there."""
        roots = self.roots
        if self.trainer and self.trainer.lightning_module:
            self.adapt_to(self.trainer.lightning_module)
        if not roots:
            require(self.demo_files, "There is no data. Give a LeRobot dataset or a folder of HDF5: --data.root DIR")
            run_folder = run_folder or (self.trainer.default_root_dir if self.trainer else self._run_folder)
            home = run_folder if run_folder and storage.is_local(run_folder) else storage.cache_dir("demo")
            name, episode_of = ("reach", world.demonstration) if self._imitates else ("play", world.play)
            folder = storage.join(home, f"{name}-{self.demo_files}")
            roots = [world.write_demonstrations(folder, self.demo_files, episode_of)]
        return open_together(roots, self.rollouts, self.columns, needs_actions=not self.relative_poses)

    def prepare_data(self) -> None:
        if self.trainer and self.trainer.world_size > 1:
            with suppress(InputError):  # `setup` raises it on every rank
                self.datasets()  # once a machine, after which its other ranks find the index cached

    def episode_cache(self, module: Any) -> EpisodeCache:
        encoder, size = getattr(module, "text_encoder", None), (self._sizes["height"], self._sizes["width"])
        return EpisodeCache(str(self.cache), size, self.cache_frames, encoder and encoder.fingerprint())

    def open_source(self) -> EpisodeSamples:
        datasets, module = self.datasets(), self.trainer.lightning_module if self.trainer else None
        first = datasets[0]
        robot = Robot(
            cameras=list(first.cameras),
            state=dict(first.state_widths),
            action_width=sum(first.action_widths.values()),
            action_features=list(first.action_widths),
            fps=first.fps,
            tasks=commonest_tasks(datasets),
            statistics=statistics_of(datasets),
            **self._sizes,
        )
        cache = self.episode_cache(module) if self.cache else None
        keeping: dict[str, Any] = {"cache": cache, "memory_bytes": self.frame_cache_mb << 20}
        if self._makes_clips:
            samples: EpisodeSamples = ClipSamples(datasets, robot, self.relative_poses, **keeping)
        else:
            require(
                robot.frame_stride == 1 and not self.relative_poses,
                "data.frame_stride and data.relative_poses are for the clips of an ActionModule. Leave them out.",
            )
            samples = EpisodeSamples(
                datasets, robot, gamma=self.gamma, future_pictures=self._future_pictures, **keeping
            )
        self._samples, self.robot = samples, samples.robot
        self._report(datasets)
        if cache:
            cache.require_complete(samples.recordings, self.robot.cameras)
            self._embeddings = CachedTasks(cache, {e.task for _, e in samples.recordings if cache.text_encoder})
        has_any = self.demonstrations_as_rollouts or any(episode.is_rollout for _, episode in samples.recordings)
        self.has_rollouts = has_any and self.rollout_fraction > 0
        return samples

    def _report(self, datasets: list[EpisodeDataset]) -> None:
        for dataset in datasets:
            notes = [f"skipping {path}: {reason}" for path, reason in dataset.skipped[:_SKIPPED_SHOWN]]
            if (more := len(dataset.skipped) - _SKIPPED_SHOWN) > 0:
                notes.append(f"skipping {more} more; `cosmos check` lists them")
            for note in notes + dataset.warnings:
                self._say(printable(f"{storage.name(dataset.root)}: {note}"), warn=True)
        if len(rates := {dataset.fps for dataset in datasets if dataset.fps}) > 1:
            self._say(
                f"the datasets have {sorted(rates)} steps a second, so their chunks differ in duration.", warn=True
            )
        if self._imitates and all(episode.is_rollout for dataset in datasets for episode in dataset.episodes):
            self._say("there are only rollouts, which teach no actions. Add demonstrations to --data.root.", warn=True)

    def task_embeddings(self) -> Mapping[str, Any]:
        """Those in the cache, each read when it is asked for."""
        return self._embeddings

    def choose_held_out(self, source: SampleSource) -> split.HeldOut:
        aside = [index for index, (_, episode) in enumerate(self._samples.recordings) if episode.is_validation]
        if 0 < len(aside) < len(source):
            return split.choose(source, {"all": aside}, 1, len(aside))
        recordings, everyone = self._samples.recordings, self._members["all"]
        # From each dataset, so that no small one is held out whole.
        members = {str(n): [i for i in everyone if recordings[i][0] is d] for n, d in enumerate(self._samples.datasets)}
        return split.choose(source, members, self.val_fraction, self.max_val_files, self.val_seed)

    def samples_of(self, entries: list[int], training: bool) -> Sequence[Any]:
        recordings = self._samples.recordings

        def pool(members: list[int], share: float, is_rollout: bool) -> Pool:
            return Pool(members, [self._samples.starts(index) for index in members], share, is_rollout)

        shown = [index for index in entries if not recordings[index][1].is_rollout]
        tried = [index for index in entries if recordings[index][1].is_rollout]
        outcomes = [[index for index in tried if recordings[index][1].success == outcome] for outcome in (True, False)]
        outcomes[0] += shown if self.demonstrations_as_rollouts else []
        outcomes = [members for members in outcomes if members]
        fraction = 0 if not outcomes else self.rollout_fraction if shown else 1
        pools = [pool(members, fraction / len(outcomes), True) for members in outcomes]
        groups = [(shown, 1.0)]
        if self.weights:
            weighted = zip(self._samples.datasets, self.weights, strict=False)
            groups = [([i for i in shown if recordings[i][0] is dataset], weight) for dataset, weight in weighted]
        total = sum(weight for members, weight in groups if members)
        pools += [pool(members, (1 - fraction) * weight / total, False) for members, weight in groups if members]
        steps = Mixture(pools)
        if training:
            return steps
        scored = [steps[number] for number in range(min(len(steps), self.max_val_samples))]
        return contrasted(scored, steps) if self._makes_clips else scored

    @property
    def clips(self) -> ClipSamples:
        """After `setup` for a world model."""
        assert isinstance(self._samples, ClipSamples)
        return self._samples

    def long_clip(self, name: str, frames: int) -> dict[str, Any]:
        """The sample of that name as a batch of one, with up to so many frames after its first."""
        return self.clips.long_clip(name, frames)

    def _summary(self) -> str:
        episodes = [self._samples.recordings[index][1] for index in self.train_entries["all"]]
        rollouts, steps = sum(episode.is_rollout for episode in episodes), sum(episode.frames for episode in episodes)
        return f"{len(episodes):,} episodes ({f'{rollouts:,} rollouts, ' * bool(rollouts)}{steps:,} steps)"


def _listed(value: Any) -> list[str]:
    several = [] if value is None else [value] if isinstance(value, str | os.PathLike) else value
    return [os.fspath(item) for item in several]
