"""What each Xid, the driver's number for an error on a GPU, means for that GPU."""

# A program's own errors, as NVIDIA's device plugin for Kubernetes lists them.
APPLICATION_ERRORS = frozenset({13, 31, 43, 45, 68, 109})

# After these, NVIDIA's catalogue asks for nothing, or only for a restart of the program that they
# have ended. A task that is still running is left alone.
MILD = frozenset(
    {8, 11, 14, 25, 32, 37, 38, 39, 40, 41, 44, 60, 63, 66, 67, 69, 70, 71, 72, 75, 76, 77, 80}
    | {82, 83, 84, 85, 86, 88, 89, 92, 93, *range(96, 109), 121, *range(126, 136), 137, 139, 141}
    | {152, 153, 154, 157, *range(160, 166)}
)

NEED_A_RESET = frozenset({48, 95, 140})  # Which clears the GPU's count of memory errors.

_MEANINGS = {
    48: "a double-bit error in its memory",
    54: "its power cable is not connected",
    62: "its microcontroller has halted",
    63: "it has set bad memory aside",
    64: "it cannot set bad memory aside",
    74: "an NVLink error",
    79: "it has fallen off the bus",
    92: "many single-bit errors in its memory",
    94: "a contained error in its memory",
    95: "an uncontained error in its memory",
    119: "its firmware does not answer",
    120: "an error in its firmware",
    140: "an unrecovered error in its memory",
}


def describe(xid: int) -> str:
    return f"Xid {xid}, {_MEANINGS[xid]}" if xid in _MEANINGS else f"Xid {xid}"
