"""The `cosmos` command. Importing this package imports nothing heavy, so that `--help` answers at once."""
