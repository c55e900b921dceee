"""Loops over bytes. Each takes buffers and sizes, keeps no state and makes no decisions."""
