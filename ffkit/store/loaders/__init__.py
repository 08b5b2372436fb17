"""Datasets that serve stored faces to training code."""
