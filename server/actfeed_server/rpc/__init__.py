"""The gRPC service: who may call, what each call answers, and how rows leave the daemon."""
