"""Updates stores video by video, on this machine or on a cluster. Shared by extraction and perturbation."""

from .execution import DEFAULT_EXECUTION, Execution
from .runner import update_copies, update_stores
from .worker import Job

__all__ = ["DEFAULT_EXECUTION", "Execution", "Job", "update_copies", "update_stores"]
