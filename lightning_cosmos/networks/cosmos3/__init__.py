"""The generator and the text tower of Cosmos 3, and their released files."""
