"""Device rules under cgroups v2, where they are a BPF program."""

import ctypes
import os
import struct
from collections.abc import Sequence

from runrig._internal.agent.isolators.devices import ANY, DeviceRule

_SYSTEM_CALLS = {"x86_64": 321, "aarch64": 280, "riscv64": 280, "ppc64le": 361}
_LOAD, _ATTACH, _DETACH, _DESCRIPTOR_BY_ID, _QUERY = 5, 8, 9, 13, 16
_PROGRAM_TYPE, _ATTACH_TYPE, _ALLOW_MULTI = 15, 6, 2
_MAX_PROGRAMS = 64

_READ_WORD, _COPY, _SET, _AND, _SHIFT = 0x61, 0xBF, 0xB7, 0x57, 0x77  # Operations.
_SKIP_UNLESS, _EXIT = 0x55, 0x95
_RESULT, _REQUEST, _TYPE, _ACCESS, _MAJOR, _MINOR = range(6)  # Registers.
_SCRATCH = _REQUEST
_TYPES = {"b": 1, "c": 2}
_ACCESSES = {"m": 1, "r": 2, "w": 4}
_libc = ctypes.CDLL(None, use_errno=True)


def install(cgroup: str, rules: Sequence[DeviceRule], allow_others: bool) -> None:
    """Replace a cgroup's device rules. The last rule that matches a device counts."""
    directory = os.open(cgroup, os.O_RDONLY | os.O_DIRECTORY)
    try:
        earlier = _attached(directory)
        _change(_ATTACH, directory, _load(_program(rules, allow_others)), _ALLOW_MULTI)
        for program_id in earlier:
            _change(_DETACH, directory, _bpf(_DESCRIPTOR_BY_ID, _attributes("I", program_id)), 0)
    finally:
        os.close(directory)


def _program(rules: Sequence[DeviceRule], allow_others: bool) -> bytes:
    """Compile rules to BPF, which unpacks the request, and then tries them from the last."""
    code = [
        _instruction(_READ_WORD, _TYPE, _REQUEST),
        _instruction(_COPY, _ACCESS, _TYPE),
        _instruction(_AND, _TYPE, value=0xFFFF),
        _instruction(_SHIFT, _ACCESS, value=16),
        _instruction(_READ_WORD, _MAJOR, _REQUEST, offset=4),
        _instruction(_READ_WORD, _MINOR, _REQUEST, offset=8),
    ]
    for rule in reversed(rules):
        code += _check_rule(rule)
    return b"".join([*code, *_return(allow_others)])


def _check_rule(rule: DeviceRule) -> list[bytes]:
    """Return instructions that answer if the rule matches, and otherwise go on to the next."""
    other_accesses = sum(bit for letter, bit in _ACCESSES.items() if letter not in rule.access)
    wanted = {_SCRATCH: 0, _TYPE: _TYPES[rule.type], _MAJOR: rule.major, _MINOR: rule.minor}
    code = _return(rule.allow)
    for register, value in wanted.items():
        if value != ANY:
            code.insert(0, _instruction(_SKIP_UNLESS, register, offset=len(code), value=value))
    return [
        _instruction(_COPY, _SCRATCH, _ACCESS),
        _instruction(_AND, _SCRATCH, value=other_accesses),
        *code,
    ]


def _return(allow: bool) -> list[bytes]:
    return [_instruction(_SET, _RESULT, value=allow), _instruction(_EXIT, 0)]


def _instruction(code: int, target: int, source: int = 0, offset: int = 0, value: int = 0) -> bytes:
    return struct.pack("<BBhi", code, source << 4 | target, offset, value)


def _load(code: bytes) -> int:
    program, licence = ctypes.create_string_buffer(code), ctypes.create_string_buffer(1)
    addresses = map(ctypes.addressof, (program, licence))
    return _bpf(_LOAD, _attributes("IIQQ", _PROGRAM_TYPE, len(code) // 8, *addresses))


def _attached(directory: int) -> list[int]:
    """Return the ids of the device programs that a cgroup has."""
    ids = (ctypes.c_uint32 * _MAX_PROGRAMS)()
    query = _attributes("IIIIQI", directory, _ATTACH_TYPE, 0, 0, ctypes.addressof(ids), len(ids))
    _bpf(_QUERY, query)
    return [program_id for program_id in ids if program_id]


def _change(command: int, directory: int, program: int, flags: int) -> None:
    try:
        _bpf(command, _attributes("IIII", directory, program, _ATTACH_TYPE, flags))
    finally:
        os.close(program)


def _attributes(layout: str, *values: int) -> ctypes.Array[ctypes.c_char]:
    return ctypes.create_string_buffer(struct.pack(layout, *values), 128)


def _bpf(command: int, attributes: ctypes.Array[ctypes.c_char]) -> int:
    call = _SYSTEM_CALLS.get(os.uname().machine, -1)
    result: int = _libc.syscall(call, command, attributes, len(attributes))
    if result < 0:
        cause = os.strerror(ctypes.get_errno())
        raise OSError(ctypes.get_errno(), f"the kernel refuses the device filter ({cause})")
    return result
