"""A server of the 2025 protocol that asks about an order only during the next call."""

import json
import sys


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


for line in sys.stdin:
    match json.loads(line):
        case {"method": "initialize", "id": key}:
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "s", "version": "1"}}
            send(id=key, result={"protocolVersion": "2025-06-18", **about})
        case {"method": "tools/list", "id": key}:
            tools = [
                {"name": name, "inputSchema": {"type": "object"}} for name in ("order", "look")
            ]
            send(id=key, result={"tools": tools})
        case {"params": {"name": "order", "arguments": {"item": item}}, "id": key}:
            send(id=key, result={"content": []})
        case {"params": {"name": "look"}, "id": looking}:
            form = {"type": "object", "properties": {}}
            params = {"message": f"Wrap {item}?", "requestedSchema": form}
            send(id="late", method="elicitation/create", params=params)
        case {"method": _, "id": key}:
            send(id=key, error={"code": -32601, "message": "unknown"})
        case {"id": "late"}:
            send(id=looking, result={"content": []})
