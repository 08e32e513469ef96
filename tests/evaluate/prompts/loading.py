"""Reading prompts as a run does, with no model, and the ways in which people save a text."""

import contextlib
import gzip

from pydecode.evaluate._prompts.shapes import PromptFinder
from pydecode.evaluate._running.ledger import Ledger

SAVED = {
    "clean": str.encode,
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no mark": lambda text: text.encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "blank lines": lambda text: f"\n \n{text}\n\t\n".encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "no last line break": lambda text: text.rstrip().encode(),
}


def load(source, file_format=None, field=None, template=None, **layout):
    with contextlib.closing(Ledger()) as ledger:
        ledger.load(source, file_format, PromptFinder(field, template), **layout)
        prompts = [task.prompt for tasks in ledger.pending({"any": {}}, 2) for task in tasks]
    return [(p.id, p.content, p.options, p.metadata) for p in prompts]
