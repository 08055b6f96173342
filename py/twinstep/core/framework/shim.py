"""Compiles a framework's operator shim on first use, and finds it again afterwards."""

import fcntl
import hashlib
import os
import shlex
import shutil
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import IO

from twinstep import _core

_PACKAGE = Path(__file__).resolve().parents[2]
PREBUILT = _PACKAGE / "prebuilt"  # where a wheel carries the shims that its builder could compile
_SEAL_MARK = b"twinstep sha256:"


@dataclass(frozen=True)
class Shim:
    framework: str
    build: str  # tells this build of the framework from all others
    flags: Sequence[str]
    include_dirs: Sequence[Path]
    library_dirs: Sequence[Path]
    libraries: Sequence[str]

    @property
    def source(self) -> Path:
        return _sources() / f"{self.framework}_ops" / "ops.cc"

    @property
    def file_name(self) -> str:
        """Changes with everything that could make an old binary wrong."""
        digest = hashlib.sha256(repr((self.build, self.flags, os.uname().machine)).encode())
        digest.update(self.source.read_bytes())
        for header in sorted((_sources() / "common_csrc").glob("twinstep*.h")):
            digest.update(header.read_bytes())
        return f"twinstep_{self.framework}_{digest.hexdigest()[:20]}.so"

    def path(self) -> Path:
        """The compiled shim. Of several processes that need it at once, one builds it."""
        name = self.file_name
        for folder in chain([PREBUILT], _cache_folders()):
            if _is_whole(folder / name):
                return folder / name
        errors = []
        for folder in _cache_folders():
            try:
                folder.mkdir(parents=True, exist_ok=True, mode=0o700)
                tempfile.TemporaryFile(dir=folder).close()
                lock = (folder / f"{name}.lock").open("w")
            except OSError as error:
                errors.append(str(error))
                continue
            with lock:
                if self._acquire(lock):
                    for abandoned in folder.glob(f"{name}.partial-*"):
                        shutil.rmtree(abandoned, ignore_errors=True)
                if not _is_whole(folder / name):
                    if (folder / name).exists():
                        _say(f"{folder / name} is damaged")
                    self._compile(folder / name)
            return folder / name
        raise ImportError(
            f"twinstep has nowhere to store its {self.framework} operators ({'; '.join(errors)}). "
            "Set TWINSTEP_CACHE to a writable folder."
        )

    def _acquire(self, lock: IO[str]) -> bool:
        """False on a file system without locks. There each process builds for itself."""
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            _say(f"waiting for another process to compile the {self.framework} operators")
            fcntl.flock(lock, fcntl.LOCK_EX)
        except OSError:
            return False
        return True

    def _compile(self, target: Path) -> None:
        compiler = shlex.split(os.environ.get("CXX", "c++"))
        if not compiler or shutil.which(compiler[0]) is None:
            raise ImportError(
                f"twinstep must compile its {self.framework} operators once, but found no C++ "
                f"compiler {shlex.join(compiler)!r}. Install g++, or set CXX."
            )
        _say(f"compiling the {self.framework} operators into {target.parent} (once, about 10 s)")
        # Only a finished file gets the final name, so an interrupted build leaves no trap.
        with tempfile.TemporaryDirectory(
            prefix=f"{target.name}.partial-", dir=target.parent
        ) as scratch:
            output = Path(scratch, target.name)
            command = [
                *(*compiler, "-O2", "-shared", "-fPIC", *self.flags),
                f"-I{_sources() / 'common_csrc'}",
                *(f"-isystem{folder}" for folder in self.include_dirs),
                *(str(self.source), str(_core.__file__), "-o", str(output)),
                *(f"-L{folder}" for folder in self.library_dirs),
                *(f"-l{library}" for library in [*self.libraries, "dl"]),
            ]
            result = subprocess.run(command, capture_output=True, text=True)
            if result.returncode != 0:
                raise ImportError(
                    f"twinstep could not compile its {self.framework} operators:\n"
                    f"{shlex.join(command)}\n{result.stderr[-4000:]}"
                )
            with output.open("r+b") as finished:
                finished.write(_seal(finished.read()))
                finished.flush()
                os.fsync(finished.fileno())
            output.replace(target)


def _seal(library: bytes) -> bytes:
    """A checksum to put behind a library, where the loader does not look."""
    return hashlib.sha256(library).digest() + _SEAL_MARK


def _is_whole(path: Path) -> bool:
    """Loading a truncated library kills the process, so this looks first."""
    try:
        data = path.read_bytes()
    except OSError:
        return False
    if data.endswith(_SEAL_MARK):
        size = len(_seal(b""))
        return data[-size:] == _seal(data[:-size])
    # A packager's `strip` removes the seal. The table of sections is the last part of an ELF file.
    if len(data) < 64 or not data.startswith(b"\x7fELF"):
        return False
    start, entry_size, entries = struct.unpack_from("=Q10xHH", data, 0x28)
    return any(data[start:][: entry_size * entries]) and start + entry_size * entries <= len(data)


def _say(message: str) -> None:
    sys.stderr.write(f"twinstep: {message}\n")  # one write, so that ranks do not mix their lines
    sys.stderr.flush()


def _sources() -> Path:
    """A wheel has the sources inside the package; a checkout has them at its root."""
    return _PACKAGE if (_PACKAGE / "common_csrc").is_dir() else _PACKAGE.parent.parent


def _cache_folders() -> Iterator[Path]:
    if chosen := os.environ.get("TWINSTEP_CACHE"):
        yield Path(chosen).absolute()
        return
    yield Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "twinstep")
    # For a read-only home. Code is loaded from here, so the folder must be this user's alone.
    fallback = Path(tempfile.gettempdir(), f"twinstep-{os.getuid()}")
    try:
        fallback.mkdir(mode=0o700, exist_ok=True)
        status = fallback.lstat()
    except OSError:
        return
    if status.st_uid == os.getuid() and not status.st_mode & 0o022:
        yield fallback
