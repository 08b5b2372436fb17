"""Default training and evaluation, end to end: `python -m benchmarks.training [MODEL]`. Requires peft.

Training is timed beside timm with peft and a DataLoader, at the same batch size and precision. The faces are real, and
the weights are random, which changes no time. It runs on the GPU if there is one.
"""

import argparse
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch.utils.data import DataLoader, RandomSampler
from torchvision.transforms import v2

from benchmarks.clips import prepare_videos
from benchmarks.measuring import create_scratch_directory, describe_hardware
from benchmarks.transformer import build_with_peft
from ffkit import FaceDataset
from ffkit.cli.output import print_table
from ffkit.extract import extract_video, make_settings
from sfdt_model import Compute, ModelSpec, TrainSettings, build_model
from sfdt_model.hardware import choose_device, describe_device
from sfdt_model.models.scoring import Scorer, score_dataset
from sfdt_model.recipes import RECIPES
from sfdt_model.recipes.recipe import MAX_FACES
from sfdt_model.training.acceleration import accelerate_model
from sfdt_model.training.batches import BatchSource, load_batches
from sfdt_model.training.compute import ComputePlan, plan_compute, scale_batch_size
from sfdt_model.training.parts import resolve_parts
from sfdt_model.training.train_step import TrainStep
from tests.stores import make_synthetic_video, write_store

DEVICE = choose_device("auto")
IS_CUDA = DEVICE.type == "cuda"
WARM_UP_STEPS, STEPS, STORE_COPIES = (10, 100, 16) if IS_CUDA else (1, 6, 1)
BATCH_SIZE = scale_batch_size(RECIPES["ffkit"].schedule.batch_size, MAX_FACES, DEVICE, 1)
FACES_PER_VIDEO = 32


def write_real_faces(directory: Path) -> FaceDataset:
    """Label every second video as fake."""
    videos = []
    for number, path in enumerate(prepare_videos("ffpp")):
        faces = extract_video(path, make_settings(face="track"))
        for copy in range(STORE_COPIES):
            videos.append(make_synthetic_video(f"{copy}/{path.name}", label=number % 2, images=faces.images))
            videos[-1].rows["landmarks"] = faces.rows["landmarks"]
    return FaceDataset(write_store(directory, videos))


def read_clock() -> float:
    if IS_CUDA:
        torch.cuda.synchronize()
    return time.perf_counter()


def time_steps[T](batches: Iterable[T], run_step: Callable[[T, int], object]) -> tuple[float, float, float]:
    """Return the faces per second, the share of the time spent waiting for a batch, and the warm-up's seconds."""
    iterator, wait_seconds, creation_time = iter(batches), 0.0, read_clock()
    for step in range(WARM_UP_STEPS + STEPS):
        if step == WARM_UP_STEPS:
            wait_seconds, start_time = 0.0, read_clock()
        request_time = time.perf_counter()
        batch = next(iterator)
        wait_seconds += time.perf_counter() - request_time
        run_step(batch, step)
    seconds = read_clock() - start_time
    return STEPS * BATCH_SIZE / seconds, wait_seconds / seconds, start_time - creation_time


def time_peer(
    spec: ModelSpec, size: int, faces: FaceDataset, plan: ComputePlan
) -> tuple[float, float, float]:
    model = build_with_peft(spec.transformer, size).to(DEVICE)
    optimiser = torch.optim.AdamW(
        [weights for weights in model.parameters() if weights.requires_grad], fused=True
    )
    augmentation = [v2.RandomResizedCrop(size, (0.6, 1)), v2.RandomHorizontalFlip(), v2.ColorJitter(0.3, 0.3)]
    transform = v2.Compose(
        [v2.ToImage(), *augmentation, v2.JPEG((40, 100)), v2.ToDtype(torch.float32, scale=True)]
    )
    dataset = FaceDataset(faces.stores, transform=lambda image: transform(image))
    loader = DataLoader(
        dataset,
        BATCH_SIZE,
        sampler=RandomSampler(dataset, num_samples=(WARM_UP_STEPS + STEPS) * BATCH_SIZE),
        num_workers=plan.worker_count,
        pin_memory=IS_CUDA,
        multiprocessing_context="fork" if plan.worker_count else None,
    )

    def run_step(batch: dict[str, torch.Tensor], _step: int) -> None:
        images, labels = (batch[key].to(DEVICE, non_blocking=True) for key in ("image", "label"))
        with plan.autocast():
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

    return time_steps(loader, run_step)


def time_evaluation(scorer: Scorer, faces: FaceDataset) -> tuple[float, float]:
    """Return the faces per second of `eval`'s scoring, and of the network alone on a batch that is on the device."""
    images = torch.randn(FACES_PER_VIDEO, 3, *[scorer.model.input_size] * 2, device=DEVICE)
    scorer.score(faces.read_images(range(FACES_PER_VIDEO)))
    times = [read_clock()]
    score_dataset(scorer, faces)
    times.append(read_clock())
    with torch.inference_mode():
        for _ in faces.videos:
            scorer.run_model(images)
    return len(faces) / (times[1] - times[0]), len(faces.videos) * FACES_PER_VIDEO / (read_clock() - times[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="sfdt:clip" if IS_CUDA else "sfdt:dinov2")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction)
    options = parser.parse_args()
    print(f"{describe_hardware()}; on {describe_device(DEVICE)}, with batches of {BATCH_SIZE}", flush=True)
    settings = TrainSettings(model=ModelSpec(name=options.model), batch_size=BATCH_SIZE).filled()
    model = build_model(options.model, init="random").to(DEVICE)
    size = model.input_size
    model.adapt_to_crop("aligned")
    parts = resolve_parts(settings, model, DEVICE)
    total_steps = MAX_FACES // BATCH_SIZE
    plan = plan_compute(Compute(compile=options.compile), model, DEVICE, total_steps, BATCH_SIZE * 256**2)
    with create_scratch_directory("training") as directory:
        faces = write_real_faces(directory)
        source, train_step = (
            BatchSource(faces, settings, parts, model),
            TrainStep(model, settings, parts, plan),
        )
        start_seconds = time.thread_time()
        face_count = sum(len(source[step]["image"]) for step in range(640 // BATCH_SIZE))
        print(
            f"Making batches: {1000 * (time.thread_time() - start_seconds) / face_count:.2f} CPU ms per face"
        )
        with accelerate_model(model, plan):
            batches = load_batches(source, range(WARM_UP_STEPS + STEPS), DEVICE, plan.worker_count)
            result = time_steps(batches, lambda batch, step: train_step.run(batch, step, total_steps))
            batches.close()
        results = {"timm with peft": time_peer(settings.model, size, faces, plan), "ffkit": result}
        rows = [
            (name, f"{rate:,.1f}", f"{wait:.1%}", f"{start:.0f}")
            for name, (rate, wait, start) in results.items()
        ]
        print_table(
            (f"training in {plan.precision}", "faces per second", "waits for data", "warm-up, s"), rows
        )
        scorer = Scorer(model, DEVICE, precision="bf16" if plan.precision == "bf16" else "fp32")
        rate, network_rate = time_evaluation(scorer, faces)
        print(f"eval: {rate:,.1f} faces per second, {rate / network_rate:.0%} of the network's own rate")


if __name__ == "__main__":
    main()
