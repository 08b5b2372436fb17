"""From a detector's name to its network, and from faces to its scores. Begin with `detector.py`."""
