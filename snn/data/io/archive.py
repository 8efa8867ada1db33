"""Reading files out of a .tar.gz without extracting it, so that its folder may be read-only."""

import gzip
import tarfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath

from snn.data.io.integrity import check_not_web_page, damaged


def read_members(archive: Path, names: Sequence[str]) -> list[bytes]:
    """The contents of the files called ``names``, in whichever of the archive's folders they lie."""
    found = read_matching(archive, names.__contains__)
    if missing := [name for name in names if name not in found]:
        raise damaged(archive, f"lacks {', '.join(missing)}")
    return [found[name] for name in names]


def read_matching(archive: Path, wanted: Callable[[str], object]) -> dict[str, bytes]:
    """The contents of the files whose names are ``wanted``, by their names without the folders."""
    with archive.open("rb") as file:
        check_not_web_page(archive, file.read(1024))
    found = {}
    try:
        with gzip.open(archive) as stream, tarfile.open(fileobj=stream, mode="r:") as tar:
            for member in tar:
                name = PurePosixPath(member.name).name
                if wanted(name) and member.isfile() and (content := tar.extractfile(member)):
                    found[name] = content.read()
            while stream.read(1 << 20):  # gzip checks its CRC only at the very end
                pass
    except (EOFError, gzip.BadGzipFile, zlib.error, tarfile.TarError) as error:
        raise damaged(archive, f"is cut short or corrupt ({error})") from error
    return found
