import os

from lightning_cosmos.cli.plain_parser import PlainParser
from lightning_cosmos.errors import RunError, explained, printable, require
from lightning_cosmos.storage.redaction import redact

_SUFFIXES = (".png", ".svg", ".pdf")


def main(argv: list[str]) -> None:
    parser = PlainParser("plot", "Draw the curves of a run, or compare several.")
    parser.add_argument("runs", metavar="RUN", nargs="+", help="a run folder, local or s3://; it may still be training")
    parser.add_argument("--out", metavar="FILE", default="curves.png", help=".png, .svg or .pdf; default curves.png")
    options = parser.parse_args(argv)
    out, suffix = options.out, os.path.splitext(options.out)[1].lower()
    require(suffix in _SUFFIXES, f"--out must end in {', '.join(_SUFFIXES)}, not {suffix or 'nothing'}.")

    from lightning_cosmos import storage
    from lightning_cosmos.loggers.plot import encode_figure, plot_runs

    picture = encode_figure(plot_runs(*options.runs), suffix[1:])
    with explained(RunError, f"Cannot write {redact(out)}", "Choose another --out."):
        storage.write_bytes(out, picture)
    print(printable(f"Wrote {redact(out)}"))
