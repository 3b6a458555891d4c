from collections.abc import Sequence

from lightning_cosmos.runs.dry_run.cards import GIB, Card, chosen_card
from lightning_cosmos.runs.dry_run.estimates import Memory, memory, seconds
from lightning_cosmos.runs.dry_run.job import Job, read_job
from lightning_cosmos.runs.dry_run.remedies import remedies


def dry_run(args: Sequence[str], gpus: int | None = None, gpu: str | None = None) -> str:
    """The report of `cosmos fit --dry-run` with these options."""
    card, job = chosen_card(gpu), read_job(args, gpus)
    needed, whole = memory(job, card), job.weights.whole
    lines = [
        f"Estimate for {job.gpus} x {card.name}{_layout(job)}",
        f"{whole.all:,} parameters, {whole.trained:,} trained; {job.tokens:,} tokens a sample; "
        f"a global batch of {job.samples}",
        "",
        *(f"  {name:16}{size / GIB:8.2f} GiB" for name, size in needed.parts.items()),
        f"Memory: {needed.total / GIB:.1f} GiB a GPU, of {card.usable / GIB:.1f} usable.{_recomputation(job, needed)}",
        f"Time: {_time(job, card, needed)}",
        "",
    ]
    if needed.total <= card.usable:
        return "\n".join([*lines, "It fits."])
    lines.append("It does not fit.")
    for changed, options in (found := remedies(job, card)):
        how = f" on {changed.gpus} GPUs" * (changed.gpus != job.gpus) + f" with {options}" * bool(options)
        batch = f", and a global batch of {changed.samples}" * (changed.samples != job.samples)
        lines.append(f"It would fit{how}")
        lines.append(f"  ({memory(changed, card).total / GIB:.1f} GiB a GPU{batch})")
    return "\n".join(lines if found else [*lines, "Use fewer or smaller frames, or a larger card."])


def _layout(job: Job) -> str:
    sharded = f", weights sharded over {job.shards}" * (job.shards > 1)
    return sharded + f", each sample split over {job.context}" * (job.context > 1)


def _recomputation(job: Job, needed: Memory) -> str:
    if job.recompute != "auto":
        return ""
    wholly, partly = needed.modes.count(True), needed.modes.count("selective")
    return f" Of {job.blocks} blocks, {wholly} are recomputed wholly and {partly} without their self-attention."


def _time(job: Job, card: Card, needed: Memory) -> str:
    if (time := seconds(job, card, needed.modes)) is None:
        return "not estimated; that needs mixed precision and a known --gpu."
    transfers = f", {1 - time.computing / time.total:.0%} of it in transfers" * (job.gpus > 1)
    lacking = ["encoding"] * bool(job.running_encoder_bytes)
    lacking += ["the cost of running uncompiled"] * (not job.compiles)
    return f"{time.total:.3g} s a step{transfers}" + f", plus {' and '.join(lacking)}" * bool(lacking) + "."
