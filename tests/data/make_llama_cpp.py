"""Write llama_cpp.json: a small sample of llama.cpp's outputs, with its version.

Run from the repository's root: PYDECODE_LIBLLAMA=... python -m tests.data.make_llama_cpp
"""

import json
from pathlib import Path

import numpy as np

from benchmarks import llama_cpp
from tests.llama_cases import CARRIED, STATELESS, carried_case, stateless_case


def line(case):
    """Write each number with the digits that float32 needs."""
    return json.dumps(json.loads(json.dumps(case), parse_float=lambda x: float(str(np.float32(x)))))


def main():
    rng = np.random.default_rng(0)
    groups = {name: [stateless_case(name, rng, 24) for _ in range(5)] for name in STATELESS}
    groups["default_chain"] = [stateless_case("default_chain", rng, 100) for _ in range(5)]
    groups |= {name: [carried_case(name, rng, 24, 12)] for name in CARRIED}
    parts = [f'"llama.cpp": "{llama_cpp.version()}"']
    parts += [
        f'"{name}": [\n' + ",\n".join(map(line, cases)) + "]" for name, cases in groups.items()
    ]
    Path(__file__).with_name("llama_cpp.json").write_text("{" + ",\n".join(parts) + "}\n")


if __name__ == "__main__":
    main()
