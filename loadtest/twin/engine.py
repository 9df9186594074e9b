"""One vLLM server in time: the engine's loop and the GPU, behind the API server. No I/O; the time is passed in.

The loop schedules asynchronously. Each turn it picks step n + 1 and launches it while the GPU runs step n, and only
then waits for step n's tokens. So a new request misses the step already queued, and a slow launch holds tokens back.
"""

from math import inf

from loadtest.twin.api_server import ApiServer
from loadtest.twin.profile import Profile
from loadtest.twin.scheduler import Scheduler
from loadtest.twin.sequence import Batch, Sequence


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
        self._queued: set[Sequence] = set()  # without a first output yet
        self._queued_tokens = 0
        self.set_speed(speed)

    @property
    def full(self) -> bool:
        """Whether it answers 503. Whole prompts count, cached or half done, and the newcomer's does not."""
        most = self.profile.max_num_queued_tokens
        return most is not None and self._queued_tokens >= most

    @property
    def due(self) -> float:
        return min(self._turn, self._outbox[0].at) if self._outbox else self._turn

    @property
    def kv_usage(self) -> float:
        return self.scheduler.cache.used / self.scheduler.cache.capacity

    def set_speed(self, speed: float) -> None:
        self._speed = self._api.speed = speed
        self.scheduler.reload_s = self.profile.reload_s / speed

    def add(self, sequence: Sequence, now: float) -> None:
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
        for sequence in batch.started:
            self._unqueue(sequence)
        return batch

    def quiet_until(self) -> float:
        """A time before which every step only decodes, unless a request comes or goes. `coast` may take those."""
        batch, api = self._on_gpu, self._api
        if batch is None or batch.prefill or batch.finished or batch.paused or api.has_requests or self._outbox:
            return -inf
        steps = self.scheduler.plain_steps()
        if steps <= 1 or api.written > self._gpu_free or api.writing_s(batch.streams) > (seconds := self._decode_s()):
            return -inf
        return self._gpu_free + (steps - 1) * seconds

    def coast(self, now: float) -> Batch | None:
        """All the plain steps that end by `now` as one batch: the same times as `emit` gives, for far less work."""
        if self._gpu_free > now:
            return None
        scheduler, steps, turn, end = self.scheduler, 0, self._turn, self._gpu_free
        seconds, most = self._decode_s(), scheduler.plain_steps()
        growth = self._costs.growth_s(len(scheduler.decoding), scheduler.context) / self._speed
        while end <= now and steps < most:
            before, turn, end = turn, end, end + seconds
            seconds += growth
            steps += 1
        if not steps:
            return None
        self._turn, self._gpu_free = turn, end
        scheduler.decode(steps)
        self._api.coasted(scheduler.streams, turn, before)
        return Batch(len(scheduler.decoding), scheduler.context, scheduler.streams, steps=steps, at=turn)

    def _unqueue(self, sequence: Sequence) -> None:
        if sequence in self._queued:
            self._queued.remove(sequence)
            self._queued_tokens -= sequence.prompt

    def _decode_s(self) -> float:
        return self._costs.step_s(0, len(self.scheduler.decoding), self.scheduler.context, 0.0) / self._speed

    def _take_turn(self) -> None:
        now = self._turn
        self._api.hand_over(self.scheduler.waiting, now)
        previous, previous_end = self._on_gpu, self._gpu_free
        self._on_gpu = batch = self.scheduler.schedule(now)
        self._stalled = not (batch or previous) and bool(self.scheduler.loading)
        if batch:
            self._turn = self._launch(batch, now)
        if previous:
            self._turn = max(self._turn, previous_end)
            self._api.publish(previous, self._turn)
        elif not batch:
            self._turn = min(self._api.wake_engine(), self.scheduler.next_loaded)

    def _launch(self, batch: Batch, now: float) -> float:
        """Queue a step on the GPU, and say when the host is done with it."""
        costs, start = self._costs, max(self._gpu_free, now)
        seconds = costs.step_s(batch.prefill, batch.decodes, batch.context, batch.pairs) / self._speed
        launched = now
        if batch.prefill:
            graphed = batch.prefill + batch.decodes <= self.profile.graph_tokens
            host_ms = costs.graph_launch_ms if graphed else costs.launch_ms
            host_s = (host_ms + costs.mixed_launch_ms * bool(batch.decodes)) * 1e-3 / self._speed
            # The queue of kernels is shorter than a step, so the host cannot get far ahead of the GPU.
            launched = max(now + host_s, start + costs.launch_share * seconds)
        self._gpu_free = max(start + seconds, launched)
        return launched
