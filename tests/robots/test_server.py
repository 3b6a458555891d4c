"""The real command, driven by openpi's own client and by plain HTTP."""

import json
import re
import shutil
import signal
import socket
from contextlib import contextmanager

import json_numpy
import numpy as np
import pytest
import requests
from openpi_client import action_chunk_broker, msgpack_numpy, websocket_client_policy
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from lightning_cosmos.cli.main import main
from lightning_cosmos.data.episodes.world import CAMERA, STATE
from lightning_cosmos.robots import load_policy
from lightning_cosmos.runs import export_run
from tests.commands import finish, started
from tests.robots.runs import fit, observation

KEY = "a-test-key"
AUTHORISED = {"Authorization": f"Api-Key {KEY}"}
SEEN = observation() | {"seed": 3}

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # openpi-client's use of websockets


@pytest.fixture(scope="module", autouse=True)
def _without_proxies():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        yield


def port_of(process):
    lines = []
    while not (match := re.search(r"Serving on ws://127.0.0.1:(\d+) ", line := process.stdout.readline())):
        assert line, lines
        lines.append(line)
    return int(match[1])


@contextmanager
def serving(*options, **env):
    with started("-m", "lightning_cosmos", "serve", *options, "--port=0", env=env) as process:
        yield port_of(process)
        process.send_signal(signal.SIGTERM)
        assert "Traceback" not in finish(process)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The port of a server on an export whose run and dataset are gone, and what the run predicted."""
    folder = tmp_path_factory.mktemp("served")
    expected = load_policy(fit(folder / "run")).predict(SEEN, seed=3)
    export_run(folder / "run", folder / "export")
    shutil.rmtree(folder / "run")
    with serving(folder / "export", "--max_message_mb=1", COSMOS_API_KEY=KEY) as port:
        yield port, expected


def client(port):
    return websocket_client_policy.WebsocketClientPolicy("127.0.0.1", port, api_key=KEY)


def post(port, body, headers=AUTHORISED):
    return requests.post(f"http://127.0.0.1:{port}/act", data=body, headers=headers, timeout=30)


@pytest.mark.parametrize(
    "fields",
    [
        SEEN,
        {
            "observation/image": SEEN[CAMERA],
            "observation/state": SEEN[STATE],
            "prompt": SEEN["task"],
            "seed": np.int64(3),
        },
        {"images": {"top": SEEN[CAMERA].transpose(2, 0, 1)}, "state": SEEN[STATE], "prompt": SEEN["task"], "seed": 3},
        {"image": SEEN[CAMERA], "state": SEEN[STATE].tolist(), "task": SEEN["task"], "seed": 3},
    ],
)
def test_openpis_client_gets_the_policys_actions(served, fields):
    port, expected = served
    reply = client(port).infer(fields)
    np.testing.assert_array_equal(reply["actions"], expected["actions"], strict=True)
    assert reply["value"] == expected["value"] and reply["server_timing"]["infer_ms"] > 0


def test_its_broker_steps_through_a_chunk_and_each_request_has_new_noise(served):
    port, expected = served
    assert (robot := client(port)).get_server_metadata()["cameras"] == [CAMERA]
    broker = action_chunk_broker.ActionChunkBroker(robot, 4)
    np.testing.assert_array_equal([broker.infer(SEEN)["actions"] for _ in range(4)], expected["actions"])
    assert not np.array_equal(*(robot.infer(observation())["actions"] for _ in range(2)))


def test_act_takes_arrays_lists_and_encoded_bodies(served):
    port, expected = served
    fields = {"primary_image": SEEN[CAMERA], "proprio": SEEN[STATE], "task_description": SEEN["task"], "seed": 3}
    texts = [
        post(port, body).text for body in (json_numpy.dumps(fields), json.dumps(fields, default=np.ndarray.tolist))
    ]
    texts.append(post(port, json.dumps({"encoded": json_numpy.dumps(fields)})).json())
    for reply in map(json_numpy.loads, texts):
        assert isinstance(reply["actions"], list) and reply["value_prediction"] == expected["value"]
        np.testing.assert_array_equal(reply["actions"], expected["actions"])
        np.testing.assert_array_equal(
            reply["future_image_predictions"]["future_image"], expected["future_pictures"][CAMERA]
        )


@pytest.mark.parametrize(
    "change, message",
    [
        ({STATE: np.zeros(8)}, r"observation.state is float64 \(8,\); give 3 finite numbers"),
        ({STATE: np.array([0, np.nan, 0])}, "observation.state holds NaN"),
        ({CAMERA: np.zeros((8, 8, 3), "f4")}, "observation.images.top is float32"),
        ({CAMERA: [[[300, 0, 0]]]}, "observation.images.top is int64"),
        ({CAMERA: "left"}, "observation.images.top is <U4"),
        ({"task": None}, "lacks task"),
        ({"task": "x" * 20_000}, "task is longer"),
        ({"seed": "one"}, "seed is 'one'"),
    ],
)
def test_a_bad_field_is_named_and_the_server_lives_on(served, change, message):
    port, _ = served
    with pytest.raises(RuntimeError, match=message):
        client(port).infer(SEEN | change)
    reply = post(port, json_numpy.dumps(SEEN | change))
    assert reply.status_code == 400 and re.search(message, reply.json()["error"])
    assert client(port).infer(SEEN)["actions"].shape == (4, 3)


def array(dtype, shape):
    return msgpack_numpy.packb({STATE: {b"__ndarray__": True, b"data": bytes(24), b"dtype": dtype, b"shape": shape}})


@pytest.mark.parametrize(
    "message, expected",
    [
        (b"\xc1", "no msgpack"),
        ("text", "The request is text"),
        (msgpack_numpy.packb([1]), "must be a map"),
        (array("|O", [3]), r"observation.state has the dtype '\|O'"),
        (array("<c8", [3]), "observation.state has the dtype"),
        (array("<f4", [10**12]), "observation.state is a damaged array"),
    ],
)
def test_a_bad_message_gets_text_and_then_code_1011(served, message, expected):
    with connect(f"ws://127.0.0.1:{served[0]}", additional_headers=AUTHORISED) as connection:
        connection.recv(), connection.send(message)
        assert re.search(expected, connection.recv())
        with pytest.raises(ConnectionClosed, match="1011"):
            connection.recv()


def test_the_key_and_the_size_limit_hold(served):
    port, large = served[0], SEEN | {CAMERA: np.zeros((700, 700, 3), "u1")}
    for headers in ({}, {"Authorization": "Api-Key other"}):
        assert post(port, json_numpy.dumps(SEEN), headers).status_code == 401
        with pytest.raises(InvalidStatus, match="401"):
            connect(f"ws://127.0.0.1:{port}", additional_headers=headers)
    assert post(port, json_numpy.dumps(large)).status_code == 413 and post(port, "{").status_code == 400
    with pytest.raises(ConnectionClosed):
        client(port).infer(large)
    assert requests.get(f"http://127.0.0.1:{port}/healthz", timeout=30).status_code == 200


def test_a_taken_port_and_an_empty_key_are_named(served, run, capsys, monkeypatch):
    assert main(["serve", str(run), f"--port={served[0]}"]) == 2 and "Cannot listen" in capsys.readouterr().err
    monkeypatch.setenv("COSMOS_API_KEY", "")
    assert main(["serve", str(run)]) == 2 and "COSMOS_API_KEY is empty" in capsys.readouterr().err


def test_a_client_may_break_off_and_sigterm_says_goodbye(run):
    with started("-m", "lightning_cosmos", "serve", run, "--port=0", f"--rename=eyes/left={CAMERA}") as process:
        port = port_of(process)
        with socket.create_connection(("127.0.0.1", port)) as half:
            half.sendall(b"POST /act HTTP/1.1\r\nHost: here\r\nContent-Length: 99\r\n\r\n{")
        with connect(f"ws://127.0.0.1:{port}") as connection:
            connection.recv()
            connection.send(msgpack_numpy.packb({"eyes": {"left": SEEN[CAMERA]}, "state": [0, 0, 0], "prompt": "go"}))
            assert msgpack_numpy.unpackb(connection.recv())["actions"].shape == (4, 3)
            process.send_signal(signal.SIGTERM)
            with pytest.raises(ConnectionClosed, match="1001"):
                connection.recv()
        assert "Traceback" not in finish(process)
