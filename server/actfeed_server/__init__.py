"""The daemon. Internal to actfeed."""
