"""Resolve a table's `group` column: references to listed files, merged cells and empty cells."""

import itertools
from collections import defaultdict

from msgspec.structs import replace

from ffkit.core.errors import InputError
from ffkit.core.records import REAL

from .inventory import list_path_suffixes, to_lookup_key
from .splits.groups import UnionFind
from .tree import is_media
from .video_table import Row


def resolve_groups(rows: list[Row], notes: list[str]) -> list[Row]:
    """Return the rows with their effective groups. Raise `InputError` if empty cells have several readings."""
    if not any(row.group for row in rows):
        return rows
    joined = _join_referenced_files(rows)
    if not (empty := [row for row in joined if not row.group]):
        return joined
    prefix = f"{empty[0].location} and {len(empty) - 1:,} more rows have an empty group column"
    filled = list(itertools.accumulate(rows, lambda above, row: replace(row, group=row.group or above.group)))
    if _has_merged_cells(rows) and all(a.group in ("", b.group) for a, b in zip(joined, filled, strict=True)):
        notes.append(f"{prefix}, which is read as merged cells. To change that, set a group in every row.")
        return filled
    groups = [row.group for row in joined if row.group]
    has_grouped_reals = any(row.group and row.label == REAL for row in joined)
    if len(set(groups)) == len(groups) or (not has_grouped_reals and any(row.label == REAL for row in empty)):
        raise InputError(
            f"{prefix}, and may belong to a group such as {groups[0]!r}. Set a group in every row, or set each "
            "fake's group to the path of its real video."
        )
    notes.append(f"{prefix}, and are grouped by file name only. To change that, set a group in every row.")
    return joined


def _has_merged_cells(rows: list[Row]) -> bool:
    """A spreadsheet saves a merged cell as a value in its first row. A column for one class can look the same."""
    named = [row for row in rows if row.group]
    if (
        not rows[0].group
        or len({row.group for row in named}) < len(named)
        or all(r.label != REAL for r in named)
    ):
        return False
    if any(bool(row.group) != (row.label == REAL) for row in rows):
        return True
    # Only the reals have a group, so each must be followed by its fakes.
    return not rows[-1].group and not any(
        above.group and row.group for above, row in itertools.pairwise(rows)
    )


def _join_referenced_files(rows: list[Row]) -> list[Row]:
    """Add the listed file that a group names to that group, together with the file's existing group."""
    rows_by_name = defaultdict(list)
    for row in rows:
        for name in list_path_suffixes(row.path):
            rows_by_name[name].append(row)
    groups: UnionFind[str] = UnionFind()
    group_by_path = {row.path: row.group for row in rows}
    for group, location in {row.group: row.location for row in reversed(rows) if row.group}.items():
        matches = next((rows_by_name[name] for name in list_path_suffixes(group) if name in rows_by_name), [])
        # Keep the files whose path ends with the group's, or is the end of it (another machine's absolute path).
        key = to_lookup_key(group)
        paths = [(row, to_lookup_key(row.path)) for row in matches]
        matches = [row for row, path in paths if f"/{key}".endswith(f"/{path}")] or [
            row for row, path in paths if path.endswith(f"/{key}")
        ]
        matches = [row for row in matches if row.label == REAL] or matches
        # A bare name, such as `1`, can equal a file's stem by chance, so it does not override that file's group.
        is_path = is_media(group) or "/" in key
        if any(row.group == group for row in matches) or (not is_path and all(row.group for row in matches)):
            continue
        if len(names := sorted({row.path for row in matches})) > 1:
            raise InputError(
                f"{location}: the group {group!r} matches {names[0]} and {names[1]}. Use a full path."
            )
        for path in names:
            group_by_path[path] = group_by_path[path] or group
            groups.merge_sets([group_by_path[path], group])
    return [replace(row, group=groups.find_root(row.group or group_by_path[row.path])) for row in rows]
