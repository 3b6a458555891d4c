from argparse import BooleanOptionalAction

from lightning_cosmos import runs
from lightning_cosmos.cli.plain_parser import Once, PlainParser
from lightning_cosmos.errors import printable


def main(argv: list[str]) -> None:
    parser = PlainParser("sample", "Generate a video or an image from text, an image or a video.")
    parser.add_run()
    parser.add_argument("--prompt", action=Once, help="the caption")
    parser.add_argument("--embedding", action=Once, help="a precomputed text embedding, in place of the prompt")
    parser.add_argument("--negative_embedding", action=Once, help="likewise, in place of the negative prompt")
    parser.add_argument("--negative_prompt", action=Once, help="what guidance steers away from; by default no text")
    start = parser.add_mutually_exclusive_group()
    start.add_argument("--image", action=Once, help="start from this picture")
    start.add_argument("--video", action=Once, help="continue from the last frames of this clip")
    parser.add_argument("--given_frames", type=int, help="how many of those; by default two latent frames' worth")
    parser.add_argument("--out", help="an .mp4, .gif or .png file; by default a new sample-N.mp4 or .png here")
    parser.add_argument("--seed", type=int, help="by default 0")
    parser.add_argument("--steps", type=int, help="by default 35")
    parser.add_argument("--guidance", type=float, help="0 is none; by default 7 for latent models and 1 on pixels")
    for name in ("num_frames", "height", "width"):
        parser.add_argument(f"--{name}", type=int, help="by default as in training")
    parser.add_argument("--fps", type=float, help="playback rate; by default that of the training clips")
    parser.add_argument("--device", help="by default the GPU, if there is one")
    parser.add_argument("--dtype", help="float32, bfloat16, float16 or float8; by default bfloat16 on a GPU only")
    parser.add_argument("--compile", action=BooleanOptionalAction, help="by default only where it repays its time")
    parser.add_argument("--extra_inputs", metavar="FILE", help="a .safetensors file of the model's extra inputs")
    options = vars(parser.parse_args(argv))
    print(printable(f"Wrote {runs.sample_run(**options)}"))
