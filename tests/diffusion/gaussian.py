"""Data drawn from N(MEAN, STD^2), for which the best denoiser and the sampler's ODE have closed forms."""

import torch

MEAN, STD = 0.3, 0.8


def posterior_mean(x, alpha, sigma, scale=1.0):
    mean, variance = MEAN * scale, (STD * scale) ** 2
    return mean + alpha * variance / (alpha**2 * variance + sigma**2) * (x - alpha * mean)


def transported(x, start, end, scale=1.0):
    """Where the ODE takes x between two (alpha, sigma): it keeps the number of standard deviations from the mean."""
    deviations = [((alpha * STD * scale) ** 2 + sigma**2) ** 0.5 for alpha, sigma in (start, end)]
    return end[0] * MEAN * scale + (x - start[0] * MEAN * scale) * deviations[1] / deviations[0]


def table(scaling, sigma, d):
    """c_skip, c_out, c_in, c_noise and the loss weight, as Cosmos defines them."""
    if scaling == "rectified_flow":
        t = sigma / (1 + sigma)
        return 1 - t, -t, 1 - t, t, (1 + sigma) ** 2 / sigma**2
    total = sigma**2 + d**2
    return d**2 / total, sigma * d / total.sqrt(), 1 / total.sqrt(), sigma.log() / 4, total / (sigma * d) ** 2


def best_edm_net(scaling, d):
    def net(scaled, c_noise):
        sigma = (c_noise / (1 - c_noise) if scaling == "rectified_flow" else (4 * c_noise).exp())[
            :, None, :, None, None
        ]
        c_skip, c_out, c_in, _, _ = table(scaling, sigma, d)
        return (posterior_mean(scaled / c_in, 1.0, sigma, d) - c_skip * scaled / c_in) / c_out

    return net


def best_flow_net(x, timestep):
    sigma = timestep[:, None, :, None, None]
    return (x - posterior_mean(x, 1 - sigma, sigma)) / sigma


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
