"""Reads from a cubin what the driver would: each kernel's parameters and resources."""

import ctypes
import math
import re
import struct
from dataclasses import dataclass

from tests.emulator.streams import require

# Attributes in the .nv.info sections, named as nvdisasm prints them.
MAX_THREADS, KPARAM_INFO, REGCOUNT, KPARAM_INFO_V2 = 0x05, 0x17, 0x2F, 0x45
SIZED_FORMAT = 4
REGISTERS_PER_SM = 65536
RESERVED_SHARED_BYTES = 1024  # from sm_90 on, a kernel's shared section starts with these
# ELF64: the offset, entry size and count of the segments and the sections; the section of names.
HEADER = struct.Struct("<32xQQ6xHHHHH")
SECTION = struct.Struct("<I20xQQ24x")  # its name, offset and size
SYMBOL = struct.Struct("<I20x")  # its name
WAIT = (0x782E).to_bytes(8, "little")  # the first half of an ACQBULK instruction


@dataclass(frozen=True)
class Kernel:
    name: str
    parameter_sizes: list[int]
    max_threads: int
    static_shared_bytes: int
    registers: int
    has_wait: bool  # griddepcontrol.wait

    def check_arguments(self, sizes):
        wanted = self.parameter_sizes
        require(sizes == wanted, f"{self.name} takes arguments of {wanted} bytes, not {sizes}")

    def check_launch(self, threads, shared_bytes, card):
        require(threads <= self.max_threads, f"{self.name}: over its launch bound")
        shared_bytes += self.static_shared_bytes
        require(shared_bytes <= card.shared_bytes, f"{self.name}: too much shared memory")
        # Registers go to threads in eights, and warps are spread over four schedulers.
        registers = 8 * math.ceil(self.registers / 8) * 128 * math.ceil(threads / 128)
        require(registers <= REGISTERS_PER_SM, f"{self.name}: too many registers")


def cuda_major(cubin):
    """Of the compiler that built it."""
    return int(re.search(rb"Cuda compilation tools, release (\d+)", cubin)[1])


def cubin_at(address):
    """The driver is given no length, but a cubin ends with one of its two tables."""
    header = HEADER.unpack(ctypes.string_at(address, HEADER.size))
    segments, sections, segment_bytes, segment_count, section_bytes, section_count, _ = header
    ends = segments + segment_bytes * segment_count, sections + section_bytes * section_count
    return ctypes.string_at(address, max(ends))


def read_kernels(cubin, capability):
    sections, section_sizes = _sections(cubin)
    registers = {}
    for attribute, data in _attributes(sections[".nv.info"]):
        if attribute == REGCOUNT:
            symbol, count = struct.unpack("II", data)
            (name,) = SYMBOL.unpack_from(sections[".symtab"], symbol * SYMBOL.size)
            registers[_text(sections[".strtab"], name)] = count

    kernels = {}
    for name, count in registers.items():
        sizes, max_threads = {}, 1024
        for attribute, data in _attributes(sections[f".nv.info.{name}"]):
            if attribute in (KPARAM_INFO, KPARAM_INFO_V2):
                _, ordinal, _, word = struct.unpack("IHHI", data)
                sizes[ordinal] = word >> 18 if attribute == KPARAM_INFO else word & 0xFFFF
            elif attribute == MAX_THREADS:
                max_threads = math.prod(struct.unpack("III", data))
        shared = section_sizes.get(f".nv.shared.{name}", 0)
        shared = max(shared - RESERVED_SHARED_BYTES, 0) if capability >= 90 else shared
        parameters, has_wait = [sizes[i] for i in sorted(sizes)], WAIT in sections[f".text.{name}"]
        kernels[name] = Kernel(name, parameters, max_threads, shared, count, has_wait)
    return kernels


def _sections(cubin):
    """Their bytes and their sizes, by name. One for shared memory has only a size.

    This does not use cudacnn's own reader, since the stand-in also serves earlier releases.
    """
    _, start, _, _, _, count, names = HEADER.unpack_from(cubin)
    table = list(SECTION.iter_unpack(cubin[start : start + count * SECTION.size]))
    named = {_text(cubin, table[names][1] + name): (at, size) for name, at, size in table}
    contents = {name: cubin[at : at + size] for name, (at, size) in named.items()}
    return contents, {name: size for name, (_, size) in named.items()}


def _text(data, start):
    return data[start : data.index(0, start)].decode()


def _attributes(data):
    offset = 0
    while offset < len(data):
        form, attribute, size = struct.unpack_from("BBH", data, offset)
        start = offset + 4
        offset = start + (size if form == SIZED_FORMAT else 0)
        yield attribute, data[start:offset]
