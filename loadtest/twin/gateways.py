"""The gateways of a simulated fleet: real dispatchers, told only what a real gateway could know."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import lru_cache, partial
from itertools import count, islice
from math import ceil, log
from random import Random
from typing import cast

from gateway.core.dispatcher import Dispatcher
from gateway.core.policy import Predictor
from gateway.core.request import Request, Usage
from gateway.core.sessions import SessionName, Turn
from gateway.core.settings import Settings
from gateway.policies.loading import new_dispatcher, read_by
from loadtest.twin.call import SimCall
from loadtest.twin.clock import Clock
from loadtest.twin.conditions import Conditions
from loadtest.twin.meter import Cell
from loadtest.twin.replica import SimReplica
from loadtest.twin.sequence import Blocks, Sequence, chain_blocks
from loadtest.workload.model import Arrival, main_session

BYTES_PER_TOKEN = {"prose": 4.0, "cjk": 3.0, "code": 2.2, "dense": 1.4}  # of the kinds that a gateway tells apart
NO_TURN = Turn()


@lru_cache
def _kind_of_text(bytes_per_token: float) -> tuple[str, float]:
    """The nearest kind, and what is typical of it. The gateway never knows a prompt's own ratio."""
    return min(BYTES_PER_TOKEN.items(), key=lambda kind: abs(log(kind[1] / bytes_per_token)))


def _with_answer(prompt: Blocks, arrival: Arrival) -> Blocks:
    size = arrival.block_tokens
    return prompt + chain_blocks(
        arrival.answer_ids, size, size * len(arrival.answer_ids), prompt[-1][0] if prompt else 0
    )


def _name(session: str | None) -> SessionName | None:
    """Claude Code names the main session beside a subagent."""
    if session is None:
        return None
    main = main_session(session)
    return SessionName(session, None if main == session else main)


def needed(conditions: Conditions, settings: Settings) -> Conditions:
    """These conditions, less the predictions and scrapes that nothing would read."""
    if conditions.predicted is not None:
        return conditions
    read = read_by(settings.policy)
    if "predictor" in read or conditions.gateways > 1 or settings.pools:
        return replace(conditions, predicted=True)
    scraped = "gauges" in read or conditions.bypass
    return replace(conditions, predicted=False, scrape_s=conditions.scrape_s if scraped else None)


class NoPredictor:
    """Hears of every event and keeps nothing. To ask it anything is an error."""

    def _ignore(self, subject: object, first: object = None, second: object = None) -> float:
        return 0.0

    arrived = sent = first_token = ended = scraped = removed = _ignore


