"""Classifying images as stills or as the frames of a video."""

from collections import defaultdict

import pytest

from ffkit.core.errors import InputError
from ffkit.core.records import SCHEMES
from ffkit.datasets import scan_dataset
from tests.datasets.trees import touch_files, write_text
from tests.support import run_ffkit


def scan_images_by_id(root, names):
    return {video.id: video.images for video in scan_dataset("folder", touch_files(root, names)).videos}


@pytest.mark.parametrize(
    "names",
    [
        ["real/1.jpg", "real/2.PNG", "fake/1.webp", "fake/ann.bmp"],
        ["real/IMG_0001.jpg", "real/IMG_0002.jpg", "real/photo_1.jpg", "fake/ffhq_1.png", "fake/ffhq_2.png"],
        ["fake/Face2Face/roi_1.jpg", "fake/Face2Face/roi_2.jpg", "real/youtube/roi_1.jpg"],
        ["real/holiday/ann.jpg", "real/holiday/bob.jpg", "fake/images/1.png", "fake/images/2.png"],
        ["fake/000_003.png", "fake/003_000.png", "real/000.png", "fake/moving.gif"],
    ],
)
def test_unrelated_images_are_stills(tmp_path, names):
    assert scan_images_by_id(tmp_path, names) == dict.fromkeys(names, ())


@pytest.mark.parametrize(
    "template",
    [
        "{}/{}.png",
        "{}/frames/{}.png",
        "{}/frame_{:04d}.jpg",
        "{}_{}.jpg",
        "{}-frame{}.jpg",
        "{}_frame{}_face0.png",
        "{}_{}_0.png",
    ],
)
def test_frames_form_one_record_in_numeric_order(tmp_path, template):
    videos = {
        f"{label}/{clip}": tuple(f"{label}/{template.format(clip, frame)}" for frame in (2, 9, 10))
        for label, clips in (("real", ["ann", "72"]), ("fake", ["000_003", "bob.mp4"]))
        for clip in clips
    }
    assert scan_images_by_id(tmp_path, sum(videos.values(), ())) == videos
    assert (
        "12 images are read as the frames of 4 videos"
        in run_ffkit("scan", "--dataset", "folder", "--root", tmp_path).stdout
    )


def test_frames_with_several_faces_form_one_record(tmp_path):
    names = [f"real/ann/{frame}_{face}.png" for frame in (0, 10) for face in (0, 1)]
    assert scan_images_by_id(tmp_path, names) == {"real/ann": tuple(names)}


def test_thumbnails_next_to_videos_are_ignored(tmp_path):
    scan = scan_dataset(
        "folder", touch_files(tmp_path, ["real/a.mp4", "real/a.jpg", "fake/thumbs/1.png", "poster.png"])
    )
    assert [video.id for video in scan.videos] == ["real/a.mp4"]
    assert "Ignored 3 images" in scan.notes[0]


def test_table_lists_stills_directories_and_frames(tmp_path):
    touch_files(tmp_path, ["a.jpg", "x.jpg", "y.jpg", "z.jpg", "clip/1.png", "clip/2.png", "b.mp4", "b.jpg"])
    rows = (
        "path,label,video\na.jpg,real,\nx.jpg,real,v\ny.jpg,real,v\nz.jpg,fake,v\nclip/,fake,\nb.mp4,fake,\n"
    )
    write_text(tmp_path / "videos.csv", rows)
    scan = scan_dataset("folder", tmp_path)
    assert {video.id: video.images for video in scan.videos} == {
        **dict.fromkeys(["a.jpg", "b.mp4"], ()),
        "clip": ("clip/1.png", "clip/2.png"),
        "real/v": ("x.jpg", "y.jpg"),
        "fake/v": ("z.jpg",),
    }
    assert (scan.missing, scan.unlisted) == ([], [])
    write_text(tmp_path / "videos.csv", "path,label,video,split\nx.jpg,real,v,train\ny.jpg,real,v,test\n")
    with pytest.raises(InputError, match="the video v is described differently"):
        scan_dataset("folder", tmp_path)


def test_listed_stills_with_frame_names_share_a_split(tmp_path):
    names = [f"faces/{clip}_{frame}.jpg" for clip in range(20) for frame in range(1, 5)]
    write_text(
        touch_files(tmp_path, names) / "videos.csv",
        "path,label\n" + "".join(f"{name},{n // 40}\n" for n, name in enumerate(names)),
    )
    splits = defaultdict(set)
    for video in scan_dataset("folder", tmp_path).videos:
        splits[video.id.partition("_")[0]].add(tuple(video.splits[scheme] for scheme in SCHEMES))
    assert [len(clip_splits) for clip_splits in splits.values()] == [1] * 20
    assert {split for clip_splits in splits.values() for split, *_ in clip_splits} == {"train", "val", "test"}


def test_manifest_matches_stills_with_masks(tmp_path):
    manifest = """
        videos = [
            { folder = "a", label = "real" },
            { folder = "b", label = "fake", pattern = '(?P<target>\\d+)_(?P<source>\\d+)', masks = "m" },
        ]
    """
    touch_files(tmp_path, ["a/1.jpg", "b/1_2.jpg", "b/1_3.jpg", "m/1_2.png"])
    videos = scan_dataset(write_text(tmp_path / "mine.toml", manifest), tmp_path).videos
    assert [(v.original, v.mask) for v in videos] == [
        (None, None),
        ("a/1.jpg", "m/1_2.png"),
        ("a/1.jpg", None),
    ]


@pytest.mark.parametrize(
    "template",
    [
        "{clip}_frame_{frame:04}_face_0.jpg",
        "{clip}_frame_{frame}_face_{face}.jpg",
        "{clip}.mp4_frame{frame}_0.9{frame}.jpg",
        "{clip}_{frame}_face_0.jpg",
        "{clip}_{frame}_x1{frame}_y20.png",
        "{clip}_{frame:03}_aligned.png",
        "{clip} ({frame}).jpg",
        "{clip}{frame:04}.jpg",
        "frame{frame}_{clip}.jpg",
        "{clip}/frame_{frame}_x{frame}_y5.jpg",
    ],
)
def test_images_of_one_clip_and_its_fake_share_a_split(tmp_path, template):
    clips = {
        f"{label}/{template.format(clip=f'clip{letter}', frame=frame, face=face)}": letter
        for label in ("real", "fake")
        for letter in "abcdefghij"
        for frame in range(1, 4)
        for face in (1, 2)
    }
    videos = scan_dataset("folder", touch_files(tmp_path, clips)).videos
    splits = {(clips[name], video.splits["official"]) for video in videos for name in video.file_names}
    assert sorted(split for _, split in splits) == ["test"] * 2 + ["train"] * 7 + ["val"]


@pytest.mark.parametrize(
    "template", ["person ({}).jpg", "DSCN{:04}.jpg", "frame_{}_face_0.jpg", "{}_simswap.jpg"]
)
def test_numbered_collection_is_not_one_clip(tmp_path, template):
    videos = scan_dataset(
        "folder", touch_files(tmp_path, [f"real/{template.format(n)}" for n in range(10)])
    ).videos
    assert len({video.target for video in videos}) == 10
