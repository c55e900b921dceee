"""Opens stores, actfeed's own and other programs', and reads their rows."""
