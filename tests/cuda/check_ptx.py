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
        self.text = f"{opcode} {self.operands}"
        self.is_fence = self.name in ("fence", "membar")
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


def unfenced_store_after(code, start):
    """A store to another rank that control can reach from `start` with no system fence between."""
    labels = {instruction.label: index for index, instruction in enumerate(code)}
    pending, seen = [start + 1], set()
    while pending:
        index = pending.pop()
        if index in seen or index == len(code):
            continue
        seen.add(index)
        instruction = code[index]
        if instruction.name == "st" and instruction.is_ordered:
            return instruction
        if instruction.name == "bra":
            pending.append(labels[instruction.operands])
        elif instruction.name == "brx":
            pending.extend(labels.values())
        fenced = instruction.is_fence and instruction.has_system_scope
        if instruction.guarded or not (fenced or instruction.name in ("bra", "ret", "exit")):
            pending.append(index + 1)
    return None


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
    functions = ordered = problems = 0
    for path in paths:
        text = re.sub(r"//.*|^\s*\.loc\s.*", "", Path(path).read_text(), flags=re.MULTILINE)
        for name, body in FUNCTION.findall(text):
            code = [Instruction(*parts) for parts in STATEMENT.findall(body)]
            functions += 1
            ordered += sum(instruction.is_ordered for instruction in code)
            for fault, instruction in faults(code):
                problems += 1
                print(f"{path}: {name}: {fault}: {instruction.text}")
    print(f"{functions} functions, {ordered} accesses that synchronise, {problems} problems")
    return 1 if problems or not ordered else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
