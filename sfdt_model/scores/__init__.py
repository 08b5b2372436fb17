"""Scores, score files and their metrics. This package does not import torch."""
