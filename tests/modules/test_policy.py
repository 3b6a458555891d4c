import colorsys
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageEnhance
from scipy import stats

from lightning_cosmos import InputError
from lightning_cosmos.contracts import derive_seed
from lightning_cosmos.data.episodes.samples import future_value
from lightning_cosmos.diffusion import PolicyEDM
from lightning_cosmos.modules import Augmentation, PolicyModule
from lightning_cosmos.modules.policy.augmentation import uniform_draws
from lightning_cosmos.networks import HashTextEncoder, Network, WanTokenizer
from lightning_cosmos.robots import Robot
from lightning_cosmos.slots import Slot, read_back, tiled
from tests import tiny_models

NONE = {"crop_area": 1.0, "rotation": 0, "brightness": 0, "contrast": 0, "saturation": 0, "hue": 0}
STATISTICS = {"actions_min": [0, -4], "actions_max": [10, 4], "proprio_min": [1, 7, 0], "proprio_max": [3, 7, 1]}


def test_a_chunk_is_tiled_and_read_back_as_in_nvidias_code():
    frame = tiled(torch.tensor([[[1, 2], [3, 4]]]), torch.empty(1, 2, 1, 5))
    assert frame[0, :, 0].tolist() == [[1, 2, 3, 4, 1], [2, 3, 4, 1, 2]]
    assert read_back(torch.arange(10.0).view(1, 2, 1, 5), Slot("action", 2, 2)).tolist() == [[[2, 3], [4, 5]]]


def test_values_are_those_of_nvidias_code():
    assert [future_value(5, min(t + 2, 4), 0.9, True) for t in range(5)] == pytest.approx([0.62, 0.8, 1, 1, 1])
    assert future_value(5, 2, 0.9, False) == -1


def test_the_sampler_visits_the_levels_and_ends_where_nvidias_does():
    calls = []

    class Shrinking(PolicyEDM):
        def denoise(self, net, x, sigma_BT, latents, given_BT):
            calls.append((sigma_BT.item(), x.item()))
            return x / (1 + sigma_BT**2)

    def sample(steps):
        calls.clear()
        one = torch.ones(1, 1, dtype=torch.float64)
        return Shrinking().sample(None, one, one, one < 0, steps).item()

    assert sample(5) == pytest.approx(0.241111, abs=1e-6) and calls[-1][1] == pytest.approx(4.098890, abs=1e-6)
    assert [sigma for sigma, _ in calls] == pytest.approx([80, 42.2911, 20.9724, 9.6183, 4], abs=1e-4)
    assert sample(1) == pytest.approx(80 / 6401) and len(calls) == 1
    assert sample(2) != pytest.approx(80 / 6401) and len(calls) == 2


@given(st.tuples(*[st.integers(1, 6)] * 3), st.integers(1, 9), st.integers(1, 9), st.integers(0, 99))
def test_read_back_undoes_injection(shape, rows, width, seed):
    if rows * width > math.prod(shape):
        shape = (rows * width, *shape[1:])
    values = torch.randn(2, rows, width, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    frame = tiled(values, torch.empty(2, *shape))
    assert all(np.array_equal(frame[n], np.resize(values[n].numpy(), shape)) for n in range(2))
    torch.testing.assert_close(read_back(frame, Slot("action", rows, width)), values)


def test_noise_levels_are_the_mixture_scaled_by_the_frames():
    normals = torch.randn(20_000, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)

    def cdf(sigma):
        return 0.7 * stats.lognorm(1.2, scale=4).cdf(sigma) + 0.3 * stats.uniform(1, 84).cdf(sigma)

    assert stats.kstest(PolicyEDM().noise_levels(normals, 9).numpy() / 3, cdf).pvalue > 0.01


class Recording(Network):
    """Predicts zero, and keeps what it was shown."""

    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.zeros(()))

    def forward(self, x, timestep, text, *, condition_mask, padding_mask):
        self.seen = x, timestep, condition_mask
        return x * self.gain


def policy(cameras=("wrist", "front"), size=4, past=0, **options):
    options = {"augmentation": Augmentation(**NONE), "net": Recording(), **options}
    module = PolicyModule(text_encoder=HashTextEncoder(dim=16), **options)
    sizes = {"height": size, "width": size, "past_frames": past, "past_states": past}
    module.robot = Robot(
        cameras=list(cameras), state={"s": 3}, action_width=2, chunk_size=2, statistics=STATISTICS, **sizes
    )
    return module


def batch_for(module, kinds=(0, 1, 2)):
    robot, B, kinds, random = module.robot, len(kinds), torch.tensor(kinds), torch.Generator().manual_seed(0)
    count = len(module.frames.places("picture", "future_picture"))
    return {
        "video": torch.randint(256, (B, 3, count, robot.height, robot.width), generator=random, dtype=torch.uint8),
        "actions": torch.tensor([[5.0, 4], [20, 0]]).expand(B, 2, 2),
        "proprio": torch.tensor([1.0, 7, 1]).expand(B, 1 + robot.past_states, 3),
        "future_proprio": torch.tensor([2.0, 7.5, 0]).expand(B, 3),
        "value_function_return": torch.full((B,), 0.25),
        "world_model_sample_mask": kinds == 1,
        "value_function_sample_mask": kinds == 2,
        "sample_seed": list(range(B)),
    }


