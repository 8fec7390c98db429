"""Writes, with NumPy itself, the files in this folder that npy_test reads."""

import pathlib

import numpy as np

counting = np.arange(6).reshape(2, 3)
FILES = {
    "int32.npy": (counting.astype("<i4"), (1, 0)),
    "int32_fortran_v2.npy": (np.asfortranarray(counting.astype("<i4")), (2, 0)),
    "int32_big_endian_v3.npy": (counting.astype(">i4"), (3, 0)),
    "complex64_big_endian.npy": (np.array([1 + 2j, 3 - 4j], ">c8"), (1, 0)),
}

for name, (array, version) in FILES.items():
    with (pathlib.Path(__file__).parent / name).open("wb") as file:
        np.lib.format.write_array(file, array, version)
