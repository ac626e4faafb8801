"""Turns a kernel's sm_100a PTX into sm_90a PTX that calls model.cu.

A form that the model lacks is refused here, and any other Blackwell instruction by ptxas.
"""

import re
from pathlib import Path

ENGINE_THREADS = int(
    re.search(r"kEngineThreads = (\d+)", Path(__file__).with_name("threads.h").read_text())[1]
)

# In the order of state.cuh's Kind.
MMA_FORMS = [
    "kind::f16",
    "kind::f8f6f4",
    "kind::mxf4nvf4.block_scale.scale_vec::4X",
    "kind::mxf4.block_scale.scale_vec::2X",
]

# In the order of state.cuh's Access: how many of a thread's registers lie side by side, how many columns
# each register adds, and register i's (lane, column) from the thread's first.
ACCESSES = {
    "32x32b": (4, 1, lambda i: (0, i)),
    "16x128b": (1, 2, lambda i: (i % 2 * 8, i // 2 * 4)),
    "16x256b": (2, 2, lambda i: (i // 2 % 2 * 8, i // 4 * 8 + i % 2)),
}

INSTRUCTION = re.compile(
    r"(?<![\w.$%])(?:@(?P<negated>!?)(?P<guard>\S+)\s+)?"
    r"(?P<name>(?:tcgen05\.|mbarrier\.(?:try|test)_wait|bar\.|barrier\.)[\w.:]*|(?:ret|exit)(?=;))"
    r"(?P<operands>[^;]*);"
)


class NotModelledError(Exception):
    pass


def split(operands):
    """A list's items, without their brackets or braces."""
    return [item.strip("[]{} \t\n") for item in re.findall(r"\[[^\]]*\]|\{[^}]*\}|[^,\s][^,]*", operands)]


def call(function, *arguments, wide=(), result=None):
    """`wide` gives the places of 64-bit arguments, and `result` is a register and its bits."""
    text = ""
    for i, argument in enumerate(arguments):
        bits = 64 if i in wide else 32
        text += f".reg .b{bits} tc_value{i}; .param .b{bits} tc_in{i};"
        text += f"mov.b{bits} tc_value{i}, {argument}; st.param.b{bits} [tc_in{i}], tc_value{i};"
    inputs = ", ".join(f"tc_in{i}" for i in range(len(arguments)))
    if result is None:
        return f"{{ {text} call tcgen05_{function}, ({inputs}); }}"
    register, bits = result
    text += f".param .b{bits} tc_out; call (tc_out), tcgen05_{function}, ({inputs});"
    return f"{{ {text} ld.param.b{bits} {register}, [tc_out]; }}"


def load_or_store(verb, modifiers, operands):
    form = re.fullmatch(r"sync\.aligned\.(\w+)\.x\d+\.b32", modifiers)
    if form is None or form[1] not in ACCESSES:
        raise NotModelledError
    stores = verb == "st"
    address, registers = operands if stores else reversed(operands)
    registers = split(registers)
    width, columns, cell = ACCESSES[form[1]]
    width = min(width, len(registers))
    arguments = address, list(ACCESSES).index(form[1]), columns * len(registers), int(stores)
    text = ".reg .b64 tc_cell;" + call("access", "tc_place", *arguments, result=("tc_cell", 64))
    text += "cvta.to.global.u64 tc_cell, tc_cell;"
    for i in range(0, len(registers), width):
        lane, column = cell(i)
        moved = ["{" + ", ".join(registers[i : i + width]) + "}", f"[tc_cell+{4 * (512 * lane + column)}]"]
        vector = f".v{width}" if width > 1 else ""
        text += f"{verb}.volatile.global{vector}.b32 {', '.join(reversed(moved) if stores else moved)};"
    return text


def mma(modifiers, operands, a_in_tensor_memory):
    if modifiers not in MMA_FORMS or len(operands) != (7 if "block_scale" in modifiers else 5):
        raise NotModelledError
    to, a, b, descriptor, *scales, accumulates = operands
    text = f".reg .b32 tc_adds; .reg .b64 tc_a; selp.u32 tc_adds, 1, 0, {accumulates};"
    text += f"cvt.u64.u32 tc_a, {a};" if a_in_tensor_memory else f"mov.b64 tc_a, {a};"
    arguments = MMA_FORMS.index(modifiers), to, int(a_in_tensor_memory), "tc_a", b, descriptor, "tc_adds"
    return text + call("mma", "tc_place", *arguments, *(scales or (0, 0)), wide=(4, 5))


def tensor_instruction(name, text):
    _, verb, modifiers = f"{name.replace('.cta_group::1', '')}.".split(".", 2)
    modifiers, operands = modifiers.rstrip("."), split(text)
    if "cta_group" in modifiers:
        raise NotModelledError
    if verb.startswith("fence::"):
        return ""
    if verb.startswith("wait::"):
        return call("wait", "tc_place", int(verb == "wait::st"))
    if verb in {"ld", "st"}:
        return load_or_store(verb, modifiers, operands)
    if verb == "mma":
        return mma(modifiers, operands, a_in_tensor_memory="[" in text.split(",")[1])
    if verb == "commit":
        ranks = f"cvt.u32.u16 tc_ranks, {operands[1]};" if operands[1:] else "mov.b32 tc_ranks, 0;"
        return f".reg .b32 tc_ranks; {ranks}" + call("commit", "tc_place", operands[0], "tc_ranks")
    if verb == "cp" and modifiers == "32x128b.warpx4":
        return call("cp", "tc_place", *operands, wide=(2,))
    if verb in {"alloc", "dealloc", "relinquish_alloc_permit"}:
        return call(verb, "tc_place", *operands)
    raise NotModelledError


def barrier(name, text, threads):
    """A call can split a warp, so no barrier may assume that it is whole."""
    name = re.sub(r"^bar\.", "barrier.", name).replace(".aligned", "")
    if name.startswith("barrier.cluster"):
        return (call("cluster_arrive", "tc_place") if "arrive" in name else "") + f"{name};"
    whole_block = name == "barrier.sync" and "," not in text
    return f"{name} {text}, {threads};" if whole_block else f"{name} {text};"


def replacement(name, text, threads):
    if name.startswith("tcgen05."):
        return tensor_instruction(name, text)
    if name.startswith("mbarrier.try_wait.parity"):
        passed, address, parity = split(text)
        return call("await", "tc_place", address, parity) + f"setp.eq.u32 {passed}, 0, 0;"
    if name == "bar.warp.sync":
        return f"{name} {text};"
    if name.startswith("bar"):
        return barrier(name, text, threads)
    if name in {"ret", "exit"}:
        return call("exit", "tc_place") + "exit;"
    raise NotModelledError


def rewrite_function(function):
    if ".entry" not in function.partition("(")[0]:
        if re.search(r"tcgen05\.|mbarrier\.", function):
            raise NotModelledError("tensor memory or a barrier in a function that was not inlined")
        return function
    bounds = re.search(r"\.maxntid (\d+)", function)
    if bounds is None or "%ntid" in function:
        raise NotModelledError("a kernel that has no launch bounds, or reads blockDim")
    threads = int(bounds[1])

    def rewrite_instruction(match):
        try:
            text = replacement(match["name"], match["operands"], threads)
        except NotModelledError:
            raise NotModelledError(match[0]) from None
        if match["guard"] is None:
            return f"{{ {text} }}"
        return f"{{ @{'' if match['negated'] else '!'}{match['guard']} bra TC_SKIP; {{ {text} }} TC_SKIP: }}"

    function = INSTRUCTION.sub(rewrite_instruction, function)
    function = function.replace(bounds[0], f".maxntid {threads + ENGINE_THREADS}")
    enter = ".reg .b32 tc_place;" + call("enter", threads, result=("tc_place", 32))
    enter += ".reg .b32 tc_thread; .reg .pred tc_own; mov.u32 tc_thread, %tid.x;"
    enter += f"setp.lt.u32 tc_own, tc_thread, {threads}; @tc_own bra TC_KERNEL;"
    enter += call("engine", "tc_place", threads) + "exit; TC_KERNEL:"
    return function.replace("\n{\n", f"\n{{\n{enter}\n", 1)


def rewrite(kernels, model):
    """Both are PTX, and the model's is for sm_90a."""
    (header, kernels), (_, model) = (
        re.sub(r"//.*", "", ptx).split(".address_size 64") for ptx in (kernels, model)
    )
    model = re.sub(r"\.(visible|weak) ", "", model).replace("$str", "$tc_str")
    functions = re.split(r"(?m)^(?=(?:\.visible |\.weak )?\.(?:entry|func))", kernels)
    header = header.replace("sm_100a", "sm_90a")
    return f"{header}.address_size 64{model}{''.join(map(rewrite_function, functions))}"
