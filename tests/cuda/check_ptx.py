"""Reads PTX files and reports what works between ranks on one GPU but not between GPUs.

Usage: check_ptx.py FILE...
"""

import re
import sys
from pathlib import Path

FUNCTION = re.compile(
    r"\.(?:entry|func)\s+(?:\([^)]*\)\s*)?([\w$]+)[^{;]*\{(.*?)^\}", re.DOTALL | re.MULTILINE
)
STATEMENT = re.compile(r"([\w$]+):(?!:)|(@!?%?\w+\s+)?([\w.:]+)([^;]*);")
ORDERED = {"relaxed", "acquire", "release"}


class Instruction:
    def __init__(self, label, guard, opcode, operands):
        self.label, self.guarded = label, bool(guard)
        self.name, *modifiers = re.split(r"\.|::", opcode)
        self.modifiers = set(modifiers)
        self.operands = operands.strip()
        self.text = " ".join([opcode, *operands.split()])
        self.is_fence = self.name in ("fence", "membar") and "proxy" not in self.modifiers
        self.is_alias_fence = self.name == "fence" and "alias" in self.modifiers
        self.is_multimem = self.name == "multimem"
        self.is_atomic = self.name in ("atom", "red") and "shared" not in self.modifiers
        self.is_ordered = self.name in ("ld", "st") and bool(self.modifiers & ORDERED)
        self.has_system_scope = "sys" in self.modifiers


def wide_registers(text):
    return set(re.findall(r"%rd\d+", text))


def loaded_pointers(code):
    """Registers that may hold a pointer which was read from memory, as all those to peers are."""
    found, flows = set(), []
    for instruction in code:
        if instruction.name == "ld" and "param" not in instruction.modifiers:
            if instruction.modifiers & {"u64", "b64"}:
                found |= wide_registers(instruction.operands.partition("[")[0])
        elif instruction.name in ("mov", "add", "sub", "cvta", "selp", "and", "or", "mad"):
            target, *sources = instruction.operands.split(",")
            added = sources[2:] if instruction.name == "mad" else sources
            flows.append((wide_registers(target), wide_registers(",".join(added))))
    while grown := [to for to, sources in flows if sources & found and not to <= found]:
        found.update(*grown)
    return found


def first_unfenced(code, start, is_wanted, is_fence):
    """A wanted instruction that control can reach from `start` with no such fence between."""
    labels = {instruction.label: index for index, instruction in enumerate(code)}
    pending, seen = [start + 1], set()
    while pending:
        index = pending.pop()
        if index in seen or index == len(code):
            continue
        seen.add(index)
        instruction = code[index]
        if is_wanted(instruction):
            return instruction
        if instruction.name == "bra":
            pending.append(labels[instruction.operands])
        elif instruction.name == "brx":
            pending.extend(labels.values())
        ends_path = is_fence(instruction) or instruction.name in ("bra", "ret", "exit")
        if instruction.guarded or not ends_path:
            pending.append(index + 1)
    return None


def unfenced_store_after(code, start):
    """A store to another rank that control can reach from `start` with no system fence between."""
    return first_unfenced(
        code,
        start,
        lambda at: at.name == "st" and at.is_ordered,
        lambda at: at.is_fence and at.has_system_scope,
    )


def uses_multimem(instruction, users):
    called = re.findall(r"[\w$]+", instruction.operands) if instruction.name == "call" else ()
    return instruction.is_multimem or not users.isdisjoint(called)


def multimem_users(functions):
    """The names of the functions that have a multimem instruction, or call one that does."""
    users = set()
    while grown := {
        name
        for name, code in functions.items()
        if name not in users and any(uses_multimem(instruction, users) for instruction in code)
    }:
        users |= grown
    return users


def multimem_faults(code, users):
    """What a peer has written through its own address needs a proxy fence after the acquire."""
    for index, instruction in enumerate(code):
        modifiers = instruction.modifiers
        if instruction.is_multimem and not instruction.has_system_scope:
            yield "multimem below system scope", instruction
        is_narrow = modifiers & {"f16", "f16x2", "bf16", "bf16x2"} and "f32" not in modifiers
        if instruction.is_multimem and "add" in modifiers and is_narrow:
            yield "narrow accumulation", instruction
        if "acquire" in modifiers and (
            access := first_unfenced(
                code, index, lambda at: uses_multimem(at, users), lambda at: at.is_alias_fence
            )
        ):
            yield "no alias fence", access


def faults(code):
    pointers = loaded_pointers(code)
    for index, instruction in enumerate(code):
        if "nc" in instruction.modifiers or instruction.name in ("ldu", "tex", "tld4"):
            yield "non-coherent load", instruction
        if instruction.is_ordered and not instruction.has_system_scope:
            yield "access below system scope", instruction
        is_local_fence = instruction.is_fence and not instruction.has_system_scope
        if is_local_fence and (store := unfenced_store_after(code, index)):
            yield "fence below system scope", store
        if instruction.is_atomic:
            address = wide_registers(re.search(r"\[.*\]", instruction.operands)[0])
            if instruction.has_system_scope or address & pointers:
                yield "remote atomic", instruction


def main(paths):
    count = ordered = problems = 0
    has_kernels = False
    for path in paths:
        text = re.sub(r"//.*|^\s*\.loc\s.*", "", Path(path).read_text(), flags=re.MULTILINE)
        has_kernels |= ".entry" in text or ".target" not in text
        functions = {
            name: [Instruction(*parts) for parts in STATEMENT.findall(body)]
            for name, body in FUNCTION.findall(text)
        }
        users = multimem_users(functions) if "multimem." in text else set()
        count += len(functions)
        for name, code in functions.items():
            ordered += sum(instruction.is_ordered for instruction in code)
            found = [*faults(code), *(multimem_faults(code, users) if name in users else ())]
            problems += len(found)
            for fault, instruction in found:
                print(f"{path}: {name}: {fault}: {instruction.text}")
    print(f"{count} functions, {ordered} accesses that synchronise, {problems} problems")
    return 1 if problems or (has_kernels and not ordered) else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
