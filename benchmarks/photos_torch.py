"""A folder of photos to a table of ResNet-50's likeliest classes, as a PyTorch user would write it.

    python benchmarks/photos_torch.py nvjpeg|pillow FOLDER --out TABLE

It computes in float16, channels last, on random weights. `photo_job.py` times it.
"""

import argparse
import csv
import os
from pathlib import Path

import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision.io import ImageReadMode, decode_jpeg, read_file
from torchvision.models import resnet50
from torchvision.transforms.v2 import functional

BATCH, TOP = 256, 5
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def framed(picture: torch.Tensor | Image.Image) -> torch.Tensor:
    return functional.center_crop(functional.resize(picture, [256]), [224])


class Photos(Dataset):
    def __init__(self, files: list[Path], decodes: bool) -> None:
        self.files, self.decodes = files, decodes

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, number: int) -> torch.Tensor:
        if not self.decodes:
            return read_file(str(self.files[number]))
        return functional.pil_to_tensor(framed(Image.open(self.files[number]).convert("RGB")))


def joined(files: list[torch.Tensor]) -> tuple[torch.Tensor, list[int]]:
    """One tensor passes between processes much faster than many."""
    return torch.cat(files), [len(file) for file in files]


@torch.inference_mode()
def main(decoder: str, folder: str, table: str) -> None:
    files, cores = sorted(Path(folder).glob("*.jpg")), len(os.sched_getaffinity(0))
    if decoder == "pillow":
        loader = DataLoader(Photos(files, True), BATCH, num_workers=cores, pin_memory=True)
    else:
        loader = DataLoader(Photos(files, False), BATCH, num_workers=4, collate_fn=joined)
    batches = iter(loader)
    model = resnet50().eval().to("cuda", torch.float16, memory_format=torch.channels_last)
    mean, std = (255 * torch.tensor(v, device="cuda").half()[:, None, None] for v in (MEAN, STD))
    found = []
    for batch in batches:
        if decoder == "pillow":
            pixels = batch.cuda(non_blocking=True)
        else:
            pictures = decode_jpeg(list(batch[0].split(batch[1])), ImageReadMode.RGB, device="cuda")
            pixels = torch.stack([framed(picture) for picture in pictures])
        values = ((pixels.half() - mean) / std).contiguous(memory_format=torch.channels_last)
        found.append(model(values).float().softmax(1).topk(TOP))
    chances, classes = (torch.cat(column).tolist() for column in zip(*found, strict=True))
    with Path(table).open("w", newline="") as file:
        rows = zip(files, classes, chances, strict=True)
        csv.writer(file).writerows([photo.name, *best, *odds] for photo, best, odds in rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("decoder", choices=["nvjpeg", "pillow"])
    parser.add_argument("folder")
    parser.add_argument("--out", dest="table", required=True)
    main(**vars(parser.parse_args()))
