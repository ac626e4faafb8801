"""A seeded fuzzer over the public API. A seed and a device name a case.

    python tests/fuzz.py 0 20000 --device cuda --processes 14
    python tests/fuzz.py 0 20000 --invalid

A valid call must agree with the tests' references, and write nothing beside its outputs. An invalid one must
be refused in a line that names an argument, with nothing written.
"""

import argparse
import copy
import faulthandler
import multiprocessing
import re
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import torch

import latens
from support.cases import Backend, poisoned_allocations
from support.fuzz_calls import KINDS, instruction_set
from support.fuzz_draw import Draw
from support.fuzz_faults import HOLDERS, invalid, wild

# Seeds take turns among these. On the CPU they are instruction sets.
BACKENDS = {"cpu": ["baseline", "avx2", "avx512", "avx512_bf16"], "cuda": ["auto", "auto", "portable"]}
HANG_SECONDS = 60
MOST_FAILURES = 20


def map_tensors(change, value):
    if isinstance(value, HOLDERS):
        holder = copy.copy(value)
        vars(holder).update(map_tensors(change, vars(value)))
        return holder
    if isinstance(value, dict):
        return {name: map_tensors(change, item) for name, item in value.items()}
    if isinstance(value, (latens.Extra, latens.KeyTransform)):
        return type(value)(*map_tensors(change, tuple(value)))
    if isinstance(value, (list, tuple)):
        return type(value)(map_tensors(change, item) for item in value)
    return change(value) if torch.is_tensor(value) else value


def buffer_of(tensor):
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def moved(value, device):
    """A copy with the same strides and alignment, and the same bytes around each tensor."""

    def move(tensor):
        if tensor.is_meta or tensor.is_sparse:
            return tensor
        buffer = buffer_of(tensor).to(device, copy=True)
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return buffer.new_empty(0, dtype=tensor.dtype).set_(buffer.untyped_storage(), *layout)

    return map_tensors(move, value)


def buffers_of(value):
    found = []
    map_tensors(lambda x: x.is_meta or x.is_sparse or found.append(buffer_of(x).cpu()), value)
    return found


def describe(value):
    def line(x):
        if x.is_meta or x.is_sparse:
            return f"{x.layout} on {x.device}"
        values = f" = {x.tolist()}" if x.dtype == torch.int32 and x.ndim == 1 else ""
        return f"{str(x.dtype)[6:]}{list(x.shape)} by {list(x.stride())} at {x.storage_offset()}{values}"

    value = map_tensors(line, value)
    return str(vars(value) if isinstance(value, HOLDERS) else value)[:600]


def check_valid(call, device):
    arguments = moved(call.arguments, device)
    with poisoned_allocations():
        result = call.function(**arguments)
    call.check(moved(result, "cpu"))
    for name in ("out", "lse") & arguments.keys():
        output = moved(arguments[name], "cpu")
        output.view(torch.int16 if output.itemsize == 2 else torch.int32).fill_(-1)
        assert (buffer_of(output) == 0xFF).all(), f"bytes beside {name} changed"


def constructed(value):
    """A cache or a matrix goes through its constructor, as spoiled fields would."""
    return getattr(value, "wrap", type(value))(**vars(value)) if isinstance(value, HOLDERS) else value


def refusal_of(call, device):
    arguments = moved(call.arguments, device)
    try:
        call.function(**{name: constructed(value) for name, value in arguments.items()})
    except (ValueError, TypeError) as error:
        message = str(error)
    else:
        return None
    assert re.fullmatch(r"\w[\w.]*: .*", message), (
        f"{message!r} is not one line that begins with an operation"
    )
    assert all(map(torch.equal, buffers_of(arguments), buffers_of(call.arguments))), "a refused call wrote"
    return message


