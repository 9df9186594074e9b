"""One vLLM server in time: the engine's loop and the GPU, behind the API server. No I/O; the time is passed in.

The loop schedules asynchronously. Each turn it picks step n + 1 and launches it while the GPU runs step n, and only
then waits for step n's tokens. So a new request misses the step already queued, and a slow launch holds tokens back.

Every study waits for a step's path, here and in the scheduler, so it compares where `min` and `max` would cost more.
"""

from collections.abc import Iterator
from math import inf, sqrt

from loadtest.twin.api_server import ApiServer
from loadtest.twin.profile import Profile
from loadtest.twin.scheduler import Scheduler
from loadtest.twin.sequence import Batch, Sequence

ROUNDING = 1e-9  # of a step


class Engine:
    """Its driver calls `emit` at `due`. A late call changes no step's time, so the clock never drifts."""

    def __init__(self, profile: Profile, speed: float = 1.0) -> None:
        self.profile = profile
        self.scheduler = Scheduler(profile)
        self._costs = profile.costs
        self._api = ApiServer(profile.costs, speed)
        self._outbox = self._api.outbox
        self._speed = speed
        self._on_gpu: Batch | None = None
        self._turn = inf  # when the loop next schedules
        self._stalled = False  # it has nothing to do until a load ends
        self._gpu_free = -inf
        self._queued: set[Sequence] = set()  # without a first output yet, if their tokens are capped
        self._queued_tokens = 0
        self.set_speed(speed)

    @property
    def full(self) -> bool:
        """Whether it answers 503. Whole prompts count, cached or half done, and the newcomer's does not."""
        most = self.profile.max_num_queued_tokens
        return most is not None and self._queued_tokens >= most

    @property
    def due(self) -> float:
        outbox = self._outbox
        return outbox[0].at if outbox and outbox[0].at < self._turn else self._turn

    @property
    def output_due(self) -> float:
        """Instead of `due`, for a driver that does not look at the scheduler in between."""
        return self._outbox[0].at if self._outbox else self._turn

    @property
    def kv_usage(self) -> float:
        return self.scheduler.cache.used / self.scheduler.cache.capacity

    def set_speed(self, speed: float) -> None:
        self._speed = self._api.speed = speed
        self.scheduler.reload_s = self.profile.reload_s / speed

    def add(self, sequence: Sequence, now: float) -> None:
        if self.profile.max_num_queued_tokens:
            self._queued.add(sequence)
            self._queued_tokens += sequence.prompt
        self._api.receive(sequence, now)
        if self._turn == inf or self._stalled:
            self._turn = min(self._turn, self._api.wake_engine())

    def abort(self, sequence: Sequence) -> None:
        """Batches already scheduled may still name it."""
        sequence.aborted = True
        self._unqueue(sequence)
        self.scheduler.abort(sequence)

    def emit(self, now: float) -> Batch | None:
        """Work up to the next batch whose tokens are out by `now`."""
        outbox = self._outbox
        while not (outbox and outbox[0].at <= now):
            if self._turn > now:
                return None
            self._take_turn()
        batch = outbox.popleft()
        if self._queued:
            for sequence in batch.started:
                self._unqueue(sequence)
        return batch

    def run(self, until: float) -> Iterator[Batch]:
        """Instead of `emit`, for a driver that wants only first and last tokens: it skips most plain steps.

        A batch is given as soon as its time is known, which may be after `until`.
        """
        while self._turn <= until:
            self._take_turn()
            if self._outbox:
                yield self._outbox.popleft()
            batch = self._on_gpu
            if batch and not (batch.prefill or batch.finished or batch.paused or self._api.requests):
                self.coast(until)

    def quiet_until(self) -> float:
        """A time before which every step only decodes, unless a request comes or goes. `coast` may take those."""
        batch, api = self._on_gpu, self._api
        if batch is None or batch.prefill or batch.finished or batch.paused or api.requests or self._outbox:
            return -inf
        steps = self._plain_steps()
        if steps <= 1 or api.written > self._gpu_free or api.writing_s(batch.streams) > (seconds := self._decode_s()):
            return -inf
        return self._gpu_free + (steps - 1) * seconds

    def coast(self, now: float) -> Batch | None:
        """All the plain steps that end by `now` as one batch: the same times as `emit` gives, for far less work."""
        if self._gpu_free > now:
            return None
        scheduler, end = self.scheduler, self._gpu_free
        if (steps := self._plain_steps()) <= 0:
            return None
        seconds = self._decode_s()
        growth = self._costs.growth_s(len(scheduler.decoding), scheduler.context) / self._speed
        # The step on the GPU ends at `end`, and the nth after it n * (slope + n * growth / 2) later.
        slope, more = seconds - growth / 2, steps - 1
        if more * (slope + more * growth / 2) > (span := now - end):
            more = int(2 * span / (slope + sqrt(slope * slope + 2 * growth * span)) + ROUNDING)
        turn = min(end + more * (slope + more * growth / 2), now)
        last_s = seconds + (more - 1) * growth if more else turn - self._turn
        self._turn, self._gpu_free = turn, turn + seconds + more * growth
        scheduler.decode(more + 1)
        self._api.coasted(scheduler.streams, more + 1, end, turn - last_s, turn)
        decodes = len(scheduler.decoding)
        return Batch(decodes, scheduler.context, scheduler.streams, 0, 0.0, [], [], [], more + 1, turn, last_s)

    def _unqueue(self, sequence: Sequence) -> None:
        if sequence in self._queued:
            self._queued.remove(sequence)
            self._queued_tokens -= sequence.prompt

    def _plain_steps(self) -> int:
        """Coasting takes each step to grow by as much as the one before, which ends where a window fills."""
        scheduler = self.scheduler
        steps = scheduler.plain_steps()
        if steps > 0 and self._costs.window_tokens:
            room = self._costs.window_tokens - scheduler.context / len(scheduler.decoding)
            return min(steps, int(room) + 1) if room > 0 else steps
        return steps

    def _decode_s(self) -> float:
        return self._costs.step_s(0, len(self.scheduler.decoding), self.scheduler.context, 0.0) / self._speed

    def _take_turn(self) -> None:
        now, api, scheduler = self._turn, self._api, self.scheduler
        if api.requests:
            api.hand_over(scheduler.waiting, now)
        previous, previous_end = self._on_gpu, self._gpu_free
        self._on_gpu = batch = scheduler.schedule(now)
        self._stalled = not (batch or previous) and bool(scheduler.loading)
        if batch:
            now = self._launch(batch, now)
        if previous:
            if now < previous_end:
                now = previous_end
            api.publish(previous, now)
        elif not batch:
            now = min(api.wake_engine(), scheduler.next_loaded)
        self._turn = now

    def _launch(self, batch: Batch, now: float) -> float:
        """Queue a step on the GPU, and say when the host is done with it."""
        costs, start = self._costs, self._gpu_free if self._gpu_free > now else now
        seconds = costs.step_s(batch.prefill, batch.decodes, batch.context, batch.pairs) / self._speed
        self._gpu_free = start + seconds
        if not batch.prefill:
            return now
        graphed = batch.prefill + batch.decodes <= self.profile.graph_tokens
        host_ms = costs.graph_launch_ms if graphed else costs.launch_ms
        if batch.decodes:
            host_ms += costs.mixed_launch_ms
        launched = now + host_ms * 1e-3 / self._speed
        if launched > self._gpu_free:
            self._gpu_free = launched
        # The queue of kernels is shorter than a step, so the host cannot get far ahead of the GPU.
        queued = start + costs.launch_share * seconds
        return launched if launched > queued else queued
