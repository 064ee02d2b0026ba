"""Text from bytes as editors and shells write them."""

import json


def decode_text(data: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a BOM. Raises a `ValueError` that says where."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"is not UTF-8 or UTF-16: line {line} has the byte 0x{error.object[error.start]:02x}"
        ) from None
