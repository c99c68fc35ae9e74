"""What every family of functions shares: `Op`, the calls into `_C`, and the common checks."""
