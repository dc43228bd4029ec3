"""Compile C++ into shared libraries, once for each source, compiler and processor."""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path

import jax
import jaxlib

from bptt_fit.cache import cache_root
from bptt_fit.kernels.graph import UnsupportedError
from bptt_fit.locks import locked

_HEADERS = Path(__file__).parent / "cpp"
_FLAGS = (
    *("-std=c++17", "-O2", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden", "-w"),
    *("-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math"),
    "-fno-tree-ter",  # GCC would undo the interleaving of vectors; Clang ignores it
)
_X86 = ("x86_64", "amd64")  # Windows says AMD64, and the BSDs amd64
# Until Apple's tools are installed, `c++` is a stand-in that fails with one of these prefixes.
_APPLE_STAND_INS = ("xcode-select:", "xcrun:")


def compiler_command() -> list[str]:
    """The compiler and its flags. `CXX` names the compiler, and may add flags that win."""
    setting = os.environ.get("CXX")
    if setting and platform.system() == "Windows":
        setting = setting.replace("\\", "/")  # which `shlex` would take for escapes
    # On x86, -mcpu only tunes, and turns no instructions on.
    native = "-march=native" if platform.machine().lower() in _X86 else "-mcpu=native"
    for name, *flags in [shlex.split(setting)] if setting else [["c++"], ["g++"], ["clang++"]]:
        if path := shutil.which(name):
            return [path, *flags[: _wrapped(flags)], *_FLAGS, native, *flags[_wrapped(flags) :]]
    if setting:
        raise UnsupportedError(f"the C++ compiler that CXX names, {setting!r}, was not found")
    raise UnsupportedError("no C++ compiler was found; install g++ or clang++, or set CXX")


def can_compile() -> bool:
    with suppress(UnsupportedError):
        return bool(compiler_command())
    return False


def _wrapped(words: list[str]) -> int:
    """How many words still belong to the command, as in `ccache g++`."""
    return next((k for k, word in enumerate(words) if word.startswith("-")), len(words))


@cache
def _environment() -> str:
    """What else a library depends on. The processor matters where nodes share a cache."""
    headers = [path.read_text(encoding="utf-8") for path in sorted(_HEADERS.glob("*.h"))]
    return repr([platform.machine(), platform.libc_ver(), processor(), jaxlib.__version__, headers])


def processor() -> str:
    """Text that is equal on two machines only if each can run the other's native code."""
    with suppress(OSError, subprocess.SubprocessError):
        if platform.system() == "Windows":
            return platform.processor()  # the family, the model and the stepping
        if platform.system() == "Darwin":
            query = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
            return subprocess.check_output(query, text=True).strip()
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith(("flags", "Features")):
                return line
    return platform.node()


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


def library(source: str) -> ctypes.CDLL:
    """The source, compiled and loaded. Safe when several processes ask at once."""
    command = compiler_command()
    compiler = Path(command[0]).resolve().stat()
    key = digest(
        repr([source, command, compiler.st_size, compiler.st_mtime, _environment()]).encode()
    )
    folder = cache_root() / "kernels"
    try:
        return _find(folder, key) or _build(folder, key, source, command)
    except OSError as error:
        warnings.warn(
            f"The kernel cache {folder} cannot be used ({error.strerror or error}), so "
            "kernels are compiled anew in each process. Set BPTT_FIT_CACHE to a writable folder.",
            stacklevel=1,
        )
        # Windows cannot delete a library that is loaded.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            return _build(Path(scratch), key, source, command)


def _find(folder: Path, key: str) -> ctypes.CDLL | None:
    # A library's name holds its checksum, because loading a truncated one kills the process.
    for path in folder.glob(f"{key}-*.so"):
        if path.stem == f"{key}-{digest(path.read_bytes())}":
            return ctypes.CDLL(str(path))
    return None


def _build(folder: Path, key: str, source: str, command: list[str]) -> ctypes.CDLL:
    folder.mkdir(parents=True, exist_ok=True)
    with (
        locked(folder / f"{key}.lock", wait=True),
        tempfile.TemporaryDirectory(dir=folder) as scratch,
    ):
        if found := _find(folder, key):
            return found
        code, output = folder.absolute() / f"{key}.cc", Path(scratch).absolute() / "library.so"
        code.write_text(source, encoding="utf-8")
        includes = ["-I", str(_HEADERS), "-I", jax.ffi.include_dir()]
        try:
            subprocess.run(
                [*command, *includes, str(code), "-o", str(output)],
                check=True,
                capture_output=True,
                text=True,
                errors="replace",
            )
        except subprocess.CalledProcessError as error:
            raise UnsupportedError(_failure(command[0], error)) from error
        path = output.replace(code.with_name(f"{key}-{digest(output.read_bytes())}.so"))
        return ctypes.CDLL(str(path))


def _failure(compiler: str, error: subprocess.CalledProcessError) -> str:
    lines = error.stderr.splitlines() or [f"exit status {error.returncode}"]
    if any(line.startswith(_APPLE_STAND_INS) for line in lines):
        return f"{compiler} needs Apple's command line tools; run xcode-select --install"
    cause = next((line for line in lines if "error" in line), lines[-1])
    return f"the C++ compiler {compiler} failed ({cause.strip()}); set CXX to one that has C++17"
