"""Write small word problems as a prompt set is published: gzipped JSONL, with worked answers.

python examples/problems.py test.jsonl.gz
"""

import argparse
import gzip
import json
import random

NAMES = ["Ada", "Ben", "Chen", "Dara", "Emil", "Femi"]
THINGS = ["apples", "books", "coins", "marbles", "pencils", "stamps"]


def problem(rng: random.Random, largest: int = 9) -> dict[str, str]:
    """Return a question that takes one sum, difference or product."""
    name, things = rng.choice(NAMES), rng.choice(THINGS)
    a, b = rng.randint(2, largest), rng.randint(2, largest)
    story, working, result = rng.choice(
        [
            (f"has {a} {things} and buys {b} more", f"{a} + {b}", a + b),
            (f"has {a + b} {things} and gives away {b}", f"{a + b} - {b}", a),
            (f"has {a} boxes with {b} {things} in each", f"{a} * {b}", a * b),
        ]
    )
    question = f"{name} {story}. How many {things} does {name} have?"
    return {"question": question, "answer": f"{working} = {result}"}


def main(argv: list[str] | None = None) -> None:
    """Write the same problems on every call."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("--count", type=int, default=50)
    parser.add_argument("--largest", type=int, default=9, help="of a problem's two terms")
    arguments, rng = parser.parse_args(argv), random.Random(0)
    with gzip.open(arguments.path, "wt", encoding="utf-8") as file:
        for _ in range(arguments.count):
            file.write(json.dumps(problem(rng, arguments.largest)) + "\n")


if __name__ == "__main__":
    main()
