"""Devices, memory, dtypes and array libraries. Nothing here knows of episodes."""
