"""What one replica's engine is doing, inferred from when requests were sent and what came back.

Every decoding request gains a token in the same engine step, so one clock serves them all: `chunks` counts the
outputs of any stream that has been there throughout. The progress of two streams drive it, and the cost model
does when nothing is streamed. That makes each update O(1), and lets requests that show no progress (not streamed,
or another gateway's) be followed like the rest.
"""

from gateway.core.replica import Replica
from gateway.policies.slack.budget import Budget
from gateway.policies.slack.cost import ALIKE, CONTEXT, DECODED, LAUNCHES, PAIRS, PREFILLED, SETTLED, STEPS, Cost
from gateway.policies.slack.delays import Delays
from gateway.policies.slack.track import Track

RESOLUTION = 0.001  # seconds; less is not worth accounting for
WINDOW = 0.3  # busy seconds that make an observation
LONG_WINDOW = 3.0  # after which one is taken even with a prefill under way
GROWTH = 1.5  # of that wait with each observation from the first, so that a gateway that starts in overload learns soon
PIPELINE = 2  # steps that end between sending a request to a busy engine and its first token, at the least
LEAST_LEFT, OVERDUE = 0.1, 0.5  # a prefill not seen to end has left this share of its time, or this of its lateness
CHUNK_MEMORY = 0.9  # tokens a chunk follow the last ten streams or so
STRETCH_GAIN = 0.2  # likewise the slowing by bypassing requests, over five windows
SILENCE, SILENT_CHUNKS = 0.25, 8  # seconds and chunks, past both of which a stream is being held back
HIDDEN = 2.0  # times its prediction, after which a prefill that no gauge shows waiting has ended unseen
TELLING, BORNE_GAIN = 0.1, 0.5  # a wait predicted to last this many seconds tests the costs; the last few count
GUESSED, GUESS_GAIN = 0.3, 0.2  # with this share of its last five observations guessed, a replica goes by common costs
LEAST_STRETCH, MOST_STRETCH = 0.1, 20.0  # below 1 only while the costs are a guess; beyond these it is a stall