def check_invalid(call, draw, device):
    valid = call.arguments
    name = draw.choice(sorted(valid))
    call.arguments = valid | {name: invalid(draw, name, valid[name], valid)}
    message = refusal_of(call, device)
    assert message, f"a bad {name} was taken"
    # Where two arguments disagree, either may be named, or a field of either.
    names = {name.removeprefix("plan.") for name in valid} | {"latent", "rope", "record"}
    names |= {field for value in valid.values() if isinstance(value, HOLDERS) for field in vars(value)}
    assert names & set(re.findall(r"\w+", message.partition(": ")[2])), f"{message!r} names no argument"
    for name in draw.sample(sorted(valid), 2):
        call.arguments = valid | {name: wild(draw, valid[name])}
        refusal_of(call, device)  # it may run, but must not crash


def run_case(seed, device, backend=None, spoiled=False):
    """A failure gives the call's arguments."""
    name = backend or BACKENDS[device][seed % len(BACKENDS[device])]
    draw = Draw(seed, Backend("cpu" if device == "cpu" else name, device))
    (kind,) = draw.choices(list(KINDS), list(KINDS.values()))
    draw.room = draw.room / 10 if spoiled else draw.room
    call = kind(draw)
    try:
        with instruction_set(name if device == "cpu" else "avx2"):
            check_invalid(call, draw, device) if spoiled else check_valid(call, device)
    except Exception as error:
        if draw.backend.tuned and re.match(rf"\w+: backend {name} (cannot|has no)", str(error)):
            return  # a backend that is tuned for one architecture may refuse a shape
        given = "".join(f"\n  {argument}: {describe(value)}" for argument, value in call.arguments.items())
        raise AssertionError(f"Seed {seed}: {kind.__name__} on {name}, with{given}") from error


def _report(options, seed, cause):
    flags = f"--device {options.device}" + " --invalid" * options.invalid
    flags += f" --backend {options.backend}" if options.backend else ""
    print(f"FAILED: python tests/fuzz.py {seed} {seed + 1} {flags}\n{cause}", flush=True)


def _work(options, progress):
    """`progress` holds the next seed, and the counts of cases that passed and that failed."""
    torch.set_num_threads(options.threads)
    faulthandler.enable()
    while _goes_on(options, progress):
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        try:
            run_case(progress[0], options.device, options.backend, options.invalid)
            progress[1] += 1
        except Exception as error:
            if "CUDA" in str(error.__cause__ or error):
                raise  # the context is lost
            _report(options, progress[0], traceback.format_exc(limit=-2))
            progress[2] += 1
        progress[0] += options.processes


def _goes_on(options, progress):
    return progress[0] < options.end and progress[2] < MOST_FAILURES and time.time() < options.deadline


def _supervise(options, first):
    """Runs one process's seeds, and replaces the process if it dies. Returns (passed, failed)."""
    context = multiprocessing.get_context("spawn")
    progress = context.RawArray("q", [first, 0, 0])
    while _goes_on(options, progress):
        process = context.Process(target=_work, args=(options, progress))
        process.start()
        process.join()
        if process.exitcode:
            _report(options, progress[0], f"The process crashed or hung, and ended with {process.exitcode}.")
            progress[0] += options.processes
            progress[2] += 1
    return progress[1:]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("end", type=int, help="one past the last seed")
    parser.add_argument("--invalid", action="store_true", help="spoil an argument of each call, on the CPU")
    parser.add_argument("--device", choices=list(BACKENDS), default="cpu")
    parser.add_argument("--backend", help="one backend, or on the CPU one instruction set, for every seed")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--threads", type=int, default=1, help="for each process")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no case after this long")
    options = parser.parse_args(arguments)
    if options.invalid and options.device != "cpu":
        parser.error("--invalid needs the CPU, where indices are always checked")
    start = time.time()
    options.deadline = start + options.seconds
    with ThreadPoolExecutor(options.processes) as pool:
        firsts = range(options.first, options.first + options.processes)
        passed, failed = map(
            sum, zip(*pool.map(lambda first: _supervise(options, first), firsts), strict=True)
        )
    skipped = options.end - options.first - passed - failed
    print(f"{passed} passed, {failed} failed and {skipped} not run, in {time.time() - start:.0f} s")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
