"""What a store of actfeed's consists of: its arrays, its manifest and its shard files."""
