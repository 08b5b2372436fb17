"""Evaluation on stored faces."""
