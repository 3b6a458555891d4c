"""The transformer of Cosmos Predict2 and Predict2.5, and its released files."""
