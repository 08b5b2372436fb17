"""Self-contained HTML pages. Every template extends `base.html.j2`."""

import base64
import io
from pathlib import Path

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from PIL import Image

from ffkit.system.files import write_bytes


def save_page(path: Path, template: str, /, *, package: str = "ffkit.report", **values: object) -> None:
    """Render `template` from `package` to `path`. All values are HTML-escaped."""
    loader = ChoiceLoader([PackageLoader(package, ""), PackageLoader("ffkit.report", "")])
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(image_uri=to_image_uri, thousands="{:,}".format)
    write_bytes(path, environment.get_template(template).render(values).encode(errors="replace"))


def to_image_uri(image: Image.Image, quality: int = 85) -> str:
    """Encode `image` as a JPEG data URI, without chroma subsampling."""
    content = io.BytesIO()
    image.save(content, "JPEG", quality=quality, subsampling=0)
    return "data:image/jpeg;base64," + base64.b64encode(content.getvalue()).decode()
