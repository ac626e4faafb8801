"""Stands for vLLM in the children of `latens bench serve`. Its cache type says how it behaves."""

import os
import subprocess
import time

from latens.bench.serve.process import DoesNotFitError

STEP_US = {"nvfp4": 100.0, "fp8": 120.0}
BYTES_PER_TOKEN = {"nvfp4": 1000, "fp8": 2000}


class Engine:
    def _note(self, event):
        with open(os.environ["EVENTS"], "a") as events:
            print(self.cache, event, file=events)

    def start(self, options):
        self.cache = options["kv_cache_dtype"]
        self._note(f"pids {os.getpid()} {subprocess.Popen(['sleep', '600']).pid}")
        if self.cache == "refused":
            raise ValueError("no backend\ntakes this cache")
        if self.cache == "hangs":
            time.sleep(600)
        self.tokens = options["kv_cache_memory_bytes"] // BYTES_PER_TOKEN.get(self.cache, 1000)
        return options["attention_backend"] or "OWN", self.tokens

    def admit(self, batch, length):
        if (batch or 1) * length > self.tokens:
            raise DoesNotFitError("too few pages")
        return batch or self.tokens // length

    def decode(self):
        if self.cache == "crashes":
            print("an illegal instruction")
            os._exit(3)
        self._note("decode")
        return STEP_US[self.cache]

    def release(self):
        pass

    def prefill(self, batch, length):
        return 5000.0
