import numpy as np

from tests.data.episodes.numbered import actions_of, camera_in, code, number_in, state_of


def assert_aligned(dataset, numbers=None):
    """Each step's pictures, state and actions are its own, whether read whole or at random."""
    assert dataset.episodes
    for episode, number in zip(dataset.episodes, numbers or [it.number for it in dataset.episodes], strict=True):
        (actions, state), last = dataset.steps(episode), episode.frames - 1
        assert actions.dtype == state.dtype == np.float32
        np.testing.assert_array_equal(actions, actions_of(number, episode.frames, sum(dataset.action_widths.values())))
        np.testing.assert_array_equal(state, state_of(number, episode.frames, sum(dataset.state_widths.values())))
        for order, (camera, size) in enumerate(dataset.cameras.items()):
            for frames in [range(episode.frames), [0, 0, last, last], *([frame] for frame in range(last, -1, -1))]:
                pictures = dataset.pictures(episode, camera, frames)
                assert pictures.shape == (len(frames), *size, 3) and pictures.dtype == np.uint8
                assert [number_in(picture) for picture in pictures] == [code(number, frame) for frame in frames]
                assert {camera_in(picture) for picture in pictures} == {order}
