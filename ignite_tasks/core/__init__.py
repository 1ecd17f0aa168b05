"""Errors, atomic writes, tensor utilities and the protocols that all layers share."""
