"""Errors that a reader can put right. Each message is one line: the cause, then the way out."""

import difflib
import json
from collections.abc import Iterable


class UsageError(ValueError):
    """A name, value or file that cannot be used."""


class UnsupportedError(UsageError):
    """A sound request that this device cannot serve. Controls and claims skip on it."""


def unknown(what: str, name: object, known: Iterable[str]) -> UsageError:
    """The error for a name that is not among `known`, with the nearest one if any is near."""
    names = list(known)
    near = difflib.get_close_matches(str(name).lower(), names, n=1, cutoff=0.7)
    way_out = f'did you mean "{near[0]}"?' if near else f"choose from {', '.join(names)}"
    return UsageError(f"no {what} {json.dumps(str(name), ensure_ascii=False)}; {way_out}")
