"""Declares one more call option, tries it wherever options are taken, and prints what it sees.

Run it in a fresh process: the declaration is added to the source as pydecode is imported.
"""

import contextlib
import importlib.machinery
import io
import json
import sys
from pathlib import Path

DECLARATION = 'IntegerOption("patience", high=9, off=0, help="steps to wait"),'


def declare():
    loader = importlib.machinery.SourceFileLoader
    stock_get_code = loader.get_code

    def get_code(self, name):
        if name != "pydecode._inputs.call_options":
            return stock_get_code(self, name)
        table = "_DECLARATIONS = ("
        source = self.get_source(name).replace(table, table + DECLARATION)
        return compile(source, self.path, "exec")

    loader.get_code = get_code


def refusal(function, *arguments, **keywords):
    try:
        function(*arguments, **keywords)
    except (TypeError, ValueError) as error:
        return str(error)
    return None


def command(*arguments):
    from pydecode.cli import main

    printed = io.StringIO()
    with (
        contextlib.redirect_stdout(printed),
        contextlib.redirect_stderr(printed),
        contextlib.suppress(SystemExit),
    ):
        main(list(map(str, arguments)))
    return printed.getvalue()


def observe(folder):
    import torch

    import pydecode
    from pydecode._engine.request import Request
    from tests.evaluate import runs

    # Its use: any code that has a request can read `request.options`.
    read = []
    reason_to_end = Request.reason_to_end

    def spy(request, *arguments):
        read.append(dict(request.options))
        return reason_to_end(request, *arguments)

    Request.reason_to_end = spy

    def reaching_use(function, *arguments, **keywords):
        read.clear()
        function(*arguments, max_new_tokens=1, **keywords)
        return read[0]

    model, tokenizer = runs.tiny_parts()
    for part in (model, tokenizer):
        part.save_pretrained(folder / "model")
    generate = pydecode.generate, pydecode.hf.Model(model), [[1]]
    seen = {
        "generate": reaching_use(*generate, patience=3.0),
        "off": reaching_use(*generate, patience=0),
        "complete": reaching_use(pydecode.hf.complete, model, tokenizer, "a", patience=3),
        "too high": refusal(*generate, max_new_tokens=1, patience=10),
        "misspelt": refusal(*generate, max_new_tokens=1, patients=1),
        "stand-in": refusal(pydecode.hf.generate, model, torch.tensor([[1]]), patience=10),
        "request": pydecode.dialects.call_arguments({"patience": "4"}, "vllm"),
        "help": command("generate", "--help"),
        "bad flag": command("generate", "--model", "m", "--prompt", "a", "--patience", "10"),
    }

    rows = [{"prompt": "a"}, {"prompt": "b", "settings": {"patience": 5}}]
    (folder / "slow.json").write_text('{"patience": 7}')
    flags_of_run = {
        "flag": ["--patience", "2"],
        "sweep": ["--sweep", "patience=0,1"],
        "file": ["--config", folder / "slow.json"],
    }
    for name, flags in flags_of_run.items():
        prompts, output = runs.write_jsonl(folder / "rows.jsonl", rows), folder / f"{name}.jsonl"
        common = "--model", folder / "model", "--output", output, "--max-new-tokens", 1
        command("run", prompts, *common, *flags)
        configs = json.loads(Path(f"{output}.run.json").read_text())["configs"]
        seen[name] = {key: stored.get("patience", "left out") for key, stored in configs.items()}
    seen["rows"] = {r["prompt"]: r["settings"] for r in runs.read(folder / "flag.jsonl")}
    return seen


if __name__ == "__main__":
    declare()
    print(json.dumps(observe(Path(sys.argv[1]))))
