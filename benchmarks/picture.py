"""Draw the README's figure from matplotlib's public-domain portrait: `python -m benchmarks.picture`."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image

from benchmarks.chart import DOCS_ROOT
from benchmarks.measuring import create_scratch_directory, time_ffkit
from ffkit import FaceDataset
from ffkit.blending import self_blend
from ffkit.extract.self_check import load_portrait
from ffkit.perturb import perturb_image


def draw_figure(directory: Path) -> Figure:
    (directory / "real").mkdir()
    frame = load_portrait()[: load_portrait().shape[1]]
    Image.fromarray(frame).save(directory / "real/portrait.png")
    store = directory / "store"
    time_ffkit("extract", "--dataset", "folder", "--root", directory, "--landmarks", "--out", store)
    faces = FaceDataset(store, landmarks=True)
    image, mesh = faces[0]["image"], faces[0]["mesh"]
    blend, mask = self_blend(image, mesh, random=3)
    panels = {
        "A frame": frame,
        "Aligned": image,
        "Dense landmarks": image,
        "Self-blend": blend,
        "Its mask": mask,
        "Perturbed": perturb_image(image, "noise", 4),
    }
    figure = Figure(figsize=(10, 1.85), layout="constrained")
    row = figure.subplots(1, len(panels))
    for axes, (title, pixels) in zip(row, panels.items(), strict=True):
        axes.imshow(pixels, cmap="gray")
        axes.set_title(title, fontsize=11)
        axes.set_axis_off()
    left, top, right, bottom = faces.read_rows(0)["box"][0]
    row[0].add_patch(Rectangle((left, top), right - left, bottom - top, fill=False, color="#4cff8a"))
    row[2].scatter(*mesh.T, s=0.7, color="#4cff8a", linewidths=0)
    return figure


if __name__ == "__main__":
    with create_scratch_directory("picture") as directory:
        draw_figure(directory).savefig(DOCS_ROOT / "faces.jpg", dpi=130)
