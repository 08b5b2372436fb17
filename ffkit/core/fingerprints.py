"""Short hashes of the inputs that determine a result. They identify finished work.

A setting at its default is omitted, so adding a setting changes no fingerprint and invalidates no result.
Format 1 hashed some settings even at their defaults: a struct lists those in `ALWAYS_HASHED_KEYS`, which must
never change. Only stored keys are hashed, so classes and attributes can be renamed.
"""

import hashlib
import re

import msgspec
from msgspec import Struct

_MAX_NAME_LENGTH = 50


def compute_fingerprint(settings: object, content: object) -> str:
    """Return 16 hex digits that identify `settings` and `content`, which is lists and dicts of any size."""
    encoded = msgspec.json.encode((_to_builtins(settings), content), order="sorted")
    return hashlib.sha256(encoded).hexdigest()[:16]


def build_directory_name(label: str, *inputs: object) -> str:
    """Return a name such as `ffpp-sfdt-tiny-3f2a9c01d7` from `label` and a hash of `inputs`, so it is never stale."""
    digest = hashlib.sha256(msgspec.json.encode(_to_builtins(inputs), enc_hook=str)).hexdigest()
    words = "-".join(re.findall(r"[a-z0-9]+", label.lower()))[:_MAX_NAME_LENGTH].strip("-")
    return f"{words or 'unnamed'}-{digest[:10]}"


def _to_builtins(value: object) -> object:
    if isinstance(value, Struct):
        fields = {field.encode_name: field for field in msgspec.structs.fields(value)}
        changed = [key for key, field in fields.items() if getattr(value, field.name) != _get_default(field)]
        keys = (*getattr(value, "ALWAYS_HASHED_KEYS", ()), *sorted(changed))
        return {key: _to_builtins(getattr(value, fields[key].name)) for key in keys}
    if isinstance(value, dict):
        return {key: _to_builtins(value[key]) for key in sorted(value)}
    return list(map(_to_builtins, value)) if isinstance(value, list | tuple) else value


def _get_default(field: msgspec.structs.FieldInfo) -> object:
    return field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