class Timeline:
    def __init__(self, replica: Replica, common: Cost | None = None) -> None:
        """`common` is what the pool's like replicas learn together. Whole responses teach each too little alone."""
        self.replica = replica
        self.own = Cost()
        self.common = self.cost = common or self.own  # `cost` is whichever of the two is trusted
        self.delays = Delays()
        self.budget = Budget()
        self.starting: dict[Track, None] = {}  # sent, without a first token; in the order sent
        self.decoding: dict[Track, None] = {}
        self.chunks = 0.0
        self.tokens_per_chunk = 1.0
        self.requests = 0
        self.sequences = 0  # choices of all requests
        self._borne_out = 0.0  # the share of their predicted wait that recent first tokens really took
        self.stretch = 1.0  # how much slower requests that bypass the gateway make everything
        self.idle_since = -float("inf")
        self.blind_from = self.blind_until = -float("inf")  # the gateway's own last stall, and its catching up
        self.changes = 0  # grows when anything but the time does

        self._streams: dict[Track, None] = {}  # the decoding requests whose progress is seen
        self._prompts = 0
        self._starting_prompts = self._decoding_sequences = 0
        self._origins = self._prefill_work = 0.0
        self._chunk_sums = (1.0, 1.0)  # decayed tokens and chunks of finished streams
        self._now = self._prefill_began = self._last_first = self._last_whole = -float("inf")
        self._totals = [0.0] * 6  # all work so far, in the cost model's terms
        self._window_totals = self._totals.copy()
        self._window_busy = 0.0
        self._window_blind = False
        self._closing = False  # the window waits for the other first tokens of the same step
        self._guessed = 1.0
        self._pairs = 0.0  # of the prefills to do
        self._first_chunk = 0.0  # the chunk clock at the last first token

    @property
    def context(self) -> float:
        """Prompt and output tokens of all requests."""
        return self._prompts + (self._decoding_sequences * self.chunks - self._origins) * self.tokens_per_chunk

    @property
    def step(self) -> float:
        """Seconds between tokens once everything sent is decoding."""
        return self.cost.step(self.context, self.sequences) * self.stretch

    @property
    def sure_prefill(self) -> float:
        """The share of a predicted prefill to count on. In a flood, first tokens tell long before a window closes."""
        return (
            max(self.cost.sure_prefill, self._borne_out) if self.cost.observations < SETTLED else self.cost.sure_prefill
        )

    def made(self, track: Track) -> float:
        """Tokens a choice that a decoding request has."""
        return 1 + (self.chunks - track.origin - 1) * self.tokens_per_chunk

    def timed(self, track: Track, now: float) -> bool:
        """Whether the time since it was sent is the engine's doing."""
        return now > self.blind_until and not self.blind_from <= track.sent <= self.blind_until

    def backlog(self, now: float) -> float:
        """Seconds of prefill still to do."""
        if not self.starting:
            return 0.0
        left = self._prefill_work - (now - self._prefill_began)
        least = LEAST_LEFT * self._prefill_work
        return left if left > least >= 0 else max(left, least, -OVERDUE * left)

    def backlog_at(self, cost: Cost, now: float) -> float:
        """The same at other costs."""
        if not self.starting or self._prefill_work <= 0:
            return 0.0
        work = cost.weights[PREFILLED] * self.replica.pending + cost.weights[PAIRS] * self._pairs
        return work * self.backlog(now) / self._prefill_work

    def launches(self, now: float, step: float) -> bool:
        """Whether a prompt sent now needs a step of its own, rather than sharing the last one's."""
        return not self.starting or now - next(reversed(self.starting)).sent >= step / 2

    def send(self, track: Track, now: float) -> None:
        self.advance(now)
        step = self.step
        queued_step = step if self.decoding else 0.0
        if not self.starting:
            self._prefill_began = now + queued_step
        track.launches = self.launches(now, step)
        track.prefill = self._predict_prefill(track)
        track.mark = None if track.stream or track.remote else self._totals.copy()
        self.starting[track] = None
        self._count(track, 1)
        self._count_pending(track, 1)
        track.chunked = self.replica.pending // self.budget.tokens
        track.expected, track.origin = now + self.backlog(now) + queued_step + track.chunked * step, self.chunks

    def first_token(self, track: Track, now: float) -> None:
        self.advance(now, 0.0)
        track.late = now - track.arrived > track.first_limit or (track.request.retries > 0 and track.late)
        if track not in self.starting:
            return
        if track.stream and not track.remote and self.timed(track, now):
            self._learn_budget(track)
            passed_over = max((self.chunks - track.origin - PIPELINE) * self.tokens_per_chunk - track.chunked, 0.0)
            self.delays.add_intake(passed_over * self.step, now)
            if (predicted := track.expected - track.sent) > TELLING:
                self._borne_out += BORNE_GAIN * (min((now - track.sent) / predicted, 1.0) - self._borne_out)
            if self.cost.observations >= SETTLED and self._new_step(now):
                self.delays.add_delay(now - track.expected)
        self._finish_prefill(track, now)
        if self.starting:
            self._closing = True
        else:
            self._close_window(at_first=True)

    def end(self, track: Track, now: float, output_tokens: int | None) -> None:
        """`output_tokens` is None unless the response was whole."""
        self.advance(now)
        if track in self.starting and output_tokens is not None:
            self._finish_prefill(track, now)
        if track in self.starting:
            del self.starting[track]
            self._count_pending(track, -1)
            self._window_blind = True  # some unknown part of it was computed
        else:
            if output_tokens is not None and self.timed(track, now):
                self._learn_from_answer(track, now, output_tokens / track.choices)
            del self.decoding[track]
            self._streams.pop(track, None)
            self._count_decoding(track, -1)
        self._count(track, -1)
        if not self.requests:
            self.idle_since, self._origins, self._prefill_work = now, 0.0, 0.0
        self._close_window()

    def still_waiting(self, requests: int, now: float) -> None:
        """The engine shows that many in its queue, so the last prefills that were only assumed are still to come."""
        back: list[Track] = []
        for track in reversed(self.decoding):
            if len(self.starting) + len(back) >= requests or track.stream:
                break
            back.append(track)
        for track in back:
            del self.decoding[track]
            self._count_decoding(track, -1)
            track.first, track.prefill = None, self._predict_prefill(track)
            self._count_pending(track, 1)
            self._count_prefilled(track, -1)
            self.replica.still_pending(track.request)
        if back:
            self.starting, self._prefill_began = dict.fromkeys([*reversed(back), *self.starting]), now

    def advance(self, now: float, least: float = RESOLUTION) -> None:
        """Account for the time since the last call, unless that is too little to be worth the work."""
        elapsed = now - self._now
        if elapsed <= least:
            return
        if self._closing and self._new_step(now):
            self._closing = False
            self._close_window(at_first=True)
        if self.stretch != 1 and not self.replica.gauges.bypassing:
            self.stretch, self.changes = 1.0, self.changes + 1
        if not self.requests:
            self._now = now
            return
        self._window_blind |= self._now < self.blind_until
        chunks = self._chunks_in(elapsed)
        self._now = now
        self._window_busy += elapsed
        if chunks > 0:
            steps, totals = chunks * self.tokens_per_chunk, self._totals
            decoded = steps * self._decoding_sequences
            totals[STEPS] += steps
            totals[CONTEXT] += steps * (self.context - self._starting_prompts + decoded / 2)
            totals[DECODED] += decoded
            self.chunks += chunks
            self.changes += 1
            if self.starting and self._streams and self._prefill_began < now:
                # Time that went into decoding did not go into the prefills.
                self._prefill_began = min(self._prefill_began + steps * self.step, now)
        if self.starting:
            self._assume_prefills(now)
        else:
            self._close_window()

    def _new_step(self, now: float) -> bool:
        """Whether the last first token came in an earlier step."""
        return now - self._last_first > self.cost.weights[STEPS] / 2

    def _learn_budget(self, track: Track) -> None:
        if not self._streams:
            self.budget.interrupt()
            return
        read = track.origin + PIPELINE + self.delays.usual / (self.step * self.tokens_per_chunk)
        steps = max((self.chunks - max(read - 1, self._first_chunk)) * self.tokens_per_chunk, 1.0)
        self.budget.observe(track.new_tokens, steps * (self.chunks > self._first_chunk), read + 1 <= self._first_chunk)

    def _predict_prefill(self, track: Track) -> float:
        return (
            self.cost.prefill(track.prompt_tokens, track.new_tokens) + self.cost.launch * track.launches
        ) * self.stretch

    def _chunks_in(self, elapsed: float) -> float:
        while self._streams:
            # Two witnesses, since one may be preempted, or held back by its client or a tool parser.
            old, new = next(iter(self._streams)), next(reversed(self._streams))
            if silent := self._silent(old, self._now + elapsed) or self._silent(new, self._now + elapsed):
                del self._streams[silent]
                self._window_blind = True
                continue
            return (
                max(old.origin + old.progress.events / old.choices, new.origin + new.progress.events / new.choices)
                - self.chunks
            )
        if not self.decoding:
            return 0.0
        self._window_blind = True
        return max(elapsed - self.backlog(self._now), 0.0) / (self.step * self.tokens_per_chunk)

    def _silent(self, track: Track, now: float) -> Track | None:
        """It has fallen behind the others, or is quiet with no prefill to explain it."""
        if now < self.blind_until:
            return None
        if track.origin + track.progress.events / track.choices < self.chunks - SILENT_CHUNKS:
            return track
        quiet = now - max(track.progress.last_event, self._last_first)
        if quiet < SILENCE or self.starting or self.replica.gauges.surplus:
            return None
        return track if quiet > SILENT_CHUNKS * self.tokens_per_chunk * self.step else None

    def _assume_prefills(self, now: float) -> None:
        """A response that is not streamed shows no first token, so it is taken to have come when predicted."""
        while self.starting:
            track = next(iter(self.starting))
            if not track.generates or (done := self._prefill_began + track.prefill) > now:
                return
            if track.stream:
                if not self._hidden(track, now):
                    return
                self._window_blind = True
            self._start_decoding(track, done)

    def _hidden(self, track: Track, now: float) -> bool:
        """Whether a stream's first output is so overdue that a parser must be holding it back."""
        gauges = self.replica.gauges
        if self.cost.observations < SETTLED or gauges.surplus or (gauges.load and gauges.load.waiting):
            return False
        return now - max(track.sent, self._last_first) > HIDDEN * (self._prefill_work + SILENCE + self.delays.intake)

    def _finish_prefill(self, track: Track, now: float) -> None:
        """The engine prefills in order, so unstreamed requests sent before this one are done too."""
        while (ahead := next(iter(self.starting))) is not track and not ahead.stream and ahead.generates:
            self._start_decoding(ahead, now)
        self._start_decoding(track, now)

    def _start_decoding(self, track: Track, now: float) -> None:
        del self.starting[track]
        self._count_pending(track, -1)
        self.replica.prefilled(track.request)
        self._count_prefilled(track, 1)
        if self._new_step(now):
            self._totals[LAUNCHES] += 1
        self._last_first = self._prefill_began = track.first = now
        self._first_chunk = self.chunks
        if track.stream:
            track.paced_from = now
        track.origin = self.chunks - max(track.progress.events / track.choices, 1)
        self.decoding[track] = None
        self._count_decoding(track, 1)
        if track.progress.events and not track.remote:
            self._streams[track] = None

    def _learn_from_answer(self, track: Track, now: float, tokens: float) -> None:
        if track in self._streams:
            if (chunks := self.chunks - track.origin - 1) >= 1:
                seen_tokens, seen_chunks = self._chunk_sums
                self._chunk_sums = (CHUNK_MEMORY * seen_tokens + tokens - 1, CHUNK_MEMORY * seen_chunks + chunks)
                self.tokens_per_chunk = max(1.0, self._chunk_sums[0] / self._chunk_sums[1])
        elif track.mark and track.generates and not self._streams and self._wants(now - self._last_whole):
            # With no stream to watch, a whole response's life is the observation: its length says how many steps.
            self._last_whole, self._window_blind = now, True
            work = [total - before for total, before in zip(self._totals, track.mark, strict=True)]
            guessed, steps = work[STEPS], max(tokens - 1, 0.0)
            context = work[CONTEXT] / guessed if guessed else self.context
            sequences = work[DECODED] / guessed if guessed else self.sequences
            work[:PREFILLED] = steps, steps * context, steps * sequences
            self._learn(work, now - track.sent, 1.0)

    def _wants(self, seconds: float) -> bool:
        return seconds > WINDOW or self.cost.observations < SETTLED

    def _close_window(self, at_first: bool = False) -> None:
        """Windows end where no prefill is partly done, as nothing shows how far one has come."""
        busy = self._window_busy
        if self.starting:
            if not at_first or busy < min(WINDOW * GROWTH ** min(self.cost.observations, SETTLED), LONG_WINDOW):
                return
        elif busy < WINDOW and not (at_first and self._wants(busy)):
            return
        work = [total - before for total, before in zip(self._totals, self._window_totals, strict=True)]
        if any(work) and not self._window_blind:
            self._learn(work, busy, float(len(self._streams) < len(self.decoding)))
        if any(work) or self._window_blind:
            self._window_totals, self._window_busy, self._window_blind = self._totals.copy(), 0.0, False

    def _learn(self, work: list[float], seconds: float, guessed: float) -> None:
        self.changes += 1
        if not self.replica.gauges.bypassing:
            self.stretch = 1.0
            own, common = self.own, self.common
            own.learn(work, seconds)
            self._guessed += GUESS_GAIN * (guessed - self._guessed)
            alike = own.observations < 2 or 1 / ALIKE < own.pace_against(common) < ALIKE
            if own is not common and (alike or common.observations < SETTLED):
                common.learn(work, seconds)
            self.cost = common if alike and self._guessed > GUESSED else own
        elif (expected := self.cost.predict(work)) > 0:
            # Their work is not ours to learn costs from; only how much it slows us.
            floor = 1.0 if self.cost.observations >= SETTLED else LEAST_STRETCH
            self.stretch += STRETCH_GAIN * (min(max(seconds / expected, floor), MOST_STRETCH) - self.stretch)
            self.cost.trust(STRETCH_GAIN)
        for track in self.starting:
            track.prefill = self._predict_prefill(track)
        self._prefill_work = sum(track.prefill for track in self.starting)

    def _count(self, track: Track, sign: int) -> None:
        self.requests += sign
        self._prompts += sign * track.prompt_tokens
        self.sequences += sign * track.choices
        self.changes += 1

    def _count_pending(self, track: Track, sign: int) -> None:
        self._starting_prompts += sign * track.prompt_tokens
        self._prefill_work += sign * track.prefill
        self._pairs += sign * track.pairs

    def _count_prefilled(self, track: Track, sign: int) -> None:
        self._totals[PREFILLED] += sign * track.new_tokens
        self._totals[PAIRS] += sign * track.pairs
        if sign < 0:
            self._totals[LAUNCHES] -= 1

    def _count_decoding(self, track: Track, sign: int) -> None:
        self._decoding_sequences += sign * track.choices
        self._origins += sign * track.choices * track.origin
        self.changes += 1
