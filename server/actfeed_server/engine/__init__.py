"""From a feed's spec to its rows: planning, reading and gathering. It knows nothing of gRPC."""
