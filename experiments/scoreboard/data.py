"""The real data sets, each in a subfolder of --data."""

from pathlib import Path
from typing import NamedTuple

from examples.multi_mnist import Digits, full_digits

from .. import adult, molecules, multi_mnist

SOURCE = (
    "The folder needs four subfolders. mnist: MNIST's four IDX files, gzipped or not, from "
    "http://yann.lecun.com/exdb/mnist/. fashion: the same for Fashion-MNIST, from "
    f"https://github.com/zalandoresearch/fashion-mnist. adult: {adult.SOURCE}. "
    f"qm9: {molecules.SOURCE}"
)


class Data(NamedTuple):
    mnist: tuple[Digits, Digits]
    fashion: tuple[Digits, Digits]
    adult: tuple[adult.People, adult.People]
    qm9: tuple[molecules.Molecules, ...]


def read(folder: Path, molecule_count: int) -> Data:
    if missing := [name for name in Data._fields if not (folder / name).is_dir()]:
        raise FileNotFoundError(f"it has no subfolder {', '.join(missing)}")
    return Data(
        full_digits(folder / "mnist"),
        full_digits(folder / "fashion"),
        adult.read(folder / "adult"),
        molecules.read(folder / "qm9", molecule_count, max(1, molecule_count // 4)),
    )


def write_stand_in(folder: Path) -> None:
    writers = (multi_mnist, multi_mnist, adult, molecules)
    for name, writer in zip(Data._fields, writers, strict=True):
        (folder / name).mkdir()
        writer.write_stand_in(folder / name)
