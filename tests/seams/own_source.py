"""A sample source from outside the package, with three buckets and a key of its own."""

import torch

from lightning_cosmos.data import SampleSource


class Fades(SampleSource):
    """Noisy grey clips whose brightness is their `pose`."""

    def __init__(self, count: int = 30):
        self.count = count

    def __len__(self):
        return self.count

    def bucket(self, index):
        return f"{2 + index % 3} frames"

    def load(self, index, seed):
        generator = torch.Generator().manual_seed(seed)
        pose = torch.rand(1, generator=generator)
        pixels = 240 * pose + 15 * torch.rand(3, 2 + index % 3, 8, 8, generator=generator)
        return {"video": pixels.to(torch.uint8), "ai_caption": f"clip {index}", "pose": pose}
