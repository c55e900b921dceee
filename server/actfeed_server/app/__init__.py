"""The daemon as a program: its settings, its start and its stop."""
