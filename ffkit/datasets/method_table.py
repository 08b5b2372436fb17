"""Read each fake's method from FakeAVCeleb's `meta_data.csv`. Its directories name only the altered modalities."""

from collections import Counter

from msgspec.structs import replace

from ffkit.core.records import FAKE

from .inventory import Inventory, to_lookup_key
from .textfiles import normalize_path
from .tree import get_basename
from .video_table import read_cells


def apply_method_table(inventory: Inventory, table: str) -> None:
    paths = (directory / table for directory in (inventory.root, inventory.root.parent))
    if not (path := next((path for path in paths if path.is_file()), None)):
        inventory.notes.append(
            f"{table} is not in {inventory.root}, so each directory of fakes counts as one method."
        )
        return
    methods: dict[tuple[str, ...], str] = {}
    for _, cells in read_cells(path, "method, type and path", label_column="method"):
        # The published header has `path` above the file name and nothing above the directory. Copies correct that.
        filename = cells.get("filename") or cells.get("path", "")
        person = get_basename(normalize_path(cells.get("") or cells.get("path", "")))
        if cells.get("type", "").lower().startswith("fakevideo") and cells["method"]:
            # A few files have a second row, with a less specific method.
            methods.setdefault(_to_key(f"{cells['type']}/{person}/{filename}"), cells["method"])
    for index, file in enumerate(inventory.files):
        if file.entry.label == FAKE:
            if method := methods.get(_to_key(file.id.replace("/frames/", "/"))):
                inventory.files[index] = replace(file, entry=replace(file.entry, method=method))
            else:
                inventory.unlisted.append(file.id)
    inventory.expected = {m: n for m, n in inventory.expected.items() if m == "real"} | Counter(
        methods.values()
    )


def _to_key(path: str) -> tuple[str, ...]:
    """Return the type, the person and the file name. Mirrors spell the directories in between differently."""
    parts = to_lookup_key(path).split("/")
    return parts[0], *parts[-2:]
