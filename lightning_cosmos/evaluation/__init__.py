"""Scores for held-out clips and actions. It knows no model."""
