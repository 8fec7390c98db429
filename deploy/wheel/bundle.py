"""Makes the programs and the module in a wheel need only the system's runtimes.

Their libraries go into libs/ under new names, and so does every symbol
that those define. PyTorch, TensorFlow and grpcio each bring protobuf, Abseil or
gRPC in other versions, and with equal names the loader would mix them up.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import licences

RUNTIME = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|pthread|resolv|gcc_s))\.so\b")
LIBGCC, LIBSTDCXX = "libgcc_s.so.1", "libstdc++.so.6"


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def libraries_of(files: list[Path]) -> dict[str, Path]:
    """By the name that the loader looks for."""
    listing = output_of("ldd", *files)
    if missing := re.findall(r"(\S+) => not found", listing):
        sys.exit(f"bundle.py: cannot find {', '.join(missing)}")
    return {name: Path(path) for name, path in re.findall(r"(\S+) => (/\S+)", listing)}


def symbols_of(files: list[Path]) -> set[str]:
    """What they define, but for the names of symbol versions."""
    rows = map(str.split, output_of("nm", "-D", "--defined-only", *files).splitlines())
    return {row[2].partition("@")[0] for row in rows if len(row) == 3 and row[1] != "A"}


def new_name(library: str) -> str:
    return f"libmuster-{library.removeprefix('lib')}"


def stays_outside(name: str, path: Path) -> bool:
    """A C++ library that is not the system's may be newer than any user's."""
    if name == LIBSTDCXX:
        return licences.conda_prefix_of(path) is None
    return RUNTIME.match(name) is not None


def copy_in(name: str, library: Path, folder: Path) -> Path:
    copy = Path(shutil.copyfile(library, folder / new_name(name)))
    output_of("patchelf", "--set-soname", copy.name, copy)
    return copy


def redirect(files: list[Path], libraries: list[str], symbols: set[str]) -> None:
    """Has the files use the copies of those libraries, and the symbols' new names."""
    replacements = [
        word
        for name in libraries
        for word in ("--replace-needed", name, new_name(name))
    ]
    with tempfile.NamedTemporaryFile("w") as renames:
        renames.writelines(f"{symbol} muster_{symbol}\n" for symbol in sorted(symbols))
        renames.flush()
        for file in files:
            output_of("patchelf", "--rename-dynamic-symbols", renames.name, file)
            output_of("patchelf", *replacements, file)


def rename_versions(files: list[Path], *prefixes: bytes) -> None:
    """auditwheel takes a version of GCC's for a demand on the system's library."""
    for file in files:
        contents = file.read_bytes()
        for prefix in prefixes:
            contents = contents.replace(b"\0" + prefix, b"\0M" + prefix[1:])
        file.write_bytes(contents)


def bundle(folder: Path, built: list[Path]) -> list[Path]:
    """Returns the libraries that it has copied."""
    needed = libraries_of(built)
    bundled = {name: x for name, x in needed.items() if not stays_outside(name, x)}
    runtime = [path for name, path in needed.items() if name not in bundled]
    libs = folder / "libs"
    libs.mkdir(exist_ok=True)
    own = [folder / file.name for file in built]
    copies = [copy_in(name, path, libs) for name, path in bundled.items()]
    symbols = symbols_of(list(bundled.values())) - symbols_of(runtime)
    redirect(own + copies, list(bundled), symbols)
    if LIBSTDCXX in bundled:
        rename_versions(own + copies, b"GLIBCXX_3.", b"CXXABI_")

    # A process must have one unwinder, so that stays the system's. But conda-forge's
    # Highway needs arithmetic on 16-bit floats that an old system's library lacks.
    if licences.conda_prefix_of(needed[LIBGCC]):
        bundled[LIBGCC] = needed[LIBGCC]
        copies.append(copy_in(LIBGCC, needed[LIBGCC], libs))
        users = [copies[-1], *libs.glob(new_name("libhwy.*"))]
        redirect(users, [LIBGCC], symbols_of([needed[LIBGCC]]))
        rename_versions(users, b"GCC_")

    for file in own + copies:
        search_path = "$ORIGIN/libs" if file in own else "$ORIGIN"
        # Unlike the newer kind, this path comes before LD_LIBRARY_PATH.
        output_of("patchelf", "--force-rpath", "--set-rpath", search_path, file)
    return list(bundled.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the files are installed")
    parser.add_argument("licences", type=Path, help="the folder for the licences")
    parser.add_argument("built", type=Path, nargs="+", help="the files as built")
    parser.add_argument(
        "--header",
        type=Path,
        action="append",
        default=[],
        help="of a library that is compiled in",
    )
    flags = parser.parse_args()
    libraries = bundle(flags.folder, flags.built)
    licences.collect([*libraries, *flags.header], flags.licences)


if __name__ == "__main__":
    main()
