"""A run folder as a whole: build, lock, resume, open, sample and export it."""
