import re
from argparse import Action, BooleanOptionalAction, Namespace
from typing import Any

from lightning_cosmos import runs
from lightning_cosmos.cli.plain_parser import RUN_OR_MODEL, Once, PlainParser
from lightning_cosmos.errors import InputError, require


class _Then(Action):
    def __call__(self, parser: Any, namespace: Namespace, value: Any, option: str | None = None) -> None:
        require(hasattr(namespace, "prompt"), "--then continues a --prompt. Put that before it.")
        namespace.prompt[-1].append(value)


def _seeds(texts: list[str]) -> list[int]:
    from lightning_cosmos.runs.sample_plan import check_count

    seeds: list[int] = []
    for part in ",".join(texts).split(","):
        match = re.fullmatch(r"\s*([+-]?\d{1,99})(?:-(\d{1,99}))?\s*", part)
        if match is None or int(match[2] or match[1]) < int(match[1]):
            raise InputError(f"--seed has {part!r}. Give whole numbers or rising ranges, as in 1,5-8")
        first, last = int(match[1]), int(match[2] or match[1])
        check_count(len(seeds) + last + 1 - first)
        seeds += range(first, last + 1)
    return seeds


def main(argv: list[str]) -> None:
    parser = PlainParser("sample", "Generate videos or images from text, an image or a video.")
    parser.add_run(RUN_OR_MODEL)
    parser.add_argument("--model", help="which release a base model is, such as Predict2.5-2B/distilled, if unclear")
    parser.add_lora()
    parser.add_argument("--prompt", action="append", type=lambda text: [text], help="a caption; one video for each")
    parser.add_argument("--then", action=_Then, metavar="PROMPT", help="the caption of that video's next chunk")
    parser.add_argument("--prompt_file", action=Once, help="a .txt with a prompt on each line, or a .json list")
    parser.add_argument("--embedding", action=Once, help="a precomputed text embedding, in place of the prompt")
    parser.add_argument("--negative_embedding", action=Once, help="likewise, in place of the negative prompt")
    parser.add_argument("--negative_prompt", action=Once, help="what guidance steers away from, if not the model's own")
    start = parser.add_mutually_exclusive_group()
    start.add_argument("--image", action=Once, help="start from this picture")
    start.add_argument("--video", action=Once, help="continue from the last frames of this clip")
    parser.add_argument("--actions", action=Once, metavar="FILE", help="for a world model: a .npy, .json or .csv")
    parser.add_argument("--episode", action=Once, help="or start it from this held-out episode: a number or a name")
    parser.add_argument("--data.root", dest="data_root", metavar="DIR", help="the episodes, if not the run's own")
    parser.add_argument("--given_frames", type=int, help="how many of those; by default two latent frames' worth")
    parser.add_argument("--frames", type=int, help="of the whole video; beyond --num_frames it rolls on in chunks")
    parser.add_argument("--overlap", type=int, help="the frames that a chunk takes from the last; by default 1")
    parser.add_argument("--out", help="an .mp4, .gif or .png file, or a folder; by default a new name here")
    parser.add_argument("--seed", action="append", help="by default 0. Several, as in 1,5-8, give a video each")
    parser.add_argument("--steps", type=int, help="by default the model's own")
    parser.add_argument("--guidance", type=float, help="0 is none; by default the model's own")
    for name in ("num_frames", "height", "width"):
        parser.add_argument(f"--{name}", type=int, help="of a chunk; by default as in training")
    rate = "playback rate, which Cosmos 3 also follows; by default the training clips', or for Cosmos 3 the --video's"
    parser.add_argument("--fps", type=float, help=rate)
    parser.add_argument("--zoom", type=int, help="write each pixel so many times as large, to see a tiny model's")
    parser.add_argument("--device", help="by default the GPU, if there is one")
    parser.add_argument("--dtype", help="float32, bfloat16, float16 or float8; by default bfloat16 on a GPU only")
    parser.add_argument("--compile", action=BooleanOptionalAction, help="by default only where it repays its time")
    parser.add_argument("--extra_inputs", metavar="FILE", help="a .safetensors file of the model's extra inputs")
    parser.add_argument("--shard", type=int, default=None, help="which share of the videos; by default the rank's")
    parser.add_argument("--num_shards", type=int, default=None, help="of how many; by default torchrun's or srun's")
    together = "so many devices, or all, make each video together"
    parser.add_argument("--context_parallel", type=lambda n: int(n) if n.isdecimal() else n, metavar="N", help=together)
    parser.add_argument("--shard_weights", action=BooleanOptionalAction, help="over those; by default if they must be")
    options = vars(parser.parse_args(argv))
    if "seed" in options:
        options["seed"] = _seeds(options["seed"])
    runs.sample_run(**options)
