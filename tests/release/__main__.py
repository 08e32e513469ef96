"""Write the pins from the pydecode of this checkout."""

import json
import tempfile
from pathlib import Path

from tests.release import calls, surface

FOLDER = Path(__file__).parents[1] / "data" / "release"


def write(name, pins):
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in pins.items())
    (FOLDER / name).write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="ascii")


def result(call):
    with tempfile.TemporaryDirectory() as folder:
        return call(Path(folder))


FOLDER.mkdir(exist_ok=True)
write("names.json", surface.names())
write("flags.json", surface.flags())
write("tokens.json", {name: result(call) for name, call in calls.CALLS.items()})
