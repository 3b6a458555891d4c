import sys

from lightning_cosmos.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
