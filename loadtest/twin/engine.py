"""One vLLM server in time: the API server, the engine's loop and the GPU. No I/O, and the time is passed in.

The loop schedules asynchronously. Each turn it picks step n + 1 and launches it while the GPU runs step n, and only
then waits for step n's tokens. So a new request misses the step already queued, and a slow launch holds tokens back.
"""

from collections import deque
from math import inf

from loadtest.twin.profile import Profile
from loadtest.twin.scheduler import Scheduler
from loadtest.twin.sequence import Batch, Sequence


class Engine:
    """Its driver calls `emit` at `due`. A late call changes no step's time, so the clock never drifts."""

    def __init__(self, profile: Profile, speed: float = 1.0) -> None:
        self.profile = profile
        self.speed = speed
        self.scheduler = Scheduler(profile)
        self._costs = profile.costs
        self._inbox: deque[tuple[float, Sequence]] = deque()
        self._outbox: deque[Batch] = deque()
        self._on_gpu: Batch | None = None
        self._turn = inf  # when the loop next schedules
        self._gpu_free = self._intake_free = self._output_free = -inf

    @property
    def due(self) -> float:
        return min(self._turn, self._outbox[0].at) if self._outbox else self._turn

    @property
    def kv_usage(self) -> float:
        return self.scheduler.cache.used / self.scheduler.cache.capacity

    def add(self, sequence: Sequence, now: float) -> None:
        seconds = self._costs.request_ms * 1e-3 + self._costs.intake_us * 1e-6 * sequence.prompt
        self._intake_free = max(self._intake_free, now) + seconds / self.speed
        ready = self._intake_free + self._costs.latency_ms * 1e-3
        self._inbox.append((ready, sequence))
        if self._turn == inf:
            self._turn = ready

    def abort(self, sequence: Sequence) -> None:
        """Batches already scheduled may still name it."""
        sequence.aborted = True
        self.scheduler.abort(sequence)

    def emit(self, now: float) -> Batch | None:
        """Work up to the next batch whose tokens are out by `now`."""
        outbox = self._outbox
        while not (outbox and outbox[0].at <= now):
            if self._turn > now:
                return None
            self._take_turn()
        return outbox.popleft()

    def quiet_until(self) -> float:
        """A time before which every step only decodes, unless a request comes or goes. `coast` may take those."""
        batch = self._on_gpu
        if batch is None or batch.prefill or batch.finished or batch.paused or self._inbox or self._outbox:
            return -inf
        steps = self.scheduler.plain_steps()
        return self._gpu_free + (steps - 1) * self._decode_s() if steps > 1 else -inf

    def coast(self, now: float) -> Batch | None:
        """All the plain steps that end by `now` as one batch: the same times as `emit` gives, for far less work."""
        if self._gpu_free > now:
            return None
        scheduler, steps, turn, end = self.scheduler, 0, self._turn, self._gpu_free
        seconds, most = self._decode_s(), scheduler.plain_steps()
        growth = self._costs.context_ns * 1e-9 * len(scheduler.decoding) / self.speed
        while end <= now and steps < most:
            turn, end = end, end + seconds
            seconds += growth
            steps += 1
        if not steps:
            return None
        self._turn, self._gpu_free = turn, end
        scheduler.decode(steps)
        return Batch(len(scheduler.decoding), scheduler.context, steps=steps, at=turn)

    def _decode_s(self) -> float:
        return self._costs.step_s(0, len(self.scheduler.decoding), self.scheduler.context, 0.0) / self.speed

    def _take_turn(self) -> None:
        now, inbox = self._turn, self._inbox
        while inbox and inbox[0][0] <= now:
            sequence = inbox.popleft()[1]
            if not sequence.aborted:
                self.scheduler.waiting.append(sequence)
        previous, previous_end = self._on_gpu, self._gpu_free
        self._on_gpu = batch = self.scheduler.schedule()
        if batch:
            self._turn = self._launch(batch, now)
        if previous:
            self._turn = max(self._turn, previous_end)
            self._publish(previous, self._turn)
        elif not batch:
            self._turn = inbox[0][0] if inbox else inf

    def _launch(self, batch: Batch, now: float) -> float:
        """Queue a step on the GPU, and say when the host is done with it."""
        costs, start = self._costs, max(self._gpu_free, now)
        seconds = costs.step_s(batch.prefill, batch.decodes, batch.context, batch.pairs) / self.speed
        launched = now
        if batch.prefill:
            graphed = batch.prefill + batch.decodes <= self.profile.graph_tokens
            host_ms = costs.graph_launch_ms if graphed else costs.launch_ms
            host_s = (host_ms + costs.mixed_launch_ms * bool(batch.decodes)) * 1e-3 / self.speed
            # The queue of kernels is shorter than a step, so the host cannot get far ahead of the GPU.
            launched = max(now + host_s, start + costs.launch_share * seconds)
        self._gpu_free = max(start + seconds, launched)
        return launched

    def _publish(self, batch: Batch, now: float) -> None:
        batch.at = max(self._output_free, now)
        for sequence in batch.started:
            batch.at += self._costs.detokenize_us * 1e-6 * sequence.prompt / self.speed
        self._output_free = batch.at
        self._outbox.append(batch)
