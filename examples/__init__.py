"""Programs that the `make demo` targets run."""
