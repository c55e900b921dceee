"""Talking to a daemon: connections, failover, credits and parcels."""
