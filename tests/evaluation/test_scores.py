"""Each score against another library's, or its definition."""

import itertools

import numpy as np
import pytest
import torch
from scipy import linalg
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from lightning_cosmos import InputError
from lightning_cosmos.evaluation.comparison import difference
from lightning_cosmos.evaluation.continuations import Continuation
from lightning_cosmos.evaluation.distances import distances, frechet_distance
from lightning_cosmos.evaluation.features import FrameFeatures
from lightning_cosmos.evaluation.pixels import pixel_scores
from lightning_cosmos.evaluation.statistics import mean_of
from lightning_cosmos.media.frames import read_frames
from tests.footage import CLIPS, footage
from tests.tiny_models import t5


def as_clip(frames):
    return torch.from_numpy(frames.copy()).permute(3, 0, 1, 2)


def scikit_scores(frames, truth):
    pairs = zip(truth, frames, strict=True)
    ssim = np.mean([structural_similarity(true, frame, channel_axis=-1) for true, frame in pairs])
    return {"psnr": peak_signal_noise_ratio(truth, frames), "ssim": ssim}


@pytest.mark.parametrize("name, size", zip(CLIPS, [(72, 128), (7, 9), (65, 47)], strict=True))
def test_psnr_and_ssim_are_scikit_images(name, size):
    frames = read_frames(footage(name), [0, 1, 2, 8, 9, 10], size)
    ours, theirs = pixel_scores(as_clip(frames[3:]), as_clip(frames[:3])), scikit_scores(frames[3:], frames[:3])
    assert ours["psnr"] == pytest.approx(theirs["psnr"], abs=1e-5)
    assert ours["ssim"] == pytest.approx(theirs["ssim"], abs=1e-9)


def test_a_perfect_clip_has_a_finite_psnr_and_a_tiny_one_no_ssim():
    clip = torch.full((3, 2, 4, 4), 9, dtype=torch.uint8)
    assert pixel_scores(clip, clip) == {"psnr": 60}


@pytest.mark.parametrize(
    "given, new, repeated",
    [([0, 1], [2, 3, 4], [1, 1, 1]), ([0, 4], [1, 2, 3], [0, 0, 0]), ([1, 3], [0, 2, 4], [1, 1, 3])],
)
def test_only_generated_frames_count_beside_the_last_given_one(given, new, repeated):
    truth, made = read_frames(footage(CLIPS[0]), range(10), (24, 32)).reshape(2, 5, 24, 32, 3)
    scores = Continuation(
        as_clip(truth), as_clip(made), torch.isin(torch.arange(5), torch.tensor(given)), False
    ).scores()
    baseline = {f"repeat_{name}": value for name, value in scikit_scores(truth[repeated], truth[new]).items()}
    assert scores == pytest.approx(scikit_scores(made[new], truth[new]) | baseline)


@pytest.mark.parametrize("rows", [4, 40])
def test_the_frechet_distance_with_fewer_and_more_rows_than_columns(rows):
    generator = np.random.default_rng(0)
    a, b = generator.normal(size=(rows, 6)), generator.normal(1, 2, size=(rows, 6)) @ generator.normal(size=(6, 6))
    overlap = np.sqrt(linalg.eigvals(np.cov(a.T) @ np.cov(b.T))).real.sum()
    expected = np.square(a.mean(0) - b.mean(0)).sum() + np.trace(np.cov(a.T) + np.cov(b.T)) - 2 * overlap
    assert frechet_distance(torch.tensor(a), torch.tensor(b)) == pytest.approx(expected, rel=1e-6)


def test_the_kernel_distance_is_the_mean_over_pairs_from_different_files():
    generator = torch.Generator().manual_seed(0)
    features = {file: tuple(torch.randn(2, rows, 5, generator=generator)) for file, rows in zip("abcd", (1, 3, 2, 3))}  # noqa: B905

    def by_definition(files):
        def k(x, y):
            return (x @ y / 5 + 1) ** 3

        frames = [(file, x, y) for file in files for x, y in zip(*features[file], strict=True)]
        pairs = [(one[1:], other[1:]) for one, other in itertools.permutations(frames, 2) if one[0] != other[0]]
        return np.mean([k(x, u) + k(y, v) - k(x, v) - k(y, u) for (x, y), (u, v) in pairs])

    kernel = distances(features)["dino_kernel"]
    assert (kernel.value, kernel.without["b"]) == pytest.approx((by_definition("abcd"), by_definition("acd")), rel=1e-4)


def test_frames_are_prepared_as_by_transformers(dino):
    from transformers import BitImageProcessorPil

    frames, features = read_frames(footage(CLIPS[0]), [0], (272, 400)), FrameFeatures(dino)
    seen = []
    features.model.register_forward_pre_hook(lambda _, args, kwargs: seen.append(kwargs), with_kwargs=True)
    assert features(as_clip(frames)).shape == (1, 8)
    released = {"size": {"shortest_edge": 256}, "image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
    expected = BitImageProcessorPil(**released)(frames[0], return_tensors="pt").pixel_values
    torch.testing.assert_close(seen[0]["pixel_values"], expected, rtol=0, atol=0.02)  # one level of 255


def test_a_model_of_another_kind_is_refused(tmp_path):
    t5()[0].save_pretrained(tmp_path)
    with pytest.raises(InputError, match="is no DINOv2 model"):
        FrameFeatures(str(tmp_path))


@pytest.mark.parametrize(
    "name, scores, verdict",
    [
        ("val_loss", [0.9, 4.91, 8.89], "better"),  # though the files differ far more than the models
        ("psnr", [0.9, 4.91, 8.89], "worse"),
        ("val_loss", [0.5, 5.4, 8.9], "within noise"),
        ("val_loss", [1.0, 5.0, 9.0], "within noise"),
        ("val_loss", [1.0, float("nan"), 9.0], "not finite"),
        ("val_loss", [0.1], "too few files"),
    ],
)
def test_verdicts(name, scores, verdict):
    own, other = (mean_of(zip("abc", each[: len(scores)], strict=False)) for each in (scores, [1.0, 5.0, 9.0]))
    assert difference(name, own, other)["verdict"] == verdict
