"""Resolve a dataset's compression and subset, and name the variant that they select."""

from collections.abc import Mapping

from ffkit.core.errors import InputError, check_choice

from .manifest import Manifest


def resolve_variant(
    manifest: Manifest, compression: str | None, subset: str | None, clean_reals: bool | None
) -> tuple[str, str, str]:
    """Return the canonical compression and subset, and the variant's name, which is empty for the defaults."""
    compression = _resolve_choice(manifest, "compression", compression, manifest.compressions)
    subset = _resolve_choice(manifest, "subset", subset, dict.fromkeys(manifest.sets, ()))
    defaults = {"", *list(manifest.compressions)[:1], *manifest.sets[:1]}
    words = [name for name in (compression, subset) if name not in defaults]
    if clean_reals and manifest.distortions and subset not in manifest.distortions.clean_sets:
        words.append("clean-reals")
    return compression, subset, "-".join(words)


def _resolve_choice(
    manifest: Manifest, option: str, value: str | None, choices: Mapping[str, tuple[str, ...]]
) -> str:
    if value is None:
        return next(iter(choices), "")
    if not choices:
        raise InputError(f"The {manifest.name} dataset does not support `{option}` (got {value!r}). Omit it.")
    names = {alias.lower(): name for name, aliases in choices.items() for alias in (name, *aliases)}
    check_choice(f"`{option}`", value.lower(), names)
    return names[value.lower()]
