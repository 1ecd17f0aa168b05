"""Run directories, their records, locks and snapshot files. Nothing here imports torch."""