class Gateways:
    """Calls `decided(call)` for each request that a dispatcher has placed or refused."""

    def __init__(
        self,
        model: str,
        settings: Settings,
        conditions: Conditions,
        clock: Clock,
        seed: int,
        decided: Callable[[SimCall], None],
    ) -> None:
        self._random = Random(f"gateways {seed}")
        self.dispatchers = [new_dispatcher(settings, self._random.getrandbits(32)) for _ in range(conditions.gateways)]
        if not conditions.predicted:
            self.dispatchers[0].predictor = cast(Predictor, NoPredictor())
        self.replicas: dict[str, SimReplica] = {}
        self._reads_prompts = conditions.predicted or "prompts" in read_by(settings.policy)
        self._model = model
        self._conditions = conditions
        self._clock = clock
        self._decided = decided
        self._ticks: set[tuple[Dispatcher, float]] = set()
        self._undecided: dict[Request, SimCall] = {}
        self._unshared = count()

    def add(self, replica: SimReplica) -> None:
        self.replicas[replica.name] = replica
        profile = replica.engine.profile
        for dispatcher in self.dispatchers:
            view = dispatcher.add_replica(replica.name, [self._model])
            view.host_tokens, view.reload_s = profile.host_tokens, replica.engine.scheduler.reload_s
            view.update(view.models, profile.kv_tokens, profile.context_limit, profile.prefix_caching)

    def remove(self, replica: SimReplica) -> None:
        del self.replicas[replica.name]
        for dispatcher in self.dispatchers:
            dispatcher.remove_replica(replica.name)

    def call(self, index: int, arrival: Arrival, *, bypass: bool = False, retries: int = 0) -> SimCall:
        """A request whose gateway sees its size only as bytes, and its length only as a cap."""
        conditions, dispatcher = self._conditions, self._random.choice(self.dispatchers)
        spread = self._random.lognormvariate(0.0, conditions.size_noise)
        text_bytes = round(arrival.input_tokens * arrival.bytes_per_token * spread) or 1
        kind, typical = _kind_of_text(arrival.bytes_per_token)
        parts = [(kind, text_bytes / typical)]
        estimate = dispatcher.sizes.estimate(self._model, parts)
        prompt, output = arrival.input_tokens or 1, arrival.output_tokens or 1
        sequence, turn, cell = Sequence(prompt, output, [], arrival.stream), NO_TURN, Cell()
        blocks, rest = [], 0
        if arrival.hash_ids:
            sequence.blocks = chain_blocks(arrival.hash_ids, arrival.block_tokens, prompt)
            if self._reads_prompts:
                blocks = [key for key, _ in sequence.blocks]
                rest = ceil(prompt / arrival.block_tokens) - len(blocks)
        if arrival.answer_ids:
            sequence.sequel = _with_answer(sequence.blocks, arrival)
        if conditions.predicted:
            # Two blocks stand for whatever is its own, and are the same when its caller tries again.
            own = [hash((index, 0)), hash((index, 1))][:rest] if rest else []
            name = _name(arrival.session) if conditions.named_sessions else None
            turn = dispatcher.sessions.identify(arrival.tenant, () if bypass else blocks + own, name=name)
        if rest:
            blocks += islice(self._unshared, rest)  # the rest of the prompt takes room in the gateway's index too
        request = Request(
            arrived=self._clock.now,
            model=self._model,
            prompt_tokens=estimate,
            parts=parts,
            body_bytes=text_bytes,
            blocks=blocks,
            block_tokens=arrival.block_tokens * estimate / prompt,
            max_tokens=output if output > conditions.max_tokens else conditions.max_tokens,
            stream=arrival.stream,
            retries=retries,
            tenant=arrival.tenant,
            session=turn.session,
            turn=turn.turn,
            parent=turn.parent,
            named=turn.named,
            service_class=arrival.service_class,
            progress=cell,
        )
        sequence.owner = call = SimCall(
            index, arrival, request, cell, sequence, None if bypass else dispatcher, request.arrived
        )
        return call

    def arrive(self, call: SimCall, now: float) -> None:
        if call.dispatcher:
            self._undecided[call.request] = call
            self._act(call.dispatcher, call.dispatcher.arrive(call.request, now))

    def retry(self, call: SimCall, now: float) -> None:
        if call.dispatcher:
            self._undecided[call.request] = call
            self._act(call.dispatcher, call.dispatcher.retry(call.request, now))

    def first_token(self, call: SimCall, now: float) -> None:
        if call.dispatcher and (self._reads_prompts or call.dispatcher.waiting):
            self._act(call.dispatcher, call.dispatcher.first_token(call.request, now))

    def end(self, call: SimCall, now: float, *, whole: bool) -> None:
        if call.dispatcher:
            sequence = call.sequence
            usage = Usage(sequence.prompt, sequence.output, sequence.cached) if whole else None
            self._act(call.dispatcher, call.dispatcher.end(call.request, now, usage))

    def catch_up(self, now: float) -> None:
        for replica in self.replicas.values():
            if replica.coasting:
                replica.catch_up(now)

    def scrape(self, now: float) -> None:
        for name, replica in self.replicas.items():
            load = replica.load
            for dispatcher in self.dispatchers:
                dispatcher.scraped(dispatcher.replicas[name], load, now)

    def exchange_reports(self, now: float) -> None:
        for sender in self.dispatchers:
            report = sender.report(now)
            for listener in self.dispatchers:
                if report and listener is not sender:
                    self._clock.at(now + (self._conditions.message_delay or 0.0), partial(listener.peers.hear, report))

    def _act(self, dispatcher: Dispatcher, decided: Iterable[Request]) -> None:
        for request in decided:
            self._decided(self._undecided.pop(request))
        if dispatcher.waiting and (dispatcher, period := dispatcher.tick_s) not in self._ticks:
            self._ticks.add((dispatcher, period))
            self._clock.at(self._clock.now + period, partial(self._tick, dispatcher, period))

    def _tick(self, dispatcher: Dispatcher, period: float, now: float) -> None:
        self._ticks.remove((dispatcher, period))
        self.catch_up(now)
        self._act(dispatcher, dispatcher.tick(now))
