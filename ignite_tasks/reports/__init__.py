"""Reads run directories and renders tables and an HTML page. Nothing here imports torch."""
