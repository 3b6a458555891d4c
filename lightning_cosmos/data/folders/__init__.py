"""Clips, pictures and captions in a folder."""
