"""Buffers with the names and signatures of those in other training loops, a module for each."""
