"""Serves a scripted model on loopback while a client runs: `python -m checks.agents.stage COMMAND...`.

It prints what the client printed, and the requests that it made. The client finds the server in its usual variables.
"""

import asyncio
import json
import os
import socket
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import uvicorn

from tests.scripted import KEY, call, scripted_app, tide_agent


def script(prompt):
    """Codex brings its own tools, and so reads the tide from a file."""
    if '"name": "exec_command"' in prompt and "<|im_start|>tool\n" not in prompt:
        return "<think>It is in a file.</think>" + call("exec_command", cmd="cat tide.txt")
    return tide_agent(prompt)


async def serve(app, command):
    requests = []

    async def recording(scope, receive, send):
        async def note(message):
            if message["type"] == "http.response.start":
                is_stream = b"event-stream" in dict(message["headers"]).get(b"content-type", b"")
                requests.append([scope["path"], message["status"], is_stream])
            await send(message)

        await app.app(scope, receive, note)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        server = uvicorn.Server(uvicorn.Config(recording, lifespan="off", log_level="warning"))
        serving = asyncio.create_task(server.serve([listener]))
        variables = dict(OPENAI_BASE_URL=f"{url}/v1", OPENAI_API_KEY=KEY, ANTHROPIC_BASE_URL=url, ANTHROPIC_API_KEY=KEY)
        client = await asyncio.create_subprocess_exec(
            *command, env=os.environ | variables, stdout=asyncio.subprocess.PIPE
        )
        output, _ = await client.communicate()
        server.should_exit = True
        await serving
    print(json.dumps({"output": output.decode(), "requests": requests}))
    return client.returncode


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        app = scripted_app(Path(folder))
        app.shard.script = script
        app.services[0].model = replace(app.model, tool_stream=True)  # the harder case for a client
        status = app.runner.run(serve(app, sys.argv[1:]))
        app.close()
    sys.exit(status)
