"""Copies a store into a new one: another layout or type, fewer rows or arrays, or shuffled."""
