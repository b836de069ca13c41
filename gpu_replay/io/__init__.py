"""Checkpoints, and datasets in other formats."""
