"""Measures the CPU time that a server spends on each streamed token, apart from the model.

    python benchmarks/host_cost.py new=.venv/bin/rushlight old=../old/.venv/bin/rushlight

Each command serves a model of one narrow layer with a small vocabulary, so most of what is left is the
host's work: scheduling, sampling, detokenising and HTTP. It needs the `dev` extra.
"""

import asyncio
import json
import re
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.models import random_model, save_model

STREAMS = 256
TOKENS = 200
ROUNDS = 7
ONE_LAYER = {
    "num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64,
    "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16,
}  # fmt: skip
# Idle kernel threads spin, which would be counted as work.
FLAGS = f"--port 0 --max-batch {STREAMS} --draft-tokens 0 --threads 1 --device cpu --log-level warning"


class Server:
    def __init__(self, command: str, model: Path, stack: ExitStack) -> None:
        process = subprocess.Popen(
            [command, "serve", model, *FLAGS.split()], stdout=subprocess.PIPE, text=True
        )
        stack.enter_context(process)
        stack.callback(process.terminate)
        self.process = psutil.Process(process.pid)
        ports = (re.search(r"127\.0\.0\.1:(\d+)", line) for line in process.stdout)
        self.port = int(next(filter(None, ports))[1])

    async def microseconds_per_token(self) -> float:
        before = sum(self.process.cpu_times()[:2])
        await asyncio.gather(*(self.stream(number) for number in range(STREAMS)))
        return (sum(self.process.cpu_times()[:2]) - before) / (STREAMS * TOKENS) * 1e6

    async def stream(self, number: int) -> None:
        """It uses a bare socket, since the client shares its cores with the server."""
        messages = [{"role": "user", "content": f"Count from {number}."}]
        fields = {"max_tokens": TOKENS, "ignore_eos": True, "temperature": 0.8, "stream": True}
        body = json.dumps({"messages": messages, "stream_options": {"include_usage": True}, **fields})
        head = f"Host: 127.0.0.1\r\nConnection: close\r\nContent-Length: {len(body)}"
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        writer.write(f"POST /v1/chat/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        reply = await reader.read()
        writer.close()
        if b'"completion_tokens":%d' % TOKENS not in reply:
            raise RuntimeError(f"The reply is not whole: {reply[-500:]!r}")


def main(commands: dict[str, str]) -> None:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        save_model(folder, random_model(**ONE_LAYER))
        servers = {name: Server(command, folder, stack) for name, command in commands.items()}
        # The servers take turns, so that a noisy machine hits them alike. The first round warms them up.
        rounds = [
            [asyncio.run(server.microseconds_per_token()) for server in servers.values()]
            for _ in range(1 + ROUNDS)
        ][1:]
    for index, name in enumerate(servers):
        cost = median(each[index] for each in rounds)
        share = median(each[index] / each[-1] for each in rounds)
        print(f"{name}: {cost:.1f} µs a token, {share:.2f} of the last's")


if __name__ == "__main__":
    main(dict(argument.split("=", 1) for argument in sys.argv[1:]) or {"rushlight": "rushlight"})
