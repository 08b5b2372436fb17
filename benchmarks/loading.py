"""CPU time per random face read, against other storage formats: `python -m benchmarks.loading`.

Files are in the page cache, except for the last row. LitData is included if it is installed.
"""

import mmap
import os
import resource
import time
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

import cv2
import lmdb
import numpy as np
import torch
from msgspec.structs import replace
from torch.utils.data import DataLoader, IterableDataset

from benchmarks.clips import SHARED_ROOT
from benchmarks.measuring import create_scratch_directory, create_symlink_tree, describe_hardware, time_ffkit
from ffkit import FaceDataset
from ffkit.store.catalogue import load_catalogue

COPY_COUNT, BATCH_SIZE, ROUNDS = 6, 128, 3
VIDEO_COUNTS = {"FaceForensics++": 5_000, "DFDC": 128_000}
MAX_READS = 50_000


class PngFileDataset:
    def __init__(self, directory: Path, faces: FaceDataset):
        directory.mkdir()
        self.paths = [f"{directory}/{index}.png" for index in range(len(faces))]
        for path, face in zip(self.paths, faces, strict=True):
            cv2.imwrite(path, face["image"][..., ::-1])

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return {"image": cv2.cvtColor(cv2.imread(self.paths[index]), cv2.COLOR_BGR2RGB), "label": 0}


class PngLmdbDataset:
    def __init__(self, directory: Path, pngs: PngFileDataset):
        self.directory, self.face_count = str(directory), len(pngs)
        with lmdb.open(self.directory, map_size=1 << 34) as database, database.begin(write=True) as txn:
            for index, path in enumerate(pngs.paths):
                txn.put(b"%d" % index, Path(path).read_bytes())

    @cached_property
    def transaction(self):
        return lmdb.open(self.directory, readonly=True, lock=False).begin(buffers=True)

    def __len__(self):
        return self.face_count

    def __getitem__(self, index):
        bgr = cv2.imdecode(np.frombuffer(self.transaction.get(b"%d" % index), np.uint8), cv2.IMREAD_COLOR)
        return {"image": cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB), "label": 0}


def convert_to_litdata(directory: Path, faces: FaceDataset):
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
    from litdata import StreamingDataset
    from litdata.streaming import Cache

    cache = Cache(str(directory), chunk_bytes="64MB")
    for index, face in enumerate(faces):
        cache[index] = {"image": face["image"], "label": 0}
    cache.done()
    cache.merge()
    return StreamingDataset(str(directory), shuffle=True)


def replicate_store(store: Path, out: Path, video_count: int) -> FaceDataset:
    """Create a store of `video_count` videos from hard-linked shards: only the pixels are shared."""
    small = load_catalogue(store)
    large = replace(small, shards={}, videos={})
    out.mkdir()
    while len(large.videos) < video_count:
        link_names = {name: f"shard-{i:016x}.h5" for i, name in enumerate(small.shards, len(large.shards))}
        for name, link_name in link_names.items():
            (out / link_name).hardlink_to(store / name)
            large.shards[link_name] = small.shards[name]
        for video in small.videos.values():
            name = f"{len(large.videos)}.mp4"
            large.videos[name] = replace(video, id=name, shard=link_names[video.shard])
    large.save(out)
    return FaceDataset(out)


def time_cold_reads(dataset, directory: Path) -> float:
    """Return the wall time per face in microseconds, after evicting the files from the page cache."""
    os.sync()
    for path in filter(Path.is_file, directory.iterdir()):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start = time.perf_counter()
    # Read only 10%: beyond that, readahead would have cached the rest.
    face_count = read_by_index(dataset, len(dataset) // 10)
    return (time.perf_counter() - start) / face_count * 1e6


def get_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + usage.ru_utime + usage.ru_stime


def read_by_index(dataset, max_reads: int = MAX_READS) -> int:
    indices = np.random.default_rng(0).choice(len(dataset), min(max_reads, len(dataset)), replace=False)
    for index in indices.tolist():
        dataset[index]
    return len(indices)


def read_with_loader(dataset, workers: int, epochs: int) -> int:
    shuffle = not isinstance(dataset, IterableDataset)
    loader = DataLoader(dataset, BATCH_SIZE, shuffle, num_workers=workers, persistent_workers=workers > 0)
    face_count = 0
    for _ in range(epochs):
        for batch in loader:
            # Shared pages are mapped lazily, so read one byte of each.
            batch["image"].view(-1)[:: mmap.PAGESIZE].max()
            face_count += len(batch["image"])
    return face_count


READERS = {
    "by index": read_by_index,
    "DataLoader": lambda dataset: read_with_loader(dataset, 0, epochs=1),
    # Includes the worker's start-up, amortised over about 10% of a FaceForensics++ epoch.
    "DataLoader, 1 worker": lambda dataset: read_with_loader(dataset, 1, epochs=4),
}


def measure_us_per_face(read_faces, dataset) -> float:
    results = []
    for _ in range(ROUNDS):
        start = get_cpu_seconds()
        face_count = read_faces(dataset)
        results.append((get_cpu_seconds() - start) / face_count * 1e6)
    return float(np.median(results))


def main(directory: Path) -> None:
    cv2.setNumThreads(1)
    torch.set_num_threads(1)
    root = create_symlink_tree(directory / "tree", sorted(SHARED_ROOT.glob("data/faces/[glp]*")), COPY_COUNT)
    raw_store, compact_store = directory / "raw", directory / "compact"
    time_ffkit("extract", "--dataset", "folder", "--root", root, "--face", "track", "--out", raw_store)
    time_ffkit("extract", "--like", raw_store, "--codec", "compact", "--out", compact_store)
    faces = FaceDataset(raw_store)
    pngs = PngFileDataset(directory / "png", faces)
    datasets = {"raw": faces, "compact": FaceDataset(compact_store), "png": pngs}
    datasets["lmdb"] = PngLmdbDataset(directory / "lmdb", pngs)
    if find_spec("litdata"):
        datasets["litdata"] = convert_to_litdata(directory / "litdata", faces)
    print(f"{describe_hardware()}; {len(faces):,} faces of 256 px")
    for name in datasets:
        kibibytes = sum(file.stat().st_blocks for file in (directory / name).glob("*")) / 2 / len(faces)
        print(f"  {name}: {kibibytes:.0f} KiB per face")
    for title, read_faces in READERS.items():
        # LitData is designed for iteration, so timing it by index would be unfair.
        names = [name for name in datasets if (name, read_faces) != ("litdata", read_by_index)]
        costs = {name: measure_us_per_face(read_faces, datasets[name]) for name in names}
        cells = (f"{name} {cost:.0f} us ({cost / costs['raw']:.1f}x)" for name, cost in costs.items())
        print(f"{title}: {', '.join(cells)}")
    for name, video_count in VIDEO_COUNTS.items():
        large = replicate_store(raw_store, directory / name, video_count)
        raw, png = (measure_us_per_face(read_by_index, dataset) for dataset in (large, pngs))
        print(f"by index, at the size of {name}: raw {raw:.0f} us, png {png:.0f} us ({png / raw:.1f}x)")
    for name in ("raw", "compact", "png"):
        print(f"cold cache, wall time: {name} {time_cold_reads(datasets[name], directory / name):.0f} us")


if __name__ == "__main__":
    with create_scratch_directory("loading") as directory:
        main(directory)