def bits(rows):
    return ["".join(str(int(value)) for value in row) for row in rows]


def test_frames_hold_normalised_vectors_and_pictures_in_order():
    module = policy()
    batch = batch_for(module)
    latents = module.model_inputs(batch).latents[0].transpose(0, 1)
    for place, vector in {
        0: [-1, 0, 1],
        3: [0, 1, 3, 0],
        4: [0, 0, -1],
        7: [0.25],
    }.items():  # unclipped; constants are 0
        np.testing.assert_allclose(latents[place], np.resize(vector, (3, 4, 4)), atol=1e-6)
    torch.testing.assert_close(latents[[1, 2, 5, 6]], batch["video"][0].transpose(0, 1) / 127.5 - 1)
    assert module.frames.vector(latents.transpose(0, 1)[None], "future_proprio").tolist() == [[[2, 7, 0]]]
    assert module.frames.vector(latents.transpose(0, 1)[None], "value").item() == 0.625


@pytest.mark.parametrize(
    "options, given_frames, weights",
    [
        ({}, "11100000 11110000 11111110", "11111111 11111111 11111111"),
        (
            {"mask_current_state_action_for_value_prediction": True},
            "11100000 11110000 00001110",
            "11111111 11111111 00000001",
        ),
        ({"mask_future_state_for_qvalue_prediction": True}, "11100000 11110000 11110000", "11111111 11111111 00000001"),
        (
            {"mask_loss_for_action_future_state_prediction": True},
            "11100000 11110000 11111110",
            "00010000 00001110 00000001",
        ),
        ({"action_loss_multiplier": 5}, "11100000 11110000 11111110", "11151111 11151111 11151111"),
        ({"value": False}, "1110000 1111000 1111000", "1111111 1111111 1111111"),
        (
            {"future_state": False, "future_pictures": False, "past": 1},
            "1111100 1111110 1111110",
            "1111111 1111111 1111111",
        ),
    ],
)
def test_each_kind_of_sample_gives_and_scores_its_frames(options, given_frames, weights):
    module = policy(**options)
    inputs = module.model_inputs(batch_for(module))
    assert (bits(inputs.given), bits(inputs.weights)) == (given_frames.split(), weights.split())


def test_the_loss_and_the_metrics_follow_the_formulas():
    module = policy(action_loss_multiplier=3)
    batch = batch_for(module, (0, 1, 0))
    scores, x0 = module.loss(batch), module.model_inputs(batch).latents.double()
    scaled, t, given_BT = module.net.seen
    assert not t[given_BT].any() and t[~given_BT].all()
    # With a prediction of zero, D is the network's input, and the weight is 1 / t^2.
    error = (scaled - x0).transpose(1, 2).flatten(2)
    assert not error[given_BT].any()
    weighted = error.square().mean(2) / t[:, -1:].double() ** 2 * torch.tensor([1, 1, 1, 3, 1, 1, 1, 1])
    assert scores.pop("edm_loss").item() == pytest.approx(weighted.mean().item(), rel=1e-4)
    assert scores.pop("loss").item() == pytest.approx(10 * weighted.mean().item(), rel=1e-4)
    parts = {"action": 3, "future_proprio": 4, "future_wrist_image": 5, "future_image": 6, "value": 7}
    for group, rows, names in (("demo", [0, 2], parts), ("world_model", [1], list(parts)[1:])):
        for name in names:
            for measure, power in (("mse", 2), ("l1", 1)):
                mean, samples = scores.pop(f"{group}_sample_{name}_{measure}_loss")
                expected = error[rows, parts[name]].abs().pow(power).mean().item()
                assert (mean.item(), samples.item()) == pytest.approx((expected, len(rows)), rel=1e-4)
    assert {key: mean.samples.item() for key, mean in scores.items()} == {
        "value_function_sample_value_mse_loss": 0,
        "value_function_sample_value_l1_loss": 0,
    }


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    tiny_models.vae().save_pretrained(folder := tmp_path_factory.mktemp("vae"))
    return WanTokenizer(source=str(folder))


@pytest.mark.parametrize("cameras, frames, given_frames", [(2, 9, 4), (3, 11, 5)])
def test_the_released_layouts_have_their_sizes(wan, cameras, frames, given_frames):
    module = policy("abc"[:cameras], 16, tokenizer=wan)
    inputs = module.model_inputs(batch_for(module, [0]))
    assert inputs.latents.shape == (1, 16, frames, 2, 2) and inputs.given.sum() == given_frames


