"""Whole-store tasks behind the command line: importing, converting and verifying."""
