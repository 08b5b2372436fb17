"""Crop geometry, dense landmarks and rotation correction."""
