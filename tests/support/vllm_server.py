"""`vllm serve` as a child process on loopback, and the clients that talk to it."""

import contextlib
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_LOOPBACK = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
_WORDS = "river stone market winter engine garden letter bridge signal harbour forest candle".split()  # noqa: SIM905
_open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


class Server:
    def __init__(self, model, flags, log, environment=None, main="vllm.entrypoints.cli.main"):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url, self._log = f"http://127.0.0.1:{port}", log
        command = [sys.executable, "-m", main, "serve", str(model), *map(str, flags)]
        path = os.pathsep.join(
            [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        )
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [*command, "--host", "127.0.0.1", "--port", str(port)],
                env=os.environ | _LOOPBACK | {"PYTHONPATH": path} | (environment or {}),
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    @property
    def log(self):
        return self._log.read_text()

    @property
    def serving_log(self):
        """Without the start-up, in which vLLM prints tracebacks for optional parts that it lacks."""
        return self.log[self._start_up :]

    def wait(self, seconds=600):
        end = time.monotonic() + seconds
        while self.process.poll() is None and time.monotonic() < end:
            with contextlib.suppress(urllib.error.URLError), _open(f"{self.url}/health"):
                self._start_up = len(self.log)
                return self
            time.sleep(0.5)
        raise AssertionError(f"vllm serve did not start:\n{self.log[-8000:]}")

    def metric(self, name):
        with _open(f"{self.url}/metrics") as reply:
            return float(re.search(rf"^vllm:{name}{{.*}} (\S+)$", reply.read().decode(), re.MULTILINE)[1])

    def _post(self, path, body):
        body = {"temperature": 0, "ignore_eos": True, "return_token_ids": True} | body
        headers = {"Content-Type": "application/json"}
        return _open(urllib.request.Request(self.url + path, json.dumps(body).encode(), headers), timeout=600)

    def complete(self, prompt, count, **options):
        """(prompt, tokens, logprobs), for a prompt of token ids."""
        body = {"prompt": prompt, "max_tokens": count, "logprobs": 0, "return_tokens_as_token_ids": True}
        with self._post("/v1/completions", body | options) as reply:
            [choice] = json.load(reply)["choices"]
        return prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"]

    def score(self, prompt):
        """The log-probability of each of its tokens but the first. vLLM reads no cached prefix for these."""
        body = {"prompt": prompt, "max_tokens": 1, "prompt_logprobs": 0}
        with self._post("/v1/completions", body) as reply:
            steps = json.load(reply)["choices"][0]["prompt_logprobs"]
        return [step[str(token)]["logprob"] for token, step in zip(prompt[1:], steps[1:], strict=True)]

    def ask_worker(self, method):
        """Needs VLLM_SERVER_DEV_MODE."""
        with self._post("/collective_rpc", {"method": method}) as reply:
            return json.load(reply)["results"][0]

    def chat(self, messages, count):
        """The same for a conversation."""
        body = {"messages": messages, "max_tokens": count, "logprobs": True}
        with self._post("/v1/chat/completions", body) as reply:
            answer = json.load(reply)
        [choice] = answer["choices"]
        assert len(choice["token_ids"]) == count
        logprobs = [step["logprob"] for step in choice["logprobs"]["content"]]
        return answer["prompt_token_ids"], choice["token_ids"], logprobs

    def hang_up(self, messages):
        """Leaves in the middle of a long answer."""
        body = {"messages": messages, "max_tokens": 300, "stream": True}
        with self._post("/v1/chat/completions", body) as reply:
            for _ in range(8):
                assert b'"error"' not in reply.readline()

    def load(self, seed, count=48):
        """32 conversations at once, on three long system prompts. Returns the answers of those that stay."""
        draw = random.Random(seed)

        def text(least, most):
            return " ".join(draw.choices(_WORDS, k=draw.randint(least, most)))

        systems = [f"You tell stories. Your notes: {text(300, 400)}" for _ in range(3)]
        conversations = [
            [
                {"role": "system", "content": draw.choice(systems)},
                {"role": "user", "content": f"Tell me a story with these words: {text(1, 150)}"},
            ]
            for _ in range(32)
        ]

        def talk(index):
            messages = conversations[index]
            return self.hang_up(messages) if index % 5 == 4 else self.chat(messages, count - index % 7)

        with ThreadPoolExecutor(len(conversations)) as pool:
            return [answer for answer in pool.map(talk, range(len(conversations))) if answer]

    def memory(self):
        """The MiB that its processes hold, on the host and on the GPU."""
        import psutil

        first = psutil.Process(self.process.pid)
        family = {process.pid: process for process in [first, *first.children(recursive=True)]}
        query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
        rows = [map(int, row.split(",")) for row in subprocess.check_output(query, text=True).splitlines()]
        on_gpu = sum(used for pid, used in rows if pid in family)
        return sum(process.memory_info().rss for process in family.values()) / 2**20, on_gpu
