import pytest
import torch

from lightning_cosmos.media.frames import read_frames
from tests.footage import CLIPS, footage
from tests.media.clips import write_clip

CAPTION = '<script>alert("x")</script> & <b>bikes</b> 自転車'


@pytest.fixture(scope="session")
def clips(tmp_path_factory):
    """Real footage, cut into 24 short clips."""
    root = tmp_path_factory.mktemp("clips")
    for name in CLIPS:
        for number, frames in enumerate(read_frames(footage(name), range(48), (32, 32)).reshape(8, 6, 32, 32, 3)):
            write_clip(root / f"{name[:4]} <i>{number}.mp4", frames)
            (root / f"{name[:4]} <i>{number}.txt").write_text(f"{CAPTION} {name}", "utf-8")
    return root


@pytest.fixture(scope="session")
def dino(tmp_path_factory):
    """A tiny random model in DINOv2's layout."""
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    config = Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, patch_size=56, image_size=224)
    Dinov2Model(config).save_pretrained(folder := tmp_path_factory.mktemp("dino"))
    return str(folder)
