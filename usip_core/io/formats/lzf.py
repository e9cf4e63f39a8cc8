"""LZF, the compression of PCD files."""

import numpy as np

from usip_core.jit import kernel


def decompress_lzf(data: bytes, size: int) -> np.ndarray:
    """Return the `size` decompressed bytes as uint8."""
    output = np.empty(size, np.uint8)
    if not _decode_runs(np.frombuffer(data, np.uint8), output):
        raise ValueError("is damaged: its LZF data cannot be decompressed")
    return output


@kernel
def _decode_runs(data: np.ndarray, output: np.ndarray) -> bool:
    """Each run is up to 32 literal bytes, or a back reference into `output`."""
    position = written = 0
    while position < len(data):
        control = int(data[position])
        position += 1
        if control < 32:
            length = control + 1
            if position + length > len(data) or written + length > len(output):
                return False
            for i in range(length):
                output[written + i] = data[position + i]
            position += length
        else:
            is_long = control >> 5 == 7
            if position + is_long >= len(data):
                return False
            length = (control >> 5) + 2 + (int(data[position]) if is_long else 0)
            distance = ((control & 31) << 8) + int(data[position + is_long]) + 1
            position += 1 + is_long
            if distance > written or written + length > len(output):
                return False
            for i in range(length):
                output[written + i] = output[written + i - distance]
        written += length
    return written == len(output)
