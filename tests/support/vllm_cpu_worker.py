"""vLLM's CPU worker, for the wheel on PyPI. That lacks the CPU kernels, and the worker calls one."""

import inspect

import torch
from triton.runtime.interpreter import InterpretedFunction
from vllm.v1.worker.cpu_worker import CPUWorker as Worker

__all__ = ["Worker"]

_library = torch.library.Library("_C", "FRAGMENT")
if not hasattr(torch.ops._C, "init_cpu_memory_env"):  # it only binds memory to a NUMA node
    _library.define("init_cpu_memory_env(int[] nodes) -> ()")
    _library.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")

# vLLM's merge of context-parallel ranks asks its kernel for these, which only a compiled one has.
InterpretedFunction.constexprs = property(
    lambda kernel: [
        place
        for place, parameter in enumerate(inspect.signature(kernel.fn).parameters.values())
        if "constexpr" in str(parameter.annotation)
    ]
)
