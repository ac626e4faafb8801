"""Writing a file whole or not at all."""

import tempfile
from pathlib import Path


def write_whole(path: Path, data: bytes) -> None:
    """A failure leaves what was there before."""
    if path.exists() and not path.is_file():  # a pipe or a device, which must not be replaced
        path.write_bytes(data)
        return
    path = path.resolve()
    try:
        with tempfile.TemporaryDirectory(prefix=".latens.", dir=path.parent) as hidden:
            draft = Path(hidden, path.name)  # unlike a temporary file, it has the umask's permissions
            draft.write_bytes(data)
            draft.replace(path)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from None
