"""A scripted model that reads FILES, one a turn, with the client's own tool, and then says what it was shown."""

import json
import re

from tests.scripted import answer, event, stream

FILES = {"first.txt": "marmalade", "second.txt": "lighthouse"}
USAGE = {"input_tokens": 9000, "output_tokens": 20}


def play(turn):
    path = turn.path.partition("?")[0]
    api = {"/v1/messages": messages, "/v1/responses": responses}.get(path)
    if not api:
        return answer(turn)
    shown = re.findall("|".join(FILES.values()), turn.request_seen.body.decode())
    unread = next((name for name, word in FILES.items() if word not in shown), None)
    number = turn.request_seen.body.count(b"call_weir")
    events = api(f"call_weir{number}", unread if number < 8 else None, f"They say: {' '.join(shown)}")
    return stream(*(event({"type": kind, **fields}, kind) for kind, fields in events))(turn)


def messages(call, file, text):
    if file:
        block = {"type": "tool_use", "id": call, "name": "Read", "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps({"file_path": file})}
    else:
        block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": text}
    message = {"id": f"msg_{call}", "type": "message", "role": "assistant", "model": "m", "content": [], "usage": USAGE}
    yield "message_start", {"message": message}
    yield "content_block_start", {"index": 0, "content_block": block}
    yield "content_block_delta", {"index": 0, "delta": delta}
    yield "content_block_stop", {"index": 0}
    yield "message_delta", {"delta": {"stop_reason": "tool_use" if file else "end_turn"}, "usage": USAGE}
    yield "message_stop", {}


def responses(call, file, text):
    if file:
        arguments = json.dumps({"cmd": f"cat {file}", "login": False})
        item = {"type": "function_call", "call_id": call, "name": "exec_command", "arguments": arguments}
    else:
        item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}
    yield "response.created", {"response": {"id": f"resp_{call}"}}
    yield "response.output_item.added", {"output_index": 0, "item": item}
    yield "response.output_item.done", {"output_index": 0, "item": item}
    yield "response.completed", {"response": {"id": f"resp_{call}", "usage": USAGE | {"total_tokens": 9020}}}
