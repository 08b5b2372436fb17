"""Miniature datasets of generated clips, with the directory layouts and split lists of the real ones.

Drawn splits depend on the file names. These names put both classes in every split of every scheme.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from ffkit.core.errors import check_choice
from ffkit.datasets.manifest import load_manifest
from ffkit.system.files import write_bytes

from .footage import draw_clip, write_clip

_CRF = {"c23": 23, "c40": 40, "raw": 0}
_FFPP_PAIRS = {
    "train": [("005", "006"), ("007", "008"), ("009", "010")],
    "val": [("011", "012")],
    "test": [("013", "014"), ("015", "016")],
}
_CELEBDF_IDS, _CELEBDF_TEST_IDS = range(116, 136), range(116, 120)
_BIODEEPAV_IDS = range(14, 26)


class _File(NamedTuple):
    """A text file if `text` is set, else a clip from `draw_clip(target, forgery)`."""

    path: str
    target: str = ""
    forgery: str = ""
    text: str = ""


def can_generate(dataset: str) -> bool:
    return load_manifest(dataset).name in _FILE_LISTS


def generate_dataset(name: str, data_directory: Path, compression: str = "c23") -> Path:
    """Write the missing files of the dataset `name` under `data_directory`, and return its root."""
    check_choice("dataset to generate", name, _FILE_LISTS)
    check_choice("compression", compression, _CRF)
    missing = [file for file in _FILE_LISTS[name](compression) if not (data_directory / file.path).exists()]
    for file in tqdm(missing, f"Generating {name}", leave=False, unit="file", disable=None):
        if file.text:
            write_bytes(data_directory / file.path, file.text.encode())
        else:
            write_clip(data_directory / file.path, draw_clip(file.target, file.forgery), _CRF[compression])
    return data_directory / name


def _list_celebdf_files(compression: str) -> Iterator[_File]:
    test_list = []
    for person in _CELEBDF_IDS:
        real, fake = f"Celeb-real/id{person}_0000.mp4", f"Celeb-synthesis/id{person}_id{person ^ 1}_0000.mp4"
        yield _File(f"celebdf/{real}", real)
        yield _File(f"celebdf/{fake}", real, fake)
        if person in _CELEBDF_TEST_IDS:
            test_list += [f"1 {real}", f"0 {fake}"]
    yield _File("celebdf/List_of_testing_videos.txt", text="\n".join(test_list))


def _list_ffpp_files(root: str, methods: Iterable[str], compression: str) -> Iterator[_File]:
    for split, pairs in _FFPP_PAIRS.items():
        yield _File(f"{root}/splits/{split}.json", text=json.dumps(pairs))
        for target, source in (order for pair in pairs for order in (pair, pair[::-1])):
            yield _File(f"{root}/original_sequences/youtube/{compression}/videos/{target}.mp4", target)
            for method in methods:
                path = f"{root}/manipulated_sequences/{method}/{compression}/videos/{target}_{source}.mp4"
                yield _File(path, target, f"{method}/{source}")


def _list_deeperforensics_files(compression: str) -> Iterator[_File]:
    """As in the real dataset, the test list has targets from the training split of FaceForensics++."""
    yield from _list_ffpp_files("ffpp", (), "c23")
    names = []
    for target in (target for pairs in _FFPP_PAIRS.values() for pair in pairs for target in pair):
        names.append(name := f"{target}_M{target}.mp4")
        yield _File(f"deeperforensics/manipulated_videos/end_to_end/{name}", target, name)
    for split, split_names in {"test": names[:3], "val": names[3:5], "train": names[5:]}.items():
        yield _File(f"deeperforensics/lists/splits/{split}.txt", text="\n".join(split_names))


def _list_biodeepav_files(compression: str) -> Iterator[_File]:
    for video_id in _BIODEEPAV_IDS:
        real, fake = (f"biodeepav/{label}/videos/{video_id:04}.mp4" for label in ("real", "fake"))
        yield _File(real, real)
        yield _File(fake, fake, fake)


_FILE_LISTS: dict[str, Callable[[str], Iterator[_File]]] = {
    "celebdf": _list_celebdf_files,
    "ffpp": partial(_list_ffpp_files, "ffpp", ("Deepfakes", "Face2Face", "FaceSwap", "NeuralTextures")),
    "faceshifter": partial(_list_ffpp_files, "faceshifter", ("FaceShifter",)),
    "deeperforensics": _list_deeperforensics_files,
    "biodeepav": _list_biodeepav_files,
}
