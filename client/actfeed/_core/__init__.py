"""Batch sources, and the position, state and prefetching of a feed. Nothing here imports torch."""
