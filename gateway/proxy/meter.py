"""Measures a stream of server-sent events and says which bytes the client may have. No I/O.

Only whole events leave, so that an error event can follow any of them. However the stream is split, the same bytes
leave and the same outputs are counted.
"""

import re
from collections.abc import Callable

import msgspec

from gateway.core.request import Progress, Usage
from gateway.proxy.dialects.base import UNREADABLE, Dialect, Fault, Reading
from gateway.proxy.renaming import rename_event, replace_event_ids
from gateway.proxy.resume import Transcript

LARGEST_EVENT = 64 << 20  # also the most preamble; one event may list a whole prompt's token ids
_EVENT_END = re.compile(rb"\n\r?\n")
_DATA = re.compile(rb"^data: ?(.*)", re.MULTILINE)
_SLOT = b'"\\u0077eir"'  # stands for the text while a template is renamed; no encoder writes a letter so
_NO_TEMPLATE = b"\n\n\n"  # no event starts like this


class Meter:
    def __init__(
        self, dialect: Dialect, progress: Progress, *, hide_usage: bool, transcript: Transcript | None = None
    ) -> None:
        self._dialect, self._progress, self._hide_usage, self._transcript = dialect, progress, hide_usage, transcript
        self.first: float | None = None
        self.last = self.max_gap = self.heard = 0.0
        self.outputs = 0
        self.position = 0  # events other than outputs that the client has
        self.model: str | None = None  # to put in place of the replica's name for it
        self.shown: tuple[bytes, bytes] | None = None  # the template as the client gets it, if that differs
        self.shown_id: Callable[[str], str] | None = None  # gives what the client gets for a Response's id
        self._overdue = False
        self.restart()

    def restart(self) -> None:
        """Begin another replica's stream. The client does not get a second preamble."""
        self.open = False  # output or a finish has arrived, and nothing is held any more
        self.complete = False
        self.finishes = 0
        self.finished = 0.0
        self.fault: Fault | None = None
        self.usage: Usage | None = None
        self.id: str | None = None
        self._repeats = self.position
        self._partial, self._preamble = bytearray(), bytearray()
        self._withheld: bytearray | None = None  # the replica's error event and what follows it
        self._head = self._tail = _NO_TEMPLATE

    def feed(self, data: bytes, now: float) -> bytes:
        self.heard = now
        if not self._partial and len(self._preamble) + len(data) <= LARGEST_EVENT:
            if token := self._take_token(data, now):
                return token
            if data.partition(b"\n")[2] == b"\n":  # one event of one line, as most reads are
                return self._take(data, now)
        partial, passed, start = self._partial, [], 0
        searched = max(len(partial) - 2, 0)
        partial += data
        while end := _EVENT_END.search(partial, max(start, searched)):
            event = bytes(partial[start : end.end()])
            passed.append(self._take_token(event, now) or self._take(event, now))
            start = end.end()
        del partial[:start]
        if len(partial) + len(self._preamble) > LARGEST_EVENT:
            self._stop(Fault(502, "The replica sent an event that is too large.", disguised=True), b"")
        return b"".join(passed)

    def close(self, now: float) -> bytes:
        """The response has ended in good order. Its last event may lack the blank line."""
        rest = bytes(self._partial)
        self._partial.clear()
        return self._take(rest, now) if rest and (self.complete or self._read(rest).last) else b""

    def release_preamble(self) -> bytes:
        """Stop holding what comes before the first output."""
        self._overdue = True
        preamble = bytes(self._preamble)
        self._preamble.clear()
        self.position += preamble.startswith(b"data:") + preamble.count(b"\ndata:")
        return preamble

    def release_fault(self) -> bytes:
        """Let the replica's error event, and whatever follows it, through."""
        withheld, self._withheld, self.open = self._withheld, None, True
        return self.release_preamble() + (withheld or b"")

    def template(self) -> tuple[bytes, bytes] | None:
        """The bytes around an output's text, if the next such event needs nothing but `count_output`."""
        return None if self._partial or self._transcript or self._head is _NO_TEMPLATE else (self._head, self._tail)

    def count_output(self, now: float) -> None:
        if not self.outputs:
            self.first = now
        elif now - self.last > self.max_gap:
            self.max_gap = now - self.last
        progress = self._progress
        progress.last_event = self.last = now
        progress.events += 1
        self.outputs += 1

    def _take_token(self, event: bytes, now: float) -> bytes | None:
        """Pass one event that differs from an earlier output only in its text, without decoding it."""
        head, tail, transcript = self._head, self._tail, self._transcript
        shown = transcript.without_usage(event) if transcript else event
        start, end = len(head), len(shown) - len(tail)
        if start >= end or not shown.startswith(head) or not shown.endswith(tail) or 10 in shown[start:end]:
            return None
        if transcript:
            transcript.extend(shown[start:end], event)
        self.count_output(now)
        return shown[start:end].join(self.shown) if self.shown else shown

    def _take(self, event: bytes, now: float) -> bytes:
        if self._withheld is not None:
            self._withheld += event
            return b""
        if self.fault:
            return event
        reading = self._read(event)
        if reading.id:
            self.id = reading.id
            if self.shown_id:
                event = replace_event_ids(event, self.shown_id)
        if reading.fault and not self.complete:
            self._stop(reading.fault, rename_event(event, self.model) if self.model else event)
            return b""
        transcript = self._transcript
        if transcript:
            event = transcript.note(event, reading)
        if reading.text and not reading.finishes and (transcript.only_strips if transcript else not reading.usage):
            self._learn_template(event, reading.text)
        self._measure(reading, now)
        if self.model:
            event = rename_event(event, self.model)
        return b"" if reading.usage_only and self._hide_usage else self._pass(event, reading)

    def _read(self, event: bytes) -> Reading:
        line, _, rest = event.partition(b"\n")
        data = (line[5:] if rest == b"\n" and line[:5] == b"data:" else b"\n".join(_DATA.findall(event))).strip()
        try:
            return self._dialect.read_event(data) if data else Reading()
        except UNREADABLE:
            return Reading(output=True)  # holding it back could hold back the whole answer

    def _learn_template(self, event: bytes, text: str) -> None:
        quoted = msgspec.json.encode(text)
        head, found, tail = event.rpartition(quoted)
        if not found:
            return
        self.shown = None
        if self.model:
            before, found, after = rename_event(head + _SLOT + tail, self.model).partition(_SLOT)
            self.shown = (before + b'"', b'"' + after) if (before, after) != (head, tail) else None
        self._head, self._tail = (head + b'"', b'"' + tail) if found else (_NO_TEMPLATE, _NO_TEMPLATE)

    def _measure(self, reading: Reading, now: float) -> None:
        if reading.output:
            self.count_output(now)
        if reading.finishes or reading.last:
            self.finishes += reading.finishes
            self.finished = self.finished or now
            self.complete |= reading.last
        if usage := reading.usage:
            # Anthropic's API may give the prompt's size only in its first event.
            earlier = self.usage if not usage.input_tokens else None
            self.usage = earlier._replace(output_tokens=usage.output_tokens) if earlier else usage

    def _pass(self, event: bytes, reading: Reading) -> bytes:
        if self.open or reading.output or self.finished:
            self.position += not reading.output and b"data:" in event
            if self.open:
                return event
            self.open = True
            return self.release_preamble() + event
        if self._repeats and _DATA.search(event):
            self._repeats -= 1
            return b""
        self._preamble += event
        return self.release_preamble() if self._overdue else b""

    def _stop(self, fault: Fault, event: bytes) -> None:
        self.fault, self._withheld = fault, bytearray(event)
        self._head = self._tail = _NO_TEMPLATE
