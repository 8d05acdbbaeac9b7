"""Reads a Hopper cubin's machine code, to tell whether a kernel is safe to start early.

Each kernel's source begins with `griddepcontrol.wait`, but a compiler may move a load through a
`__restrict__` pointer above it, so only the machine code can tell.
"""

import functools
import struct

# ELF64: the offset and count of the sections, and the section of their names.
HEADER = struct.Struct("<40xQ12xHH")
SECTION = struct.Struct("<I20xQQ24x")  # its name, offset and size
INSTRUCTION = struct.Struct("<H14x")  # its opcode in 9 bits, operand kinds in 3, and predicate in 4
WAIT = 0x782E  # ACQBULK with no predicate, which is what griddepcontrol.wait compiles to
# Arithmetic and S2R, then LDC and S2UR. Every branch and memory access has another opcode.
HARMLESS_OPCODES = {*range(0x140), 0x182, 0x1C3}


def sections(cubin: bytes) -> dict[str, slice]:
    """Where each of a cubin's sections lies, by name."""
    start, count, names = HEADER.unpack_from(cubin)
    table = list(SECTION.iter_unpack(cubin[start : start + count * SECTION.size]))
    named = ((table[names][1] + name, slice(at, at + size)) for name, at, size in table)
    return {cubin[name : cubin.index(0, name)].decode(): place for name, place in named}


@functools.cache
def waits_first(cubin: bytes, kernel: str) -> bool:
    """Whether every thread waits for the kernel's predecessors before it accesses memory."""
    for (bits,) in INSTRUCTION.iter_unpack(cubin[sections(cubin)[f".text.{kernel}"]]):
        if bits == WAIT or bits & 0x1FF not in HARMLESS_OPCODES:
            return bits == WAIT
    return False
