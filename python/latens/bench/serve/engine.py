"""One vLLM engine, stepped on request. This runs in a child process, and only it imports vLLM's engine."""

import itertools
import math
import time
from typing import Any

import numpy as np
import torch
from vllm import LLM, SamplingParams
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.sampling_params import RequestOutputKind
from vllm.v1.core.kv_cache_utils import KVCacheBlockCopy
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.worker.utils import copy_kv_cache_blocks_inplace

from latens.bench.serve.process import DoesNotFitError
from latens.bench.serve.workload import GROWTH

_PREFILLED_TOKENS = 16384  # of a batch; its other requests get copies
_WARM_STEPS = 2
_TURN_STEPS = range(3, 17)
_TURN_S = 0.2


@register_model_loader("gaussian")
class _GaussianLoader(DummyModelLoader):  # type: ignore[misc]
    """vLLM's own random weights are so small that a quantized cache would hold only zeros."""

    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        torch.manual_seed(0)
        for name, weight in model.named_parameters():
            if name.endswith(".weight") and weight.ndim == 1:
                weight.data.fill_(1)
            elif name.endswith(".weight"):
                weight.data.normal_(std=weight.shape[1] ** -0.5)
            elif name.endswith(".weight_packed"):  # NVFP4's codes, whose root mean square is 3
                weight.data.random_()
            elif name.endswith(".weight_scale"):
                weight.data.fill_(1)
            elif name.endswith(".weight_global_scale"):  # a divisor
                weight.data.fill_(3 * model_config.get_hidden_size() ** 0.5)


class Engine:
    def start(self, options: dict[str, Any]) -> tuple[str, int]:
        """Gives the backend that vLLM took, and the tokens that its cache holds."""
        self._llm = LLM(**options)
        self._engine = self._llm.llm_engine
        self._config = self._engine.vllm_config
        self._scheduler = self._engine.engine_core.engine_core.scheduler
        self._random = np.random.default_rng(0)
        self._numbers = itertools.count()
        self._running: list[str] = []
        layers = self._config.compilation_config.static_forward_context.values()
        backends = {layer.attn_backend.get_name() for layer in layers if hasattr(layer, "attn_backend")}
        return "+".join(sorted(backends)), self._config.cache_config.kv_cache_size_tokens

    def admit(self, batch: int | None, length: int) -> int:
        """Brings a batch, by default the largest that fits, to where all of it decodes. Gives its size."""
        batch = self._fitted(batch, length)
        prefilled = self._prefilled(batch, length) if self._can_copy() else batch
        self._running = [self._add(self._prompt(length)) for _ in range(prefilled)]
        self._step_until_all_decode(length)
        for source in itertools.islice(itertools.cycle(list(self._running)), batch - prefilled):
            self._running.append(self._add_copy(source, self._prompt(length)))
        self._step_until_all_decode(length)
        self._synchronize()
        return batch

    def decode(self) -> float:
        """One turn of the admitted batch. Gives its mean µs a step."""
        # The scheduler runs a step ahead of the device, which takes a moment to get going.
        for _ in range(_WARM_STEPS):
            self._decode_step()
        start = time.perf_counter()
        for steps in range(1, _TURN_STEPS.stop):
            self._decode_step()
            seconds = time.perf_counter() - start
            if steps in _TURN_STEPS and seconds > _TURN_S:
                break
        self._synchronize()
        return seconds / steps * 1e6

    def release(self) -> None:
        self._engine.abort_request(self._running, internal=True)
        self._running = []
        for _ in range(_WARM_STEPS + 1):  # steps under way still hold their pages
            self._engine.step()
        self._synchronize()

    def prefill(self, batch: int, length: int) -> float:
        """One turn of new prompts, each up to its first token. Gives the best tokens a second."""
        count = self._prefilled(batch, length)
        samples: list[float] = []
        while sum(samples) < _TURN_S:
            for _ in range(count):
                self._add(self._prompt(length), max_tokens=1)
            start = time.perf_counter()
            while self._engine.has_unfinished_requests():
                self._engine.step()
            samples.append(time.perf_counter() - start)
            self.release()
        return count * length / min(samples)

    @staticmethod
    def _prefilled(batch: int, length: int) -> int:
        return min(batch, max(1, _PREFILLED_TOKENS // length))

    def _fitted(self, batch: int | None, length: int) -> int:
        cache, context = self._config.cache_config, self._config.model_config.max_model_len
        if length + GROWTH > context:
            raise DoesNotFitError(f"a request needs {length + GROWTH:,} tokens, and may have {context:,}")
        longest, page = length + GROWTH, cache.block_size
        if not self._can_copy():  # the first request then decodes while all the others are prefilled
            longest += cache.kv_cache_size_tokens // self._config.scheduler_config.max_num_batched_tokens
        fit = (cache.kv_cache_size_tokens // page - 1) // math.ceil(longest / page)  # one page is reserved
        fit = min(fit, self._config.scheduler_config.max_num_seqs)
        if fit < (batch or 1):
            raise DoesNotFitError(f"only {fit} such requests fit; raise --cache-gb")
        return int(batch or fit)

    def _prompt(self, length: int) -> list[int]:
        """Random, so that nothing comes from the prefix cache."""
        ids: list[int] = self._random.integers(
            self._config.model_config.get_vocab_size(), size=length
        ).tolist()
        return ids

    def _add(self, prompt: list[int], max_tokens: int | None = None) -> str:
        sampling = SamplingParams(
            max_tokens=max_tokens,
            temperature=0,
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )
        return str(self._engine.add_request(str(next(self._numbers)), {"prompt_token_ids": prompt}, sampling))

    def _can_copy(self) -> bool:
        """A window drops its early pages, and a recurrent layer has none."""
        groups = self._scheduler.kv_cache_config.kv_cache_groups
        return [group.manager_cls for group in groups] == [FullAttentionManager]

    def _add_copy(self, source: str, prompt: list[int]) -> str:
        """Adds a request as if another engine had prefilled it: its own pages hold the bytes of `source`."""
        name, manager = self._add(prompt), self._scheduler.kv_cache_manager
        request, known = self._scheduler.requests[name], len(prompt) - 1
        if known == 0:
            return name
        if manager.allocate_slots(request, known) is None:
            raise DoesNotFitError("vLLM has no pages for the batch; raise --cache-gb")
        request.num_computed_tokens = known
        (theirs,), (own,) = manager.get_block_ids(source), manager.get_block_ids(name)
        copies = list(map(KVCacheBlockCopy, theirs, own))
        pages = self._scheduler.kv_cache_config.num_blocks
        self._llm.collective_rpc(
            lambda worker: copy_kv_cache_blocks_inplace(worker.model_runner.kv_caches, pages, copies)
        )
        return name

    def _step_until_all_decode(self, length: int) -> None:
        batch = len(self._running)
        for _ in range(
            batch * math.ceil(length / self._config.scheduler_config.max_num_batched_tokens) + GROWTH
        ):
            if len(self._engine.step()) == batch:
                return
        raise DoesNotFitError("vLLM does not run the whole batch at once; raise --cache-gb")

    def _decode_step(self) -> None:
        if len(self._engine.step()) != len(self._running):
            raise DoesNotFitError("vLLM preempted or ended a request while it was timed")

    def _synchronize(self) -> None:
        """Leaves the device idle for the next engine."""
        if self._config.device_config.device_type == "cuda":
            torch.cuda.synchronize()
