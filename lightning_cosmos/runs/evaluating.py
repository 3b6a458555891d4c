"""`cosmos evaluate`: several models on the same held-out samples and noise."""

import gc
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor

from lightning_cosmos import contracts, storage
from lightning_cosmos.callbacks import Evaluation
from lightning_cosmos.diffusion.conditioning import CONDITION_DRAWS
from lightning_cosmos.errors import RunError, brief, explained, log, printable, require
from lightning_cosmos.evaluation.comparison import Entry, compare
from lightning_cosmos.evaluation.features import DINOV2
from lightning_cosmos.evaluation.keys import LEVELS
from lightning_cosmos.evaluation.page import page
from lightning_cosmos.evaluation.scorecard import Scorecard
from lightning_cosmos.evaluation.tables import MAX_MODELS
from lightning_cosmos.robot import FORWARD_DYNAMICS, INVERSE_DYNAMICS, POLICY
from lightning_cosmos.runs.contenders import Contender, base_of, contenders, differing_options, untrained
from lightning_cosmos.runs.evaluation_data import EvaluationData, place_of, with_overlays_as_options
from lightning_cosmos.runs.folder import flatten
from lightning_cosmos.runs.loading import usable_device

_USUAL_LEVELS = 4
_KINDS = {
    None: "video models",
    POLICY: "policies",
    FORWARD_DYNAMICS: "world models",
    INVERSE_DYNAMICS: "inverse models",
}
_OTHER_LOSS = (
    "The validation losses cannot all be compared, as the objective, its noise levels, the tokenizer, the conditioning "
    "or a policy's normalisation differs. The other scores can."
)


def evaluate_runs(
    *runs: storage.Location,
    base: bool = False,
    config: storage.Location | Sequence[str] = (),
    overrides: Mapping[str, Any] | None = None,
    data: LightningDataModule | None = None,
    out: storage.Location | None = None,
    samples: int = 16,
    given_frames: int = 1,
    steps: int | None = None,
    guidance: float | None = None,
    noise_levels: int | None = None,
    seed: int | None = None,
    features: str | None = DINOV2,
    ema: bool = True,
    pretrained: storage.Location | None = None,
    device: str | None = None,
    dtype: Literal["float32", "bfloat16"] | None = None,
    rollout_frames: int | None = None,
) -> list[dict[str, Any]]:
    """`cosmos evaluate`: score models on the same held-out samples and noise. Returns the scores of each, as a dict.

    Args:
        runs: Run folders, checkpoints, exports or released models. The first run's data is used.
        base: Also score the model that the first run started from. It comes first in the results.
        config: Take the data from these configs instead. With `base` or with no runs, their model is the base.
        overrides: Values by the names of their command-line options, such as `{"data.root": "clips"}`.
        data: A data module to use instead, for a run that no config describes.
        out: An `.html` file for the page. By default there is none.
        samples: How many clips to generate; images make up the number. A policy acts on every validation sample.
        given_frames: The frames of each clip that the models are shown.
        steps: Sampler steps. By default each model's own.
        guidance: 0 is none. By default each model's own.
        noise_levels: How many to score the loss at. By default the first model's `val_noise_levels`, or 4.
        seed: Of the clips' windows and all noise. By default the data's `val_seed`, or 0.
        features: The DINOv2 model for the feature distances, as a Hugging Face id or a folder. None leaves them out.
        ema: Use the EMA weights of the runs that have them.
        pretrained: Where the base model and its encoders are now, if they have moved.
        device: By default the GPU, if there is one.
        dtype: The networks' precision. By default bfloat16 on a GPU, else float32.
        rollout_frames: The frames that a world model predicts from one frame and the true actions. By default 32.

    Example::

        before, after = evaluate_runs("runs/mine", base=True, out="mine.html")
        print(after["val_loss"], after["against"][0]["val_loss"]["verdict"])
    """
    configs = [os.fspath(config)] if isinstance(config, str | os.PathLike) else list(config)
    require(runs or configs, "Say what to evaluate: runs or checkpoints, or a --config for its base model.")
    if runs:
        configs, overrides = with_overlays_as_options(configs, overrides or {})
    require(len(runs) + base <= MAX_MODELS, f"That is more than the limit of {MAX_MODELS} models. Compare fewer.")
    require(not out or os.fspath(out).lower().endswith((".html", ".htm")), f"--out is {out}; end it in .html.")
    require(dtype in (None, "float32", "bfloat16"), f"dtype is {dtype!r}; use float32 or bfloat16.")
    levels = _USUAL_LEVELS if noise_levels is None else noise_levels
    sampling: dict[str, Any] = {"samples": samples, "given_frames": given_frames, "steps": steps, "guidance": guidance}
    judge = _Judge(**sampling, features=features, noise_levels=levels, rollout_frames=rollout_frames)
    place = usable_device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    with only_new_warnings(), isolate_rng():
        models = contenders(runs, ema, pretrained)
        judge.data, judge.seed = EvaluationData(models, configs, overrides or {}, data), seed
        if base or not models:
            models.insert(0, _base_in(judge.data) if configs else base_of((judge.data.runs or models)[0], pretrained))
        kinds = list(dict.fromkeys(_KINDS[each.mode] for each in models))
        require(len(kinds) == 1, f"{' and '.join(sorted(kinds)).capitalize()} cannot be compared.")
        if out:
            with explained(RunError, f"Cannot write {storage.redact(os.fspath(out))}", "Choose another --out."):
                _try_writing(out)
        entries = []
        for model, options in zip(models, differing_options(models), strict=True):
            log.info(f"Evaluating {printable(model.about()['run'])}", extra={"is_progress": True})
            noise_levels = judge.score(model, noise_levels, place, dtype)
            about = model.about() | {"data": judge.place, "options": options}
            entries.append(Entry(about, judge.card, judge.loss_kind))
            gc.collect()  # a trainer and its module refer to each other, and the next model needs their memory
    if len(judge.loss_prints) > 1:
        entries[0].card.notes.append(_OTHER_LOSS)
    results = compare(entries)
    if out:
        _write(out, results, [entry.card for entry in entries])
    return results


