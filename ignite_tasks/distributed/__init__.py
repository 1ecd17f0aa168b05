"""Devices, ranks and stop signals."""
