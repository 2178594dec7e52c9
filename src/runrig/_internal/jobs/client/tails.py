"""Finding where the last lines of logs begin, by reading back from their ends.

It needs only reads from an offset, so it works with agents of every release.
"""

import contextlib
from collections import deque
from collections.abc import Iterator, Sequence

from runrig._internal.jobs.client.logs import PAST_THE_END
from runrig._internal.jobs.client.reader import OutputPart, OutputReader
from runrig._internal.jobs.output import frames
from runrig._internal.jobs.output.frames import Frame

_USUAL_LINE_BYTES, _SMALLEST_WINDOW_BYTES = 128, 4096
_GROWTH = 8  # Of a window that holds too few lines.


def skip_to_last_lines(reader: OutputReader, parts: Sequence[OutputPart], lines: int) -> None:
    """Move each log's offset to the start of its last lines.

    One that cannot be read stays where it is, so that whoever reads it next is told why.
    """
    parts = [part for part in parts if part.offset != PAST_THE_END]
    sizes = {}
    for part, source in _read(reader, dict.fromkeys(parts, PAST_THE_END)):
        sizes[part] = deque(source, 1)[0].number  # That of its END.
    if not lines:
        for part, size in sizes.items():
            part.offset = size
        return
    window = max(lines * _USUAL_LINE_BYTES, _SMALLEST_WINDOW_BYTES)
    while sizes := {part: size for part, size in sizes.items() if size > lines}:
        offsets = {part: max(size - window, 0) for part, size in sizes.items()}
        for part, source in _read(reader, offsets):
            start, has_more = _start_of_last(lines, source, offsets[part])
            part.offset = start or 0
            if start or not has_more:
                del sizes[part]
        window *= _GROWTH


def _read(
    reader: OutputReader, offsets: dict[OutputPart, int]
) -> Iterator[tuple[OutputPart, Iterator[Frame]]]:
    """Yield each log with its frames from an offset, and leave its own offset as it is."""
    probes = [OutputPart(part.attempt, part.name) for part in offsets]
    for probe, offset in zip(probes, offsets.values(), strict=True):
        probe.offset = offset
    with contextlib.closing(reader.read(probes)) as answers:
        for part, (_, source) in zip(offsets, answers, strict=True):
            yield part, source


def _start_of_last(lines: int, source: Iterator[Frame], offset: int) -> tuple[int | None, bool]:
    """Return where the last lines begin, if that is in the window from `offset`.

    Also return whether there is more to read before the window.
    """
    starts: deque[int] = deque(maxlen=lines + 1)  # The places after the last line ends.
    first, end = None, offset
    for frame in source:
        if frame.kind == frames.AGAIN:  # The window comes anew.
            starts.clear()
        elif frame.kind == frames.DATA:
            first = frame.number if first is None else first
            end, stop = frame.number + len(frame.data), len(frame.data)
            found: list[int] = []
            while len(found) <= lines and (stop := frame.data.rfind(b"\n", 0, stop)) >= 0:
                found.append(frame.number + stop + 1)
            starts.extend(reversed(found))
    if starts and starts[-1] == end:  # No line begins there yet.
        starts.pop()
    return starts[-lines] if len(starts) >= lines else None, offset > 0 and first == offset
