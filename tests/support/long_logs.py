"""Makes a long log without running its turns."""

import json


def repeat_turn(path, count):
    """Repeat a closed log's one turn, with each turn's number in place of the word NUMBER."""
    lines = path.read_text().splitlines()
    start = next(n for n, line in enumerate(lines) if '"prompt.queued"' in line)
    ids = json.loads(lines[start])["payload"]["prompt_id"], json.loads(lines[-1])["turn_id"]
    turn = "\n".join(lines[start:])
    records = lines[:start]
    for number in range(1, count + 1):
        copy = turn.replace("NUMBER", str(number))
        for key in ids:
            copy = copy.replace(key, f"{key}-{number}")
        records += copy.split("\n")
    numbered = (json.loads(line) | {"seq": seq} for seq, line in enumerate(records, 1))
    path.write_text("".join(json.dumps(each, separators=(",", ":")) + "\n" for each in numbered))
