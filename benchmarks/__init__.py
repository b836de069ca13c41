"""Benchmarks of gpu_replay beside its peers."""
