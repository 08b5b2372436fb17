"""Linking detections into tracks, and selecting the people to store."""
