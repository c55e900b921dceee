"""Reads tensor files and other tools' caches as the rows of a store."""
