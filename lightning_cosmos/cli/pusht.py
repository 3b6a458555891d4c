from lightning_cosmos.cli.plain_parser import PlainParser
from lightning_cosmos.errors import printable
from lightning_cosmos.robots.pusht import build_pusht


def main(argv: list[str]) -> None:
    parser = PlainParser("pusht", "Draw PushT's demonstrations as a LeRobot dataset, for `cosmos fit --config pusht`.")
    parser.add_argument("demonstrations", metavar="NPZ", help="the arrays state, action and episode_ends")
    parser.add_argument("out", metavar="DIR", help="where the dataset goes")
    options = vars(parser.parse_args(argv))
    print(printable(f"Wrote {build_pusht(**options)} episodes to {options['out']}"))
