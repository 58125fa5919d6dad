"""The system libraries that Mooncake's wheel needs, and does not bring."""

import ctypes

_PACKAGES = {
    "libibverbs.so.1": ("libibverbs1", "libibverbs"),
    "libnuma.so.1": ("libnuma1", "numactl-libs"),
    "libcurl.so.4": ("libcurl4", "libcurl"),
}


def _loads(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True


def advice() -> str:
    """What is missing and how to install it, or nothing."""
    if not (missing := [name for name in _PACKAGES if not _loads(name)]):
        return ""
    debian, fedora = map(" ".join, zip(*(_PACKAGES[name] for name in missing), strict=True))
    return (
        f"Mooncake needs {' and '.join(missing)}, which this system lacks. Install with "
        f"`apt-get install {debian}`, or `dnf install {fedora}`. No RDMA hardware is needed."
    )
