"""Which files of a class folder are its samples. One in a format that cannot be read is refused, and not skipped."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from snn.errors import InputError


@dataclass(frozen=True)
class Formats:
    """Suffixes, apart by spaces. The ``rare`` ones are read too, and the ``unread`` ones are not.

    Both give way to a file of the same name in a ``usual`` format, which is taken for a converted copy.
    ``start`` matches the first bytes of such a file, whatever its name.
    """

    kind: str
    usual: str
    rare: str = ""
    unread: str = ""
    start: bytes | None = None

    @property
    def lenient(self) -> "Formats":
        """Only the usual ones, with all others skipped."""
        return Formats(self.kind, self.usual)

    def reads(self, file: Path) -> bool:
        return _has(file, f"{self.usual} {self.rare}")

    def samples(self, files: Iterable[Path]) -> list[Path]:
        """Those that are read. The rest are no samples, as a text file is none, or have a copy that is read."""
        files = list(files)
        copies = {file.with_suffix("") for file in files if _has(file, self.usual)}
        # "a.heic" may have become "a.png" or "a.heic.png".
        files = [file for file in files if _has(file, self.usual) or not copies & {file, file.with_suffix("")}]
        if lost := [file for file in files if not self.reads(file) and self._is_one(file)]:
            others = f", and so would {len(lost) - 1:,} more" if lost[1:] else ""
            raise InputError(
                f"{lost[0]} would be missing from its class{others}: only files that end in {self.usual} {self.rare} "
                f"are read. Convert or rename each such {self.kind}, or move it away."
            )
        return list(filter(self.reads, files))

    def _is_one(self, file: Path) -> bool:
        if _has(file, self.unread) or self.start is None or not file.is_file():
            return _has(file, self.unread)
        with file.open("rb") as opened:
            return bool(re.match(self.start, opened.read(132), re.DOTALL))


def _has(file: Path, suffixes: str) -> bool:
    return file.suffix.lower() in suffixes.split()


IMAGES = Formats(
    "image",
    usual=".jpg .jpeg .jfif .png .bmp .gif .tif .tiff .webp .ppm .pgm .pbm",
    rare=".avif .jpe .pnm",
    unread=".heic .heif .hif .jxl .jp2 .j2k .jpx .tga .pcx .psd .exr .hdr .svg .dcm .dicom .fits .cr3 .raf .orf .rw2",
    # JPEG, PNG, GIF, TIFF and most cameras' raw files, WebP, HEIF, DICOM
    start=rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|II\*\0|MM\0\*|RIFF....WEBP|....ftyp(?:hei|mif|avi)|.{128}DICM",
)
SOUNDS = Formats(
    "sound",
    usual=".wav .flac .ogg .oga .opus .mp3 .aif .aiff .aifc .au .caf .w64 .sph",
    rare=".m4a .mp4 .aac .webm .weba .mka .wma .3gp .amr .ac3 .mp2 .wv .ape",
    unread=".raw .pcm .gsm .ul .al .vox .shn .spx .ra .dss .tta .mpc .dsf .m4b .m4p .mkv .mov .avi",
    start=rb"(?:RIFF|RF64)....WAVE|fLaC|OggS|ID3[\x02-\x04]|FORM....AIF|NIST_1A|....ftypM4A",
)
