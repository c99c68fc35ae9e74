"""Opens the files that users stored with an earlier release. No other code depends on it."""
