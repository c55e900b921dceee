"""The memory budget, and the caches that live within it."""
