"""The optional libraries, and the releases of each that the tests run on."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import warnings

from packaging.version import Version

# The oldest and the newest minor release. `nox -s libraries` tests both ends.
SUPPORTED = {
    "transformers": ("5.17", "5.27"),
    "accelerate": ("1.14", "1.16"),
    "peft": ("0.20", "0.22"),
    "trl": ("1.13", "1.21"),
    "sentence-transformers": ("6.0", "6.3"),
    "lightning": ("2.6", "2.6"),
    "lightning-fabric": ("2.6", "2.6"),
    "pytorch-lightning": ("2.6", "2.6"),
}


def is_installed(library: str) -> bool:
    return importlib.util.find_spec(library.replace("-", "_")) is not None


def require(user: str, *needed: str, optional: tuple[str, ...] = ()) -> None:
    """Raise if the module named `user` lacks a library that it needs, and warn of each that is not a tested release."""
    if missing := [library for library in needed if not is_installed(library)]:
        wanted = " ".join(f'"{library}>={SUPPORTED[library][0]}"' for library in missing)
        raise ImportError(f"{user} needs {' and '.join(missing)}: pip install {wanted}")
    for library in filter(is_installed, (*needed, *optional)):
        (oldest, newest), found = SUPPORTED[library], importlib.metadata.version(library)
        if not Version(oldest).release <= Version(found).release[:2] <= Version(newest).release:
            warnings.warn(
                f"{user} supports {library} {oldest} to {newest}, but {found} is installed. To change that: "
                f'pip install "{library}=={newest}.*"',
                stacklevel=2,
            )
