"""Buffers, logging, checkpoints, flags and rows. Nothing here knows about models, tasks or methods."""
