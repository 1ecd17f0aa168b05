"""Experiment files: their frozen source, overrides and settings."""
