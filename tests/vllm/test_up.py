import psutil

from tests.processes import WEIR, Process, free_port, listening
from tests.vllm.servers import FLAGS, REAL_VLLM, START_TIMEOUT, VLLM, WEIGHTS, vllm_environment
from tests.vllm.streams import chat, text_of, whole_stream

pytestmark = REAL_VLLM


def test_up_serves_real_vllm_and_restarts_it():
    port = free_port()
    with Process([*WEIR, "up", WEIGHTS, "--vllm", VLLM, "--port", port, "--", *FLAGS], port, vllm_environment()) as up:

        def serves(starts):
            up.wait_for(lambda: up.output().count(") is up") == starts, START_TIMEOUT, "vLLM to start")
            up.wait_for(lambda: listening(port) and up.http.get("/ready").is_success)
            assert text_of(whole_stream(up, chat("Say[[Up.]]"))) == "Up."
            return psutil.Process(up.pid).children(recursive=True)

        first = serves(starts=1)
        first[0].kill()
        second = serves(starts=2)
        assert up.stop() == 0
    _, alive = psutil.wait_procs(first + second, timeout=10)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