def _base_in(data: EvaluationData) -> Contender:
    options = flatten(data.options.plain_config)
    source = options.get("model.init_from") or options.get("model.pretrained")
    require(
        source, "This config starts from random weights, so it has no base. Name a run, or give --model.pretrained."
    )
    fast = {"compile": False, "fp8": False}
    of_clips = options.get("model.mode", FORWARD_DYNAMICS) if "model.use_tasks" in options else None
    mode = POLICY if "model.future_state" in options else of_clips
    return untrained(source, lambda: data.options.build("model", **fast), mode)


def _try_writing(out: storage.Location) -> None:
    """Now, rather than after an hour of sampling."""
    storage.write_bytes(probe := f"{os.fspath(out)}.{os.getpid()}{storage.PARTIAL_SUFFIX}", b"")
    storage.remove(probe)


def _write(out: storage.Location, results: list[dict[str, Any]], cards: list[Scorecard]) -> None:
    contents, name = page(results, cards), storage.redact(os.fspath(out))
    try:
        storage.write_bytes(out, contents)
        log.info(f"Wrote {name}")
    except Exception as error:  # the scores are still good, and stores raise any type
        results[0]["notes"].append(f"There is no page: {name} could not be written ({brief(error)}).")


class _Judge(Evaluation):
    """The training callback, which here keeps each model's scorecard and does not log it."""

    data: EvaluationData
    seed: int | None
    place: str
    card: Scorecard
    loss_kind: int

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.loss_prints: list[Tensor] = []

    def score(self, model: Contender, levels: int | None, device: torch.device, dtype: Any) -> int:
        """Returns the number of noise levels."""
        module = model.open()
        levels = module.val_noise_levels = levels or module.val_noise_levels or _USUAL_LEVELS
        dtype = dtype or ("bfloat16" if device.type == "cuda" else "float32")
        module.configure_model()
        module.round_for_sampling(device, dtype)
        trainer = Trainer(
            accelerator=device.type,
            devices=[device.index or 0] if device.type == "cuda" else 1,
            precision="bf16-mixed" if dtype == "bfloat16" else "32-true",
            default_root_dir=self.data.run_folder,
            callbacks=[self],
            plugins=[LightningEnvironment()],  # one process, inside a cluster's job too
            inference_mode=False,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        self.card = Scorecard()
        trainer.validate(module, datamodule=self.data.for_model(module), verbose=False)
        require(self.card.samples, f"There is nothing to score in {self.place}. Raise --data.max_val_files.")
        del self.log, self.log_dict  # type: ignore[attr-defined]  # Lightning lends them, and they keep the module alive
        return levels

    def setup(self, trainer: Any, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._notes, self.place = self.data.settle(trainer.datamodule, self.seed), place_of(trainer.datamodule)

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if batch_idx or dataloader_idx:
            return
        with trainer.precision_plugin.forward_context():
            own = _loss_print(pl_module, batch)
        alike = [each.shape == own.shape and each.allclose(own, 1e-3, 0, True) for each in self.loss_prints]
        self.loss_kind = [*alike, True].index(True)
        self.loss_prints += [] if any(alike) else [own]

    def publish(self, trainer: Trainer, card: Scorecard) -> None:
        self.card = card
        card.notes += self._notes


def _loss_print(module: Any, batch: contracts.Batch) -> Tensor:
    """Numbers that two modules share only if their losses measure the same thing, whatever their weights.

    They are the loss of a network that merely echoes its input, the noise levels, and the frames that may be given.
    """

    def echo(net: Any, inputs: tuple[Tensor, ...], output: Any) -> Any:
        if isinstance(output, tuple):  # the video's and the actions'
            return tuple(echo(net, inputs, each) for each in output)
        return inputs[0] / 2 if inputs and inputs[0].shape == output.shape else torch.zeros_like(output)

    with module.net.register_forward_hook(echo):
        outputs = module.loss(batch)
    levels = outputs.get(LEVELS, ()) if isinstance(outputs, Mapping) else ()
    draws = torch.randn(256, CONDITION_DRAWS, generator=torch.Generator().manual_seed(0))
    given = module.conditioning.given_frames(draws, 8).sum(0)
    return torch.tensor([float(each) for each in (contracts.step_loss(outputs) or 0, *levels, *given)])


@contextmanager
def only_new_warnings() -> Iterator[None]:
    """Each model's turn opens the data again, which would repeat what it says, and speak of training."""
    said: set[str] = set()

    def passes(record: logging.LogRecord) -> bool:
        is_new = record.getMessage() not in said
        said.add(record.getMessage())
        return (is_new and record.levelno >= logging.WARNING) or hasattr(record, "is_progress")

    log.addFilter(passes)
    try:
        yield
    finally:
        log.removeFilter(passes)
