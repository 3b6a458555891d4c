"""A run folder as a whole: build, lock, resume, open, sample, evaluate and export it."""

from typing import TYPE_CHECKING

from lightning_cosmos import _on_first_use

if TYPE_CHECKING:
    from lightning_cosmos.runs.evaluating import evaluate_runs
    from lightning_cosmos.runs.exporting import export_run
    from lightning_cosmos.runs.loading import load_module
    from lightning_cosmos.runs.sample_records import sample_record
    from lightning_cosmos.runs.sampling import sample_run

__all__ = ["evaluate_runs", "export_run", "load_module", "sample_record", "sample_run"]
__getattr__ = _on_first_use(
    evaluate_runs="runs.evaluating",
    export_run="runs.exporting",
    load_module="runs.loading",
    sample_record="runs.sample_records",
    sample_run="runs.sampling",
)
