"""Reads function signatures without evaluating their annotations."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

_OPTIONS: dict[str, Any] = {}
if sys.version_info >= (3, 14):
    from annotationlib import Format

    # A deferred annotation (PEP 649) may name a type that is never imported.
    _OPTIONS['annotation_format'] = Format.FORWARDREF


def get_signature(function: Callable) -> inspect.Signature:
    return inspect.signature(function, **_OPTIONS)
