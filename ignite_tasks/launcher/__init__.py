"""Takes a run from its command to its exit status."""
