"""Visual explanations of a detector's scores."""

from .explainer import Explanation, explain, explain_video
from .frequencies import filter_gains, split_frequencies
from .inspection import Inspection, inspect_face

__all__ = [
    "Explanation",
    "Inspection",
    "explain",
    "explain_video",
    "filter_gains",
    "inspect_face",
    "split_frequencies",
]
