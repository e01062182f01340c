"""Large `bytes` that are filled in place, since Flower's arrays hold nothing else."""

import ctypes
import io
import mmap
from collections.abc import Iterable

_LARGE = 2**23
_libc = ctypes.CDLL(None)


def gathered(pieces: Iterable[bytes | memoryview], size: int) -> bytes:
    """The pieces, which must come to `size`, end to end. Memory is taken only as they arrive."""
    if size < _LARGE:
        return b"".join(pieces)
    buffer = io.BytesIO(bytes(size))  # it takes over these untouched pages, and gives them back
    if hasattr(mmap, "MADV_HUGEPAGE"):
        # Faulting in small pages would cost several times more than the copy itself.
        start = ctypes.addressof(ctypes.c_char.from_buffer(buffer.getbuffer()))
        first_page = ctypes.c_void_p(start - start % mmap.PAGESIZE)
        _libc.madvise(first_page, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
    buffer.writelines(pieces)
    return buffer.getvalue()
