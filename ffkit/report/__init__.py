"""Statistics and previews of a store."""

from .contact_sheet import save_contact_sheet
from .overview import Overview, describe_store
from .pages import save_page, to_image_uri
from .preview import save_preview

__all__ = ["Overview", "describe_store", "save_contact_sheet", "save_page", "save_preview", "to_image_uri"]
