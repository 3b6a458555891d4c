import itertools
from collections.abc import Sequence
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from lightning_cosmos import robot as keys
from lightning_cosmos.contracts import VIDEO, Batch, derive_seed
from lightning_cosmos.data.episodes.clips import tiled, untiled
from lightning_cosmos.errors import RunError, log, require
from lightning_cosmos.modules.inference import Precision
from lightning_cosmos.modules.policy.layout import POLICY, VALUE_FUNCTION, WORLD_MODEL
from lightning_cosmos.networks.fast.sampling import SamplingPath
from lightning_cosmos.robots.observations import Observation, as_batch, lacks_history

Aggregate = Literal["average", "lcb", "majority_mean"]

_PROMISING = 0.05  # the value above which `majority_mean` counts a success


class Policy:
    """Turns observations into actions. `load_policy` makes one from a run or an export.

    An observation is a dict under the dataset's feature names: a uint8 (H, W, 3) picture of any size for each camera,
    the state, and `task`, which a policy of one task does not need. A policy that trained with past frames or states
    takes them stacked, the oldest first.

    Args:
        module: A trained `PolicyModule`, or a `Cosmos3ActionModule` of the mode `policy`.
        steps: Sampler steps. By default the module's `sampler_steps`.
        execute: Actions of a chunk that a rollout carries out. By default the module's `execute_steps`.
        dtype: The network's precision. By default bfloat16 on a GPU, else float32.
        compile: Compile the network's blocks, which delays the first prediction of each batch size.
    """

    def __init__(
        self,
        module: Any,
        *,
        steps: int | None = None,
        execute: int | None = None,
        dtype: Precision | None = None,
        compile: bool = False,
    ) -> None:
        remedy = "Use `cosmos sample --actions FILE`, or `cosmos rollout POLICY --world_model RUN`"
        require(module.mode in (None, keys.POLICY), f"This model is no policy: its mode is {module.mode}. {remedy}.")
        self.module, self.dtype, self.compile = module, dtype, compile
        self.robot: keys.Robot = module.observed_robot if module.mode else module.robot
        self._path = SamplingPath()
        self.steps = module.sampler_steps if steps is None else steps
        chunk = self.robot.chunk_actions
        self.execute = min(module.execute_steps or chunk, chunk) if execute is None else execute
        require(self.steps >= 1, f"steps is {steps}; use 1 or more.")
        require(1 <= self.execute <= chunk, f"execute is {execute}; use 1 to {chunk}, the length of a chunk.")
        self._has_warned = False

    def predict(self, observation: Observation, *, seed: int = 0, **options: Any) -> dict[str, Any]:
        """One observation's prediction, with the options of `predict_batch`.

        It has `actions`, float32 (chunk, action width) in the dataset's units, and if the policy predicts them `value`
        from 0 to 1, `future_state`, and `future_pictures`, a uint8 (H, W, 3) picture for each camera.
        """
        return self.predict_batch([observation], seed=seed, **options)[0]

    @torch.no_grad()
    def predict_batch(
        self,
        observations: Sequence[Observation],
        *,
        seed: int | Sequence[int] = 0,
        imagine: bool = True,
        candidates: int = 1,
        futures: int = 0,
        values: int = 0,
        aggregate: Aggregate = "average",
        critic: "Policy | None" = None,
    ) -> list[dict[str, Any]]:
        """A prediction for each observation, as it would get alone.

        Args:
            observations: A list of them.
            seed: One for all, or one for each. Candidate i has the noise of that seed plus i.
            imagine: Decode the future pictures. Acting is faster without.
            candidates: Draw so many chunks, and return the one of the highest value, with all `candidate_values`.
            futures: For each chunk, draw its future again so many times.
            values: For each future, draw its value again so many times.
            aggregate: Of a chunk's values: their `average`, `lcb` (mean minus standard deviation), or `majority_mean`
                (the mean of those above 0.05 if at least half are, else 0).
            critic: Another policy of the same robot, which draws those futures and values.
        """
        judge, module = critic or self, self.module
        require(
            candidates >= 1 and min(futures, values) >= 0, "Use 1 or more candidates, 0 or more futures and values."
        )
        require(aggregate in get_args(Aggregate), f"aggregate is {aggregate!r}; use {', '.join(get_args(Aggregate))}.")
        plans = candidates > 1 or futures or values or critic
        has_value = not module.mode and not judge.module.mode and judge.module.value
        require(not plans or has_value, "Planning needs a policy that was trained with `value`.")
        if plans and judge.module.acts_only:  # each part is good only in its own kind of sample
            futures, values = futures or 1, values or 1
        batch, count = self._batch(observations), len(observations)
        firsts: Any = seed if hasattr(seed, "__len__") else [seed] * count
        require(len(firsts) == count, f"There are {len(firsts)} seeds for {count} observations.")
        seeds = [int(first) + i for first in firsts for i in range(candidates)]
        if module.mode:
            return self._with_clips(batch, seeds, imagine)
        frames, imagine = module.frames, imagine and module.future_pictures and not module.acts_only

        observed, plain = module.observed(batch, imagine)
        latents = self._sampled(_repeated(observed, candidates), batch, POLICY, seeds)
        outputs = {"actions": frames.vector(latents, "action")}
        if futures or values or critic:
            drawn = judge._values(self, observations, batch, outputs["actions"], latents, seeds, futures, values)
            outputs["value"] = aggregated(drawn, aggregate)
        elif module.value and not module.acts_only:
            outputs["value"] = frames.vector(latents, "value").flatten()
        if frames.places("future_proprio") and not module.acts_only:
            outputs["future_state"] = frames.vector(latents, "future_proprio")[:, 0]
        _require_finite(*outputs.values())

        if candidates > 1:
            scores = outputs["value"].view(-1, candidates)
            best = scores.argmax(1) + candidates * torch.arange(len(scores), device=scores.device)
            latents, outputs = latents[best], {name: rows[best] for name, rows in outputs.items()}
            outputs["candidate_values"] = scores
        arrays: dict[str, Any] = {name: rows.cpu().numpy() for name, rows in outputs.items()}
        arrays |= {"value": arrays["value"].tolist()} if "value" in arrays else {}
        if imagine:
            pictures = frames.decoded(latents, plain, "future_picture").permute(0, 2, 3, 4, 1).contiguous().cpu()
            arrays["future_pictures"] = [dict(zip(self.robot.cameras, row, strict=True)) for row in pictures.numpy()]
        return [{name: rows[row] for name, rows in arrays.items()} for row in range(len(observations))]

    def _with_clips(self, batch: Batch, seeds: Sequence[int], imagine: bool) -> list[dict[str, Any]]:
        """Cosmos 3 sees the cameras tiled, and imagines every frame of the chunk."""
        frame = torch.from_numpy(tiled(list(batch[VIDEO].cpu().numpy().transpose(2, 0, 1, 3, 4)), self.robot))
        seen = {**batch, VIDEO: frame[:, :, None].to(self.module.device)}
        with self.module.inference(self.dtype, self.compile, path=self._path):
            actions, clips = self.module.act(seen, seeds, self.steps, imagine)
        _require_finite(actions)
        pictures = [{"future_pictures": untiled(c[:, -1].cpu().numpy(), self.robot)} for c in clips] if imagine else []
        rows: Any = itertools.zip_longest(actions.float().cpu().numpy(), pictures, fillvalue={})
        return [{"actions": chunk, **more} for chunk, more in rows]

    def _batch(self, observations: Sequence[Observation]) -> Batch:
        batch = as_batch(observations, self.robot, self.module.jpeg_quality)
        for name in self.module.extra_inputs:
            require(all(name in each for each in observations), f"The observation lacks {name}, an extra input.")
            batch[name] = torch.stack([torch.as_tensor(each[name], dtype=torch.float32) for each in observations])
        if not self._has_warned and lacks_history(observations[0], self.robot):
            self._has_warned = True
            log.warning("this policy also takes past steps. Without them it acts as if the robot stood still.")
        return {key: rows.to(self.module.device) if isinstance(rows, Tensor) else rows for key, rows in batch.items()}

    def _sampled(self, latents: Tensor, batch: Batch, kind: int, seeds: Sequence[int]) -> Tensor:
        """`latents` may have several rows for each of the batch's."""
        conditions = {key: _repeated(rows, len(latents) // len(rows)) for key, rows in batch.items() if key != "video"}
        with self.module.inference(self.dtype, self.compile, path=self._path):
            return self.module.generate_latents(
                self.module.inputs_for(latents, conditions, kind), self.steps, seed=seeds
            )

    def _values(
        self,
        actor: "Policy",
        observations: Sequence[Observation],
        batch: Batch,
        chunks: Tensor,
        latents: Tensor,
        seeds: list[int],
        futures: int,
        values: int,
    ) -> Tensor:
        """(chunks, draws). The chunks come in the dataset's units, as a critic may have other statistics."""
        frames = self.module.frames
        if actor is not self:
            changes = actor.robot.differences(self.robot)
            require(not changes, f"The critic is another robot's: {'; '.join(changes)}.")
            batch, futures = self._batch(observations), futures or 1
            latents = _repeated(self.module.observed(batch, False)[0], len(chunks) // len(observations))
        latents = frames.inject(latents.clone(), {"actions": chunks.to(latents.device)})
        for kind, count in ((WORLD_MODEL, futures), (VALUE_FUNCTION, values)):
            if count:
                seeds = [derive_seed(seed, kind, draw) for seed in seeds for draw in range(count)]
                latents = self._sampled(_repeated(latents, count), batch, kind, seeds)
        return frames.vector(latents, "value").view(len(chunks), -1).to(chunks.device)


def aggregated(values_ND: Tensor, aggregate: Aggregate) -> Tensor:
    if aggregate == "majority_mean":
        counts = (promising := values_ND > _PROMISING).sum(1)
        return (values_ND * promising).sum(1) / counts.clamp(min=1) * (2 * counts >= values_ND.shape[1])
    return values_ND.mean(1) - (values_ND.std(1, correction=0) if aggregate == "lcb" else 0)


def _require_finite(*outputs: Tensor) -> None:
    if not all(output.isfinite().all() for output in outputs):
        raise RunError("The policy predicted NaN or infinity. Check the state's units, or try dtype float32.")


def _repeated(rows: Any, times: int) -> Any:
    return rows.repeat_interleave(times, 0) if isinstance(rows, Tensor) else [row for row in rows for _ in range(times)]
