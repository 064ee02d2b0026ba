"""Tell the zeros of an unfinished download from those of a trained matrix.

A downloader may give a file its whole size first and fill it in any order, and GGUF has no
checksum. Zeros that belong to a model are few, and cover whole rows.
"""

import numpy as np
from numpy.typing import NDArray

_MAX_ZERO_BYTES = 2**22
_PAGE_BYTES = 4096
"""No downloader leaves a smaller hole."""
_EDGE_BYTES = 64


def has_a_hole(rows: NDArray[np.uint8], trained: NDArray[np.bool_], *, ends_file: bool) -> bool:
    """Only the rows that are `trained` count. An unused token's embedding may well be zeros."""
    starts_empty = ~rows[:, :_EDGE_BYTES].any(axis=1) & trained
    ends_empty = ~rows[:, -_EDGE_BYTES:].any(axis=1) & trained
    if ends_file and ends_empty[trained][-1:].any():
        return True
    is_empty = starts_empty & ends_empty
    is_empty[is_empty] = ~rows[is_empty].any(axis=1)
    borders = np.flatnonzero(np.diff(is_empty, prepend=False, append=False))
    for start, end in borders.reshape(-1, 2):
        size = (end - start) * rows.shape[1]
        cuts_a_row = ends_empty[:start][-1:].any() or starts_empty[end:][:1].any()
        if size >= min(_MAX_ZERO_BYTES, rows.size / 4) or (cuts_a_row and size >= _PAGE_BYTES):
            return True
    return False
