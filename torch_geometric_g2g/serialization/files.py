"""Files that are written atomically, and read without running code."""

import os
import pickle
import stat
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from ..utils.digest import compute_digest

PathLike = str | os.PathLike
FORMAT_VERSION = 5


def to_builtin_types(item: Any) -> Any:
    """``weights_only`` loading takes no NumPy number and no lazy parameter."""
    if isinstance(item, dict):
        return {
            key: to_builtin_types(value)
            for key, value in item.items()
            if not is_lazy(value)
        }
    if isinstance(item, (list, tuple)):
        return (list if isinstance(item, list) else tuple)(map(to_builtin_types, item))
    return item.item() if isinstance(item, np.generic) else item


def write_file(path: PathLike, kind: str, content: Any) -> None:
    """Replaces ``path`` in one step, so that it is never half written."""
    path, content = Path(path).resolve(), to_builtin_types(content)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f'.{path.name}.{os.getpid()}.tmp')
    try:
        with partial.open('wb') as file:
            if path.exists():
                partial.chmod(stat.S_IMODE(path.stat().st_mode))
            torch.save(
                {
                    'kind': kind,
                    'format': FORMAT_VERSION,
                    'content': content,
                    'checksum': compute_digest(content),
                },
                file,
            )
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_file(path: PathLike, kind: str) -> Any:
    """Loads onto the CPU what :func:`write_file` saved. Runs no pickled code."""
    damaged = ValueError(
        f"'{path}' is damaged, or is not a saved {kind}. "
        'Restore it from a copy, or fit and save again'
    )
    with open(path, 'rb') as file:
        try:
            saved = torch.load(file, map_location='cpu', weights_only=True)
        except (
            pickle.UnpicklingError,
            zipfile.BadZipFile,
            RuntimeError,
            EOFError,
            OSError,
            LookupError,
            ValueError,
            TypeError,
            AttributeError,
            AssertionError,
        ) as error:
            raise damaged from error
    if not (
        isinstance(saved, dict)
        and saved.get('kind') == kind
        and isinstance(saved.get('format'), int)
    ):
        raise damaged
    if saved['format'] > FORMAT_VERSION:
        raise ValueError(
            f"'{path}' has format {saved['format']}, newer than "
            f'the format {FORMAT_VERSION} that this version reads. '
            'Upgrade torch_geometric_g2g'
        )
    if saved.get('checksum') != compute_digest(saved.get('content')):
        raise damaged
    return saved['content']