@torch.no_grad()
def test_the_vae_sees_one_clip_and_acting_needs_only_its_start(wan):
    module, vae = policy(size=16, tokenizer=wan).eval(), tiny_models.vae()
    batch = batch_for(module, [0])
    clip = torch.zeros(1, 3, 33, 16, 16)
    for number, slot in enumerate((2, 3, 6, 7)):
        clip[:, :, 4 * slot - 3 : 4 * slot + 1] = batch["video"][:, :, number : number + 1]
    mean, std = (torch.tensor(values).view(16, 1, 1, 1) for values in (vae.config.latents_mean, vae.config.latents_std))
    raw = vae.encode(clip / 127.5 - 1).latent_dist.mean
    latents = module.model_inputs(batch).latents
    torch.testing.assert_close(latents[:, :, [0, 2, 3, 6, 7]], ((raw - mean) / std)[:, :, [0, 2, 3, 6, 7]])

    torch.testing.assert_close(module.observed(batch, False)[0][:, :, :4], latents[:, :, :4])
    decoded = module.frames.decoded(latents, module.observed(batch, True)[1], "future_picture")
    expected = (vae.decode(raw).sample[:, :, [21, 25]] + 1) * 127.5
    assert (decoded - expected).abs().max() <= 0.51


def test_what_cannot_work_is_refused():
    with pytest.raises(InputError, match="4 numbers does not fit in a latent frame of 3"):
        batch_for(policy(size=1))
    with pytest.raises(InputError, match="has no actions"):
        policy().loss({"video": torch.zeros(1, 3, 4, 4, 4)})
    with pytest.raises(InputError, match="Train it on an EpisodeDataModule"):
        PolicyModule(net=Recording()).loss({"actions": 1})
    with pytest.raises(InputError, match="cosmos rollout"):
        policy().generate("a clip")


PICTURE = np.asarray(
    Image.fromarray(np.random.RandomState(0).randint(256, size=(14, 14, 3), dtype="u1")).resize((224, 224))
)


def augmented(draws, **settings):
    pixels = torch.tensor(PICTURE).permute(2, 0, 1)[None, :, None].expand(1, 3, 2, 224, 224)
    result = Augmentation(**NONE | settings).pictures(pixels, draws and torch.tensor([draws]))
    assert torch.equal(result[:, :, 0], result[:, :, 1])
    return result[0, :, 0].permute(1, 2, 0).numpy().astype(float)


@pytest.mark.parametrize("draws, left, top", [(None, 6, 6), ([-1.0, 1, 0, 0, 0, 0, 0], 0, 12)])
def test_a_crop_is_212_pixels_resized_back(draws, left, top):
    crop = torch.tensor(PICTURE[top : top + 212, left : left + 212]).permute(2, 0, 1)[None].float()
    expected = F.interpolate(crop, 224, mode="bilinear", antialias=True)[0].permute(1, 2, 0).numpy()
    assert abs(augmented(draws, crop_area=0.9) - expected).max() <= 0.51


def test_rotation_is_pillows_with_black_corners():
    ours = augmented([0.0, 0, 1, 0, 0, 0, 0], rotation=5)
    expected = np.asarray(Image.fromarray(PICTURE).rotate(5, Image.Resampling.BILINEAR))
    assert abs(ours - expected).mean() < 0.6 and not ours[0, 0].any()


@pytest.mark.parametrize("draw", [-1.0, 0.7])
def test_colours_change_as_in_pillow_and_colorsys(draw):
    image = Image.fromarray(PICTURE)
    for change, amount in ((ImageEnhance.Brightness, 0.3), (ImageEnhance.Contrast, 0.4), (ImageEnhance.Color, 0.5)):
        image = change(image).enhance(1 + amount * draw)
    assert abs(augmented([draw] * 7, brightness=0.3, contrast=0.4, saturation=0.5) - np.asarray(image)).max() <= 4
    hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in PICTURE[::8, ::8].reshape(-1, 3).tolist()]
    turned = [colorsys.hsv_to_rgb((h + 0.05 * draw) % 1, s, v) for h, s, v in hsv]
    assert abs(augmented([draw] * 7, hue=0.05)[::8, ::8].reshape(-1, 3) - turned).max() <= 0.51


def test_augmentation_belongs_to_the_sample_and_to_training():
    draws = uniform_draws([derive_seed(n) for n in range(50_000)], 7, torch.device("cpu"))
    assert min(stats.kstest(column, stats.uniform(-1, 2).cdf).pvalue for column in draws.T.numpy()) > 0.001
    assert abs(np.corrcoef(draws.T) - np.eye(7)).max() < 0.02
    module = policy(size=16, augmentation=Augmentation(state_noise=0.1))
    batch = batch_for(module)
    whole, last = (module.model_inputs(each).latents for each in (batch, {k: v[2:] for k, v in batch.items()}))
    assert torch.equal(whole[2:], last) and not torch.equal(whole[0, :, 0], whole[1, :, 0])
    assert torch.equal(whole[0, :, 3:5], whole[1, :, 3:5])  # the targets get no noise
    seen = module.eval().model_inputs(batch).latents
    assert torch.equal(seen[:, :, :3], module.observed(batch, False)[0][:, :, :3]) and not torch.equal(seen, whole)
