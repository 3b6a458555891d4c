"""Callbacks for any Lightning project, on any model."""

from lightning_cosmos.callbacks.checkpointer import Checkpointer
from lightning_cosmos.callbacks.divergence_guard import DivergenceGuard
from lightning_cosmos.callbacks.evaluation import Evaluation
from lightning_cosmos.callbacks.every_n import EveryN
from lightning_cosmos.callbacks.gpu_memory_monitor import GPUMemoryMonitor
from lightning_cosmos.callbacks.grad_clip import GradClip
from lightning_cosmos.callbacks.iter_speed import IterSpeed
from lightning_cosmos.callbacks.job_info import JobInfo
from lightning_cosmos.callbacks.loss_record import LossRecord
from lightning_cosmos.callbacks.memory_snapshot import MemorySnapshot
from lightning_cosmos.callbacks.optimizer_monitor import OptimizerMonitor
from lightning_cosmos.callbacks.parameter_report import ParameterReport
from lightning_cosmos.callbacks.phase_timer import PhaseTimer
from lightning_cosmos.callbacks.power_ema import PowerEMA
from lightning_cosmos.callbacks.progress_bar import StepProgressBar
from lightning_cosmos.callbacks.sample_preview import SamplePreview
from lightning_cosmos.callbacks.straggler_detector import StragglerDetector
from lightning_cosmos.callbacks.torch_profiler import TorchProfiler
from lightning_cosmos.callbacks.validation import Validation
from lightning_cosmos.callbacks.watchdog import Watchdog

__all__ = ["EveryN", "GradClip", "PowerEMA", "Validation", "SamplePreview", "Evaluation"]
__all__ += ["LossRecord", "OptimizerMonitor", "ParameterReport", "JobInfo", "StepProgressBar"]  # records
__all__ += ["IterSpeed", "PhaseTimer", "GPUMemoryMonitor", "MemorySnapshot", "TorchProfiler"]  # speed and memory
__all__ += ["Checkpointer", "DivergenceGuard", "Watchdog", "StragglerDetector"]  # faults
