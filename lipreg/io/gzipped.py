"""A file, plain or gzip, from pieces that are computed and compressed side by side."""

import struct
import threading
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from isal import isal_zlib

_HEADER = b"\x1f\x8b\x08\0\0\0\0\0\0\xff"  # with no name and no time
_LAST_BLOCK, _RAW = b"\x03\0", -15
# Noisy floats shrink by a sixth, at more cost than computing them. Such pieces are only stored.
_WORTHWHILE, _PROBES, _PROBE_BYTES = 0.75, 8, 4096


def is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def write_pieces(path: Path, pieces: Sequence[Callable[[], np.ndarray]]) -> None:
    """The arrays' bytes in order. Only the few that are under way are held."""
    from lipreg.cores import in_parallel  # it imports torch, which reading does not need

    lock, waiting = threading.Lock(), {}
    written = size = checksum = 0

    def add(number: int) -> None:
        nonlocal written, size, checksum
        data = np.ascontiguousarray(pieces[number]()).data.cast("B")
        packed = _deflated(data) if is_gzip(path) else [data]
        with lock:
            waiting[number] = data, packed
            while written in waiting:
                data, packed = waiting.pop(written)
                file.writelines(packed)
                written, size = written + 1, size + len(data)
                checksum = isal_zlib.crc32(data, checksum)

    with path.open("wb") as file:
        file.write(_HEADER if is_gzip(path) else b"")
        in_parallel(add, range(len(pieces)))
        if is_gzip(path):
            file.write(_LAST_BLOCK + struct.pack("<II", checksum, size % 2**32))


def _deflated(data: memoryview) -> list[bytes | memoryview]:
    """Blocks that refer to no others and end on a whole byte, so that they can be joined."""
    starts = range(0, len(data), max(len(data) // _PROBES, _PROBE_BYTES))
    probe = b"".join(data[start : start + _PROBE_BYTES] for start in starts)
    if len(isal_zlib.compress(probe, 1)) < _WORTHWHILE * len(probe):
        packer: Any = isal_zlib.compressobj(1, wbits=_RAW)  # higher levels gain next to nothing
    else:
        packer = zlib.compressobj(0, wbits=_RAW)
    return [packer.compress(data), packer.flush(zlib.Z_SYNC_FLUSH)]
