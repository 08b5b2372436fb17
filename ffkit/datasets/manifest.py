"""The schema of a dataset's TOML manifest, and its lookup by name. docs/datasets.md describes the keys."""

import re
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct, field

from ffkit.core.errors import InputError
from ffkit.system.files import expand_user_path

from .textfiles import read_text

_RELATIVE_PATH_PATTERN = r"\A(?![/\\])(?!(.*[/\\])?\.\.([/\\]|\Z))[^\0\n]*\Z"
_TEMPLATE_FIELD = re.compile(r"\{(\w*)\}")

Name = Annotated[str, Meta(pattern=r"\A\w[\w.+-]*\Z", max_length=100)]
RelativePath = Annotated[str, Meta(pattern=_RELATIVE_PATH_PATTERN, max_length=200)]
ClassName = Literal["real", "fake"]
Split = Literal["train", "val", "test"]


def fill_template(template: str, **values: str) -> str:
    """Substitute each `{field}` that is in `values`, and keep the others."""
    return _TEMPLATE_FIELD.sub(lambda match: values.get(match[1], match[0]), template)


def _check_fields(allowed: set[str], *templates: str) -> None:
    for template in templates:
        if unknown := set(_TEMPLATE_FIELD.findall(template)) - allowed:
            raise ValueError(f"{template!r} may use the fields {sorted(allowed)}, but uses {sorted(unknown)}")


class VideoSpec(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A `[[videos]]` table: the videos of one class, in one directory per method."""

    directory: RelativePath = field(name="folder")
    flat_directories: tuple[RelativePath, ...] = field(name="flat_folders", default=())
    """Alternatives to `directory` in mirrors of the default compression. Their subdirectories are not read."""
    download: Name | None = None
    """The directory name of a separate download that contains `directory`, in or next to the root."""
    label: ClassName
    methods: tuple[Name, ...] = ()
    pattern: str = ""
    target: str = ""
    source: str = ""
    target_in_path: str = ""
    masks: RelativePath = ""
    split: Split | None = None
    expected: Annotated[int, Meta(ge=0)] | None = None
    in_paper: bool = True
    in_ffpp_root: bool = False

    def __post_init__(self) -> None:
        for pattern, regex in ((self.pattern, self.name_regex), (self.target_in_path, self.target_in_path)):
            try:
                re.compile(regex)
            except (re.error, OverflowError) as error:
                raise ValueError(f"the pattern {pattern!r} is not a regular expression: {error}") from None
        _check_fields(set(re.compile(self.name_regex).groupindex), self.target, self.source)
        _check_fields({"method", "compression", "set"}, self.directory, self.masks, *self.flat_directories)
        if len(self.methods) > 1 and "{method}" not in self.directory:
            raise ValueError(f"with several `methods`, `folder` must contain {{method}}: {self.directory!r}")

    @property
    def name_regex(self) -> str:
        """Matches `000 (1)` as `000`, so that a duplicate stays in its original's split."""
        return rf"(?:{self.pattern})(?!\w)"

    @property
    def has_basename_references(self) -> bool:
        """Whether these videos' names refer to their target or source by a name without directories."""
        groups = re.compile(self.pattern).groupindex.keys()
        templates = self.target + self.source
        return bool(templates or groups & {"target", "source"}) and "/" not in templates


class OfficialSpec(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The `[official]` table: the source of the published split."""

    format: Literal["names", "fakes", "pairs", "sets"] = "names"
    directory: RelativePath = field(name="folder", default="")
    lists: dict[Split, RelativePath] = {}
    labels: dict[str, ClassName] = {}
    rest: Split | None = None
    """The split of unlisted videos. None if the lists name every video."""
    url: Annotated[str, Meta(pattern=r"\A(https?://\S+)?\Z")] = ""
    sha256: dict[Split, Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]] = {}

    def __post_init__(self) -> None:
        if not self.lists and not self.rest:
            raise ValueError("`lists` or `rest` is required")
        if self.url and self.sha256.keys() != self.lists.keys():
            raise ValueError(f"`url` requires a `sha256` for each of {list(self.lists)}")


class DistortionSpec(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The `[distortions]` table: the file that lists each fake's distortions, and the meaning of its codes."""

    file: RelativePath
    kinds: dict[str, str]
    clean_sets: tuple[str, ...] = ()


class Manifest(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: Name
    title: str = ""
    aliases: tuple[str, ...] = ()
    layout: Literal["regular", "folder", "dfdc", "df40", "lavdf", "avdeepfake1m", "deepfakeeval"] = "regular"
    videos: tuple[VideoSpec, ...] = ()
    compressions: dict[Name, tuple[Name, ...]] = {}
    """Each compression, the default first, with the aliases of its directory."""
    sets: tuple[Name, ...] = ()
    official: OfficialSpec | None = None
    distortions: DistortionSpec | None = None
    group_by: Literal["auto", "target", "target_and_source"] = "auto"
    complete: bool = False
    """Whether the files on disk are always the whole dataset, never a partial download."""
    main_face: bool = False
    precropped: bool = False
    targets_from: Name | None = None
    sources_from: Name | None = None
    shares_root_with: Name | None = None
    method_table: RelativePath = ""
    """A CSV file with each fake's method, in the format of FakeAVCeleb's."""

    def __post_init__(self) -> None:
        if self.layout == "regular" and not self.videos:
            raise ValueError("expected at least one [[videos]] table")

    def has_name(self, name: str) -> bool:
        return _normalize_name(name) in map(_normalize_name, {self.name, self.title, *self.aliases} - {""})


def load_manifest(dataset: str) -> Manifest:
    """Load a dataset's manifest.

    Args:
        dataset: A built-in dataset's name, title or alias, or the path of a TOML file.

    Returns:
        The validated manifest.
    """
    if dataset.lower().endswith(".toml"):
        return _parse_manifest(read_text(path := expand_user_path(dataset)), path)
    for manifest in load_builtin_manifests():
        if manifest.has_name(dataset):
            return manifest
    names = ", ".join(manifest.name for manifest in load_builtin_manifests())
    raise InputError(f"Unknown dataset {dataset!r}. Choose from: {names}, or the path of a manifest (.toml).")


@cache
def load_builtin_manifests() -> list[Manifest]:
    tomls = {file.name: file for file in files("ffkit.manifests").iterdir() if file.name.endswith(".toml")}
    return [_parse_manifest(tomls[name].read_text(encoding="utf-8"), Path(name)) for name in sorted(tomls)]


def _parse_manifest(text: str, path: Path) -> Manifest:
    default_name = re.sub(r"[^\w.+-]", "_", path.stem)
    try:
        return msgspec.convert({"name": default_name, **msgspec.toml.decode(text)}, Manifest)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{path} is not a valid manifest: {error}. See docs/datasets.md.") from None


def _normalize_name(name: str) -> str:
    """Reduce `Celeb-DF` to `celebdf` and `FF++` to `ffpp`. A trailing `1.0` is ignored."""
    return re.sub(r"[\W_]|1\.0$", "", name.lower().replace("+", "p"))
