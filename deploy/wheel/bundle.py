"""Usage: bundle.py FOLDER BUILT...

Makes the programs and the module that are installed in FOLDER need nothing but
the C and C++ runtimes. BUILT are the same files in the build tree.

Their libraries go into FOLDER/libs under new names, and so does every symbol
that those define. PyTorch, TensorFlow and grpcio each bring protobuf, Abseil or
gRPC in other versions, and with equal names the loader would mix them up.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

RUNTIME = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|pthread|resolv|stdc\+\+|gcc_s))\.so\b")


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


def copy_licence(library: Path, folder: Path) -> None:
    """Only Debian's packages say where theirs is."""
    if shutil.which("dpkg-query") is None:
        return
    query = ["dpkg-query", "--search", f"*/{library.resolve().name}"]
    package = subprocess.run(query, capture_output=True, text=True).stdout.partition(
        ":"
    )[0]
    licence = Path("/usr/share/doc", package, "copyright")
    if package and licence.exists():
        shutil.copyfile(licence, folder / f"{package}.copyright")


def bundle(folder: Path, built: list[Path]) -> None:
    needed = libraries_of(built)
    runtime = [path for name, path in needed.items() if RUNTIME.match(name)]
    bundled = {name: path for name, path in needed.items() if not RUNTIME.match(name)}
    new_names = {name: f"libmuster-{name.removeprefix('lib')}" for name in bundled}
    own_symbols = symbols_of(list(bundled.values())) - symbols_of(runtime)

    libs = folder / "libs"
    libs.mkdir(exist_ok=True)
    paths = {folder / file.name: "$ORIGIN/libs" for file in built}
    for name, path in bundled.items():
        copy = Path(shutil.copyfile(path, libs / new_names[name]))
        output_of("patchelf", "--set-soname", copy.name, copy)
        copy_licence(path, libs)
        paths[copy] = "$ORIGIN"

    replacements = [
        word for pair in new_names.items() for word in ("--replace-needed", *pair)
    ]
    with tempfile.NamedTemporaryFile("w") as renames:
        renames.writelines(
            f"{symbol} muster_{symbol}\n" for symbol in sorted(own_symbols)
        )
        renames.flush()
        for file, search_path in paths.items():
            output_of("patchelf", "--rename-dynamic-symbols", renames.name, file)
            output_of("patchelf", *replacements, file)
            # Unlike the newer kind, this path comes before LD_LIBRARY_PATH.
            output_of("patchelf", "--force-rpath", "--set-rpath", search_path, file)


if __name__ == "__main__":
    bundle(Path(sys.argv[1]), [Path(name) for name in sys.argv[2:]])
