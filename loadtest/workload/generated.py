"""The `agent` workload: sessions drawn to resemble Claude Code's, within a context of 128,000 tokens."""

from math import log
from random import Random

from loadtest.workload.scripts import Script, ScriptedTurn

AGENT = "agent"
SESSIONS = 200
CONTEXT = 128_000
TOOLS, SUBAGENT_TOOLS = 12_000, 8_000  # tokens that all sessions share, and all subagents
TURNS, SUBAGENT_TURNS = (10, 70), (4, 12)
SUBAGENT_CHANCE = 0.01  # after each turn
# Log-normal: the median, the deviation of the logarithm, and the most.
OPENING_TOKENS = (16_000, 0.8, 80_000)
ADDED_TOKENS = (500, 1.3, 30_000)
OUTPUT_TOKENS = (210, 1.0, 8_000)
THINK_S = (8.0, 1.0, 300.0)


def generated(rng: Random) -> list[Script]:
    scripts = []
    for _ in range(SESSIONS):
        turns: list[ScriptedTurn] = []
        _thread(turns, "", None, rng)
        scripts.append(Script(tuple(turns)))
    return scripts


def _thread(turns: list[ScriptedTurn], name: str, last: int | None, rng: Random) -> int | None:
    """Adds its turns, and returns the last."""
    base, repeated = None, SUBAGENT_TOOLS if name else TOOLS
    joins: tuple[int, ...] = ()
    for _ in range(rng.randint(*(SUBAGENT_TURNS if name else TURNS))):
        opens = base is None
        prompt = repeated + 1 + round(_draw(OPENING_TOKENS if opens and not name else ADDED_TOKENS, rng))
        output = 1 + round(_draw(OUTPUT_TOKENS, rng))
        if prompt + output > CONTEXT:
            break
        turns.append(
            ScriptedTurn(
                input_tokens=prompt,
                output_tokens=output,
                thread=name,
                follows=last,
                joins=joins,
                think_s=0.0 if opens else _draw(THINK_S, rng),
                base=base,
                repeated=repeated,
            )
        )
        last = base = len(turns) - 1
        repeated, joins = prompt + output, ()
        if not name and rng.random() < SUBAGENT_CHANCE and (end := _thread(turns, f"/{last + 1}", last, rng)):
            joins = (end,)
    return last


def _draw(shape: tuple[float, float, float], rng: Random) -> float:
    median, deviation, most = shape
    return min(rng.lognormvariate(log(median), deviation), most)
