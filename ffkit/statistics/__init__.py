"""Metrics, bootstrap intervals and leakage counts."""
