"""Export a store's faces in the formats of other tools."""

from .exporter import ExportSummary, export_store

__all__ = ["ExportSummary", "export_store"]
