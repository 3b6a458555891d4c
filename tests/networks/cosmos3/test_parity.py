"""Our batch against diffusers' transformer, which takes one sample at a time and runs both towers."""

import json

import pytest
import torch
from torch.testing import assert_close

from lightning_cosmos.errors import InputError
from lightning_cosmos.networks import Cosmos3DiT, Cosmos3TextEncoder, Wan22Tokenizer, WanTokenizer
from lightning_cosmos.networks.cosmos3.files import is_of_the_text_tower
from lightning_cosmos.networks.cosmos3.releases import COSMOS3_RELEASES
from lightning_cosmos.networks.encoders.wan_vae import WanVAE
from tests import tiny_cosmos3
from tests.tiny_cosmos3 import ACTION_DIM, CHANNELS, call_diffusers

CPU = torch.device("cpu")
CAPTIONS = ["a cat", "", "a much longer caption, " * 6]
SIGMAS, FPS, DOMAINS = torch.tensor([0.25, 0.5, 0.875]), torch.tensor([24.0, 10.0, 29.97]), torch.tensor([8, 5, 8])
SOME, FIRST, ALL = [[0, 0, 0], [1, 0, 0], [1, 1, 0]], [[1, 0, 0]] * 3, [[1, 1, 1]] * 3
# The given frames, and the given rows of actions
MODES = {
    "video": (SOME, None),
    "image": ([[0]] * 3, None),
    "forward dynamics": (FIRST, [1] * 8),
    "inverse dynamics": (ALL, [0] * 8),
    "policy": (FIRST, [0] * 8),
    "policy with a state": (FIRST, [1] + [0] * 8),
}


@pytest.fixture(scope="module", params=["edge", "nano"])
def saved(request, tmp_path_factory):
    pipe, folder = tiny_cosmos3.pipeline(request.param), tmp_path_factory.mktemp(request.param)
    pipe.save_pretrained(folder)
    return pipe, str(folder)


def assert_parity(pipe, folder, mode):
    given, given_rows = (None if each is None else torch.tensor(each).bool() for each in MODES[mode])
    net = Cosmos3DiT.from_pretrained(folder, action_gen=given_rows is not None)
    generator = torch.Generator().manual_seed(0)
    x, direction = torch.randn(2, 3, CHANNELS, given.shape[1], 3, 4, generator=generator)  # an odd side
    options, state_rows = {"condition_mask": given, "fps": FPS}, int("state" in mode)
    if given_rows is not None:
        actions, action_direction = torch.randn(2, 3, len(given_rows), ACTION_DIM, generator=generator)
        options |= {"actions": actions, "action_mask": given_rows.expand(3, -1), "action_domain": DOMAINS}
    text = Cosmos3TextEncoder(source=folder).encode(CAPTIONS, CPU)
    ours = net(x, SIGMAS, text, **options, state_rows=state_rows)

    rows = []
    for i, caption in enumerate(CAPTIONS):
        ids = pipe.tokenize_prompt(caption, add_resolution_template=False, add_duration_template=False)[0]
        more = () if given_rows is None else (actions[i], given_rows, DOMAINS[i], state_rows)
        rows.append(call_diffusers(pipe, ids, x[i], SIGMAS[i].item(), given[i], FPS[i].item(), *more))
    theirs = torch.stack([video for video, _ in rows])
    if given_rows is not None:
        theirs, direction = (theirs, torch.stack([each for _, each in rows])), (direction, action_direction)
    assert_close(ours, theirs, atol=1e-5, rtol=0)

    pipe.transformer.zero_grad()
    for outputs in (ours, theirs):
        pairs = [(outputs, direction)] if given_rows is None else zip(outputs, direction, strict=True)
        sum((output * weights).mean() for output, weights in pairs).backward()
    for name, weight in net.named_parameters():
        expected = pipe.transformer.get_parameter(name).grad
        expected = torch.zeros_like(weight) if expected is None else expected
        assert expected.any() or name.startswith(("proj_out", "action_proj_out")), name
        assert_close(weight.grad, expected, atol=1e-5 * expected.abs().max().item(), rtol=0, msg=name)


@pytest.mark.parametrize("mode", MODES)
def test_outputs_and_gradients_match_for_captions_of_different_lengths(saved, mode):
    assert_parity(*saved, mode)


def test_the_settings_that_no_release_uses_are_followed_too(tmp_path):
    settings = {"enable_fps_modulation": False, "unified_3d_mrope_reset_spatial_ids": False, "timestep_scale": 0.002}
    settings |= {"unified_3d_mrope_temporal_modality_margin": 7, "use_und_k_norm_for_gen": False}
    pipe = tiny_cosmos3.pipeline(**settings, rope_axes_dim=None, rope_scaling={"mrope_section": [5, 1, 2]})
    pipe.save_pretrained(tmp_path)
    file = tmp_path / "transformer/config.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), "rope_axes_dim": None, "unknown": 1}))
    assert_parity(pipe, str(tmp_path), "policy")


