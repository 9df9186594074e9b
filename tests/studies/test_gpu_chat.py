from math import inf
from types import SimpleNamespace

from benchmarks.gpu import chat
from loadtest.studies.summary import Summary


def test_chat_runs_close_in_on_each_crossing_and_outlast_a_failure(tmp_path, monkeypatch, capsys):
    """The twin expects every crossing at 3x, and the runs fall through 99% at 3.1x."""
    speeds = []

    def falling(speed, at):
        return Summary(attainment=min(1, 0.99 - (speed - at) / 100), served_share=1)

    def bench(urls, out, *flags, timeout_s):
        speeds.append(flags[flags.index("--speed") + 1])
        if len(speeds) == 1:
            raise RuntimeError("lost")
        return falling(speeds[-1], 3.1)

    monkeypatch.setattr(chat, "bench", bench)
    monkeypatch.setattr(chat, "CROSSINGS", (chat.DEFAULTS_99,))
    monkeypatch.setattr(chat.ChatStudy, "_warm_up", lambda *_: None)
    monkeypatch.setattr(chat.ChatStudy, "_predict", lambda self, crossing, budget, speed: (falling(speed, 3), 1))
    engine = SimpleNamespace(url="", running=True, wait_until_up=lambda: None)
    for _ in range(2):  # the second command makes only the run that is missing
        (study := chat.ChatStudy(tmp_path, tmp_path, 500, inf)).run("defaults", None, engine)
    study.conclude()
    printed = capsys.readouterr().out
    assert "failed: lost" in printed and "of 3 loads; interpolated 3.10x" in printed
    assert len(speeds) == 4 and speeds[1] < speeds[3] < speeds[2]
