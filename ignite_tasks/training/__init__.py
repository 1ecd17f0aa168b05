"""The trainer and its collaborators."""
