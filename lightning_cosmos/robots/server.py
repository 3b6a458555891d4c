"""A policy behind a WebSocket and HTTP, on aiohttp."""

import asyncio
import hmac
import ipaddress
import os
import signal
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any
from weakref import WeakSet

from lightning_cosmos.errors import CosmosError, InputError, brief, explained, log, optional_import, require
from lightning_cosmos.robots.policy import Policy
from lightning_cosmos.robots.protocols import Protocols

web = optional_import("aiohttp.web", "robots")

KEY_VARIABLE = "COSMOS_API_KEY"
_GOING_AWAY = 1001
_INTERNAL_ERROR = 1011  # the close code that follows an error in openpi's protocol


def serve(
    policy: Policy,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    rename: Mapping[str, str] | None = None,
    max_message_mb: float = 64,
    seed: int = 0,
    **planning: Any,
) -> None:
    """Answer openpi's WebSocket protocol and NVIDIA's `POST /act` until interrupted, as `cosmos serve` does.

    If `COSMOS_API_KEY` is set, clients must send `Authorization: Api-Key KEY`. In a notebook, call it in a thread.

    Args:
        policy: From `load_policy`.
        host: The address to listen on.
        port: 0 takes a free one.
        rename: From the clients' names, nested ones joined by `/`, to the policy's, where they differ.
        max_message_mb: Larger requests are refused.
        seed: Of the first request's noise. A request may bring its own `seed`.
        planning: `candidates` and the other options of `Policy.predict_batch`.
    """
    require(0 <= port < 1 << 16, f"port is {port}; use 0 to 65535.")
    require(0 < max_message_mb < 1 << 12, f"max_message_mb is {max_message_mb}; use more than 0, below 4096.")
    key = os.environ.get(KEY_VARIABLE)
    require(key is None or key.strip(), f"{KEY_VARIABLE} is empty. Put a key in it, or unset it to serve without one.")
    protocols = Protocols(policy, rename, seed, planning)
    protocols.warm_up()
    with ThreadPoolExecutor(1) as inference:  # off the event loop, so that pings are answered; one request at a time
        server = _Server(protocols, inference, key and key.strip(), int(max_message_mb * 2**20))
        asyncio.run(server.listen(host, port))


class _Server:
    def __init__(self, protocols: Protocols, inference: ThreadPoolExecutor, key: str | None, max_bytes: int) -> None:
        self.protocols, self.inference, self.key, self.max_bytes = protocols, inference, key, max_bytes
        self.connections: WeakSet[Any] = WeakSet()

    async def listen(self, host: str, port: int) -> None:
        application = web.Application(client_max_size=self.max_bytes)
        application.add_routes(
            [web.get("/healthz", self.health), web.post("/act", self.act), web.get("/", self.socket)]
        )
        runner = web.AppRunner(application, access_log=None, shutdown_timeout=1, auto_decompress=False)
        await runner.setup()
        try:
            with explained(InputError, f"Cannot listen on {host}:{port}", "Choose another --host or --port.", OSError):
                await web.TCPSite(runner, host, port).start()
            if not self.key and not all(ipaddress.ip_address(bound[0]).is_loopback for bound in runner.addresses):
                log.warning(f"anyone who reaches {host} can use this policy. Set {KEY_VARIABLE} to ask for a key.")
            place = f"{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}"
            log.info(f"Serving on ws://{place} and http://{place}/act")
            stop = asyncio.Event()
            with suppress(RuntimeError):  # on Windows, or in a thread
                asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
            await stop.wait()
        finally:
            closing = [asyncio.wait_for(each.close(code=_GOING_AWAY), 1) for each in self.connections]
            await asyncio.gather(*closing, return_exceptions=True)
            await runner.cleanup()

    async def health(self, request: Any) -> Any:
        return web.Response(text="OK\n")

    def _refusal(self, request: Any) -> Any:
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if self.key and not hmac.compare_digest(given, f"Api-Key {self.key}".encode(errors="replace")):
            return _error(401, "This server needs its key, in the header `Authorization: Api-Key KEY`.")
        return None

    async def _answer(self, protocol: Callable[[bytes], bytes], request: bytes) -> tuple[int, Any]:
        """A status, with the reply or what went wrong."""
        try:
            return 200, await asyncio.get_running_loop().run_in_executor(self.inference, protocol, request)
        except Exception as error:  # one request must not end the server
            message = str(error) if isinstance(error, CosmosError) else brief(error)
            log.warning(f"a request failed: {message[:500]}")
            return 400 if isinstance(error, InputError) else 500, message[:2000].encode(errors="replace").decode()

    async def act(self, request: Any) -> Any:
        if (refusal := self._refusal(request)) is not None:
            return refusal
        try:
            body = await request.read()
        except ConnectionError:
            return _error(400, "The request broke off.")
        except web.HTTPRequestEntityTooLarge:
            return _error(413, f"The request is over {self.max_bytes:,} bytes. Send less, or raise --max_message_mb.")
        status, reply = await self._answer(self.protocols.act, body)
        return web.Response(body=reply, content_type="application/json") if status == 200 else _error(status, reply)

    async def socket(self, request: Any) -> Any:
        if (refusal := self._refusal(request)) is not None:
            return refusal
        connection = web.WebSocketResponse(max_msg_size=self.max_bytes, compress=False)
        await connection.prepare(request)
        self.connections.add(connection)
        with suppress(ConnectionError):  # the client has gone
            await connection.send_bytes(self.protocols.metadata())
            async for message in connection:
                if message.type == web.WSMsgType.ERROR:  # aiohttp has closed it, with 1009 if it was too large
                    log.warning(f"a request failed: {message.data}. The limit is set by --max_message_mb.")
                    break
                status, reply = 400, "The request is text. Send one binary message of msgpack."
                if message.type == web.WSMsgType.BINARY:
                    status, reply = await self._answer(self.protocols.openpi, message.data)
                if status == 200:
                    await connection.send_bytes(reply)
                else:
                    await connection.send_str(reply)
                    await connection.close(code=_INTERNAL_ERROR)
        return connection


def _error(status: int, message: str) -> Any:
    return web.json_response({"error": message}, status=status)
