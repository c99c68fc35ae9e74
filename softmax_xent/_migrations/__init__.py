"""What opens the files that users stored with an earlier release. Nothing else calls it."""