def test_the_released_sizes_have_diffusers_names_and_half_of_its_weights():
    from diffusers import Cosmos3OmniTransformer

    edge = {"hidden_size": 2048, "intermediate_size": 9216, "num_hidden_layers": 28, "num_attention_heads": 16}
    edge["vocab_size"] = 131072
    with torch.device("meta"):
        theirs = Cosmos3OmniTransformer(**edge, **tiny_cosmos3.KINDS["edge"], action_gen=True, action_dim=64)
        ours, without_actions = Cosmos3DiT(action_gen=True), Cosmos3DiT()
    shapes = {name: weight.shape for name, weight in theirs.state_dict().items() if not is_of_the_text_tower(name)}
    del shapes["norm.weight"], shapes["lm_head.weight"]
    assert {name: weight.shape for name, weight in ours.state_dict().items()} == shapes
    assert sum(weight.numel() for weight in without_actions.parameters()) == pytest.approx(1.415e9, rel=1e-3)
    with torch.device("meta"):
        nano, whole_nano = Cosmos3DiT(**COSMOS3_RELEASES["nvidia/cosmos3-nano"].architecture), Cosmos3OmniTransformer()
    assert sum(weight.numel() for weight in nano.parameters()) == pytest.approx(6.965e9, rel=1e-3)
    for release, model in zip(COSMOS3_RELEASES.values(), (theirs, whole_nano), strict=True):
        tower = sum(weight.numel() for name, weight in model.named_parameters() if is_of_the_text_tower(name))
        assert tower == pytest.approx(release.text_parameters, rel=0.01)
    assert ours.tokens((31, 30, 52)) == 12090
    assert ours.training_flops((31, 30, 52), 1024) == pytest.approx(211e12, rel=0.01)


@pytest.mark.parametrize("system_prompt", [False, True])
@pytest.mark.parametrize("clip", [(93, 256, 320, 29.97), (1, 640, 480, 0.0)], ids=["video", "image"])
def test_prose_gets_the_pipelines_tokens(saved, clip, system_prompt):
    pipe, encoder = saved[0], Cosmos3TextEncoder(source=saved[1], system_prompt=system_prompt)
    encoder.model(CPU)
    for caption in ("A cat", "A cat...", "Qué?", "", ".", "{not json", "{{ 1 + 1 }} {0}"):
        ours = [encoder._ids(encoder.worded(caption, clip, negative)) for negative in (False, True)]
        assert ours == list(pipe.tokenize_prompt(caption, caption, *clip, use_system_prompt=system_prompt))


def test_json_is_put_on_one_line_and_a_long_caption_is_cut_before_its_ending(saved, caplog):
    encoder = Cosmos3TextEncoder(source=saved[1], max_length=40)
    laid_out = ' {\r\n  "subjects":["caf\\u00e9", "猫"],\n\t"fps" : 24}\n'
    assert encoder.worded(laid_out, (9, 16, 16, 24.0)) == '{"subjects": ["café", "猫"], "fps": 24}'
    assert len(encoder.encode_one("long " * 20, CPU)) == 40
    whole = saved[0].tokenize_prompt("long " * 20)[0]
    assert encoder._ids("long " * 20) == whole[:38] + whole[-2:]
    assert caplog.text.count("is cut to 38") == 1


@pytest.mark.parametrize(
    "broken", ['{"subjects": ["cat"],}', "{'fps': 24}", '```json\n{"fps": 24}\n```', '[{"fps": 24}]']
)
def test_json_that_is_read_as_prose_gets_one_warning(saved, caplog, broken):
    encoder, clip = Cosmos3TextEncoder(source=saved[1]), (9, 16, 16, 24.0)
    encoder.encode([encoder.worded(caption, clip) for caption in ('{"fps": 24}', "{red|blue} cat")], CPU)
    assert "read as prose" not in caplog.text
    encoder.encode([encoder.worded(broken, clip)] * 2, CPU)
    assert caplog.text.count("read as prose") == 1


@pytest.mark.parametrize("frames, budget", [(1, 2**40), (13, 2**40), (13, 1)])
def test_the_wan22_vae_gives_diffusers_latents_and_pixels(frames, budget):
    model = tiny_cosmos3.vae()
    mean, std = (torch.tensor(model.config[f"latents_{name}"]).view(-1, 1, 1, 1) for name in ("mean", "std"))
    pixels = torch.randint(256, (2, 3, frames, 32, 48), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    latents = (model.encode(pixels / 127.5 - 1).latent_dist.mode() - mean) / std
    assert_close(WanVAE(model).encode(pixels, budget), latents, atol=2e-5, rtol=0)
    expected = (model.decode(latents * std + mean).sample + 1) * 127.5
    assert_close(WanVAE(model).decode(latents, budget).float(), expected, atol=0.51, rtol=0)
    assert ((expected > 1) & (expected < 254)).float().mean() > 0.8


def test_parts_that_do_not_belong_together_are_refused(saved):
    folder, x, sigma = saved[1], torch.zeros(1, CHANNELS, 1, 2, 2), torch.ones(1)
    net = Cosmos3DiT.from_pretrained(folder)
    text = torch.ones(1, 3, net.text_width)
    assert Wan22Tokenizer(source=folder).channels == CHANNELS
    for call, message in [
        (lambda: WanTokenizer(source=folder).model(CPU), "set --model.tokenizer to Wan22Tokenizer"),
        (lambda: Cosmos3DiT.from_pretrained(folder, rope_theta=10.0), "rope_theta is 10.0 here"),
        (lambda: Cosmos3DiT.from_pretrained(f"{folder}/vae"), "holds no Cosmos3OmniTransformer"),
        (lambda: Wan22Tokenizer(source=f"{folder}/transformer").channels, "holds no vae"),
        (lambda: Cosmos3DiT(num_key_value_heads=3), "must divide"),
        (lambda: net(x, sigma, text[..., :16]), "Cosmos3TextEncoder"),
        (lambda: net(x[:, :3], sigma, text), "Wan22Tokenizer"),
        (lambda: net(x, sigma, text, actions=torch.zeros(1, 4, ACTION_DIM)), "action_gen"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
