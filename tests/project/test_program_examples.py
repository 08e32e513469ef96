"""The examples that are programs, in recorded runs."""

import collections
import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("transformers")
pytest.importorskip("pandas")

from pydecode import cli, evaluate
from tests.evaluate.runs import read
from tests.hf import vocabularies
from tests.hf.tiny import tiny_model

EXAMPLES = Path(__file__).parents[2] / "examples"
CALCULATOR = runpy.run_path(str(EXAMPLES / "calculator.py"))
VOTING = runpy.run_path(str(EXAMPLES / "voting.py"))
TOKENIZER = vocabularies.byte_level()
TOKENIZER.chat_template = vocabularies.TEMPLATE


def model_of(replies_to):
    """Return a model that writes one of the replies to the last message. A "?" is any of a to h."""
    texts = TOKENIZER.batch_decode([[token] for token in range(len(TOKENIZER))])
    token_of = {text: token for token, text in enumerate(texts)}

    def next_logits(row):
        chat, _, written = "".join(texts[token] for token in row).rpartition("<turn>assistant:")
        logits = np.full(len(texts), -np.inf)
        for reply in replies_to(chat.rpartition("<turn>user:")[2]):
            if reply[:1] == written[:1] or not written:
                following = reply[len(written) : len(written) + 1]
                for text in "abcdefgh" if following == "?" else [following or "</s>"]:
                    logits[token_of[text]] = 0
        return logits

    return lambda rows: np.array([next_logits(row) for row in rows])


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("665 * 4244", "2822260"),
        (" -(2 + 3) * 4 - 1", "-21"),
        ("0.1 + 0.2", "0.3"),
        ("1 / 3 * 3", "1"),
        ("9" * 99 + "*" + "9" * 100, str(int("9" * 99) * int("9" * 100))),
        ("-" * 199 + "1", "-1"),
        ("1 / (2 - 2)", "Error: division by zero."),
    ],
    ids=lambda text: text[:12],
)
def test_the_calculator_is_exact(expression, result):
    assert CALCULATOR["calculate"](expression) == result


@pytest.mark.parametrize(
    "expression",
    [
        "9**9**9",
        "1e999999999",
        "1 << 99",
        "abs(1)",
        "2(3)",
        "()",
        "...",
        "1 +",
        "",
        "9*" * 100 + "9",
    ],
    ids=lambda text: text[:12],
)
def test_the_calculator_refuses_all_else(expression):
    assert CALCULATOR["calculate"](expression).startswith("Error: use only numbers")


def test_the_tool_loop_feeds_results_and_errors_back_and_ends(tmp_path):
    replies = {"power": "calc(9**9**9)", "42": "It is 42.", "forever": "calc(1)", "1": "calc(1)"}
    model = model_of(
        lambda said: ["calc(6 * 7)" if said.startswith("Error") else replies.get(said, "No.")]
    )
    rows = [{"id": "power", "question": "power"}, {"id": "forever", "question": "forever"}]
    output = tmp_path / "out.jsonl"
    evaluate.run(rows, model, output, tokenizer=TOKENIZER, program=CALCULATOR["solve"])
    ends = {record["id"]: (record["text"], record["tool_calls"]) for record in read(output)}
    assert ends == {"power": ("It is 42.", 2), "forever": ("", 4)}


def test_the_vote_drops_unconfident_samples_and_saves_their_tokens(tmp_path):
    # Two in three samples ramble, and agree on a wrong answer.
    model = model_of(lambda said: ["It is surely 7", f"A{'?' * 30} 9", f"B{'?' * 30} 9"])
    rows = [{"question": f"{number}?", "answer": 7} for number in range(4)]
    sweep = {"program": [VOTING["confident_vote"], VOTING["plain_vote"]]}
    output = tmp_path / "out.jsonl"
    evaluate.run(rows, model, output, tokenizer=TOKENIZER, sweep=sweep, seed=0)

    by_prompt = collections.defaultdict(dict)
    for record in read(output):
        by_prompt[record["id"]][record["config"]] = record
    with_a_high_bar = 0
    for records in by_prompt.values():
        confident, plain = records["program=confident_vote"], records["program=plain_vote"]
        for call, whole in zip(confident["calls"], plain["calls"], strict=True):
            assert call["tokens"] == whole["tokens"][: len(call["tokens"])]
        is_sure = [call["text"].endswith("7") for call in plain["calls"]]
        if sum(is_sure[:4]) >= 2:  # so that the median is above a rambling sample's confidence
            with_a_high_bar += 1
            assert (confident["text"], confident["dropped_early"]) == (
                "7",
                is_sure[4:].count(False),
            )
            ends = [(call["finish_reason"], len(call["tokens"])) for call in confident["calls"]]
            assert ends[4:] == [("eos", 15) if sure else ("unconfident", 8) for sure in is_sure[4:]]
    assert with_a_high_bar

    table = evaluate.report(output, answer="answer", extract="number")
    assert table.accuracy[0] > table.accuracy[1]
    assert table.tokens[0] < table.tokens[1]


@pytest.mark.parametrize("example", [CALCULATOR, VOTING], ids=["calculator", "voting"])
def test_the_commands_of_an_example_run(example, tmp_path, monkeypatch, capsys):
    """They get one problem, a tiny model and fewer tokens."""
    lines = re.findall(r"(?m)^    (?:python|pydecode) (.*)", example["__doc__"])
    problems, run, report = map(shlex.split, lines)
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(EXAMPLES)
    model = tiny_model("llama", vocab_size=len(TOKENIZER), max_position_embeddings=1024)
    for part in (model, TOKENIZER):
        part.save_pretrained("tiny")
    runpy.run_path(problems[0])["main"]([*problems[1:], "--count", "1"])
    assert cli.main([*run, "--model", "tiny", "--max-new-tokens", "12"]) == cli.main(report) == 0
    assert [record["error"] for record in read(Path(report[1]))] == [None, None]
    assert re.search("accuracy +tokens", capsys.readouterr().out)
