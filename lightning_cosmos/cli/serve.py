from lightning_cosmos import robots
from lightning_cosmos.cli.plain_parser import PlainParser
from lightning_cosmos.cli.policy_options import add_policy_options, with_policy

_ABOUT = "Serve a policy over openpi's WebSocket protocol and NVIDIA's POST /act. Set COSMOS_API_KEY to ask for a key."


def main(argv: list[str]) -> None:
    parser = PlainParser("serve", _ABOUT)
    add_policy_options(parser)
    parser.add_argument("--host", help="by default 127.0.0.1, which only this machine reaches")
    parser.add_argument("--port", type=int, help="by default 8000; 0 takes a free one")
    parser.add_argument("--max_message_mb", type=float, help="larger requests are refused; by default 64")
    parser.add_argument("--seed", type=int, help="of the first request's noise; by default 0")
    robots.serve(**with_policy(vars(parser.parse_args(argv))))
