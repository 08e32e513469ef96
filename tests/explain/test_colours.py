"""A generation with its tokens coloured: in a notebook, in a terminal and as a page."""

import copy
import dataclasses
import html.parser
import json
import math
import pickle
import re

import numpy as np
import pytest

import pydecode
from pydecode import Generation
from pydecode._display.wording import percent
from tests.explain.conftest import STEPS
from tests.explain.test_command import drawn

ANSI = re.compile(r"\x1b\[38;5;16;48;5;(\d+)m([^\x1b]*)\x1b\[0m")
MARKUP = "<img src=x onerror=\"alert('$a$')\">&amp;</p>"


class Page(html.parser.HTMLParser):
    """The tags of some HTML, its text, and the text, hover and colour of each token."""

    def __init__(self, markup):
        super().__init__()
        self.tags, self.text, self.tokens, self._open = set(), "", [], None
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        own = dict(attributes)
        assert own.keys() <= {"style", "title", "class", "name", "content"}
        self._open = own if "title" in own else None

    def handle_data(self, data):
        self.text += data
        if self._open:
            colour = re.search(r"background-color:(#\w+)", self._open["style"])
            self.tokens.append((data, self._open["title"], colour and colour[1]))
            self._open = None


def spelling(text, tokenizer, chances):
    """Return a model that favours the tokens of a text, with these probabilities."""
    ids = tokenizer.encode(text, add_special_tokens=False)

    def model(rows):
        step = len(rows[0]) - 2
        row = np.full(len(tokenizer), (1 - chances[step % len(chances)]) / (len(tokenizer) - 1))
        row[ids[step]] = chances[step % len(chances)]
        return np.log([row] * len(rows))

    return model, len(ids)


@pytest.fixture(scope="module")
def tokenizer():
    pytest.importorskip("transformers")
    from tests.hf import vocabularies

    return vocabularies.byte_level()


def generation(tokenizer, text, chances=(0.9,), **options):
    model, count = spelling(text, tokenizer, chances)
    options = {"logprobs": "raw", "top_logprobs": 3, "max_new_tokens": count, **options}
    return pydecode.hf.complete(model, tokenizer, "a", do_sample=False, **options)[0][0]


def test_a_notebook_shows_each_token_in_its_colour_with_its_rivals(tokenizer):
    result = generation(tokenizer, "abcdef", [0.9, 0.5, 0.1, 0.02, 0.008, 0.8])
    texts, hovers, colours = zip(*Page(result._repr_html_()).tokens, strict=True)
    assert texts == tuple("abcdef")
    assert len(set(colours)) == 5
    assert colours[0] == colours[-1]
    rivals = [tokenizer.decode(token) for token in list(result.top_logprobs[1])[1:]]
    chance = percent(0.5 / (len(tokenizer) - 1))
    assert hovers[1].split("\n") == ["'b': 50.0%", "rivals:", *(f"{r!r}: {chance}" for r in rivals)]


def test_markup_and_control_characters_in_tokens_stay_text(tokenizer):
    markup = generation(tokenizer, f"{MARKUP}\x1b\u202e\n\t€").to_html()
    page = Page(markup)
    assert markup.isascii()
    assert page.tags == {"div", "p", "span"}
    assert "".join(text for text, _, _ in page.tokens) == f"{MARKUP}\\x1b\\u202e↵\n\t€"
    assert page.tokens[-1][1].count(": 90.0%") == 3  # a token for each byte
    assert page.tokens[-1][2] != page.tokens[0][2]  # and together they have 73%


def test_a_generation_without_logprobs_or_a_tokenizer_says_what_it_can(tokenizer):
    page = Page(generation(tokenizer, "ab", logprobs=None, top_logprobs=0).to_html())
    assert page.tokens == [("a", "'a'", None), ("b", "'b'", None)]
    assert "pass logprobs='raw'" in page.text
    page = Page(Generation([4, 9], "eos", logprobs=[0.0, -math.inf], text=MARKUP).to_html())
    assert [token[:2] for token in page.tokens] == [(" #4", "#4: 100%"), (" #9", "#9: 0")]
    assert page.tags == {"div", "p", "span"}


def test_the_tokenizer_is_no_part_of_a_generations_value(tokenizer):
    result = generation(tokenizer, "ab")
    assert vars(result) == dataclasses.asdict(result)
    assert pickle.dumps(result) == pickle.dumps(dataclasses.replace(result))
    assert pickle.loads(pickle.dumps(result)) == copy.deepcopy(result) == result


@pytest.mark.parametrize("stop", ["cd!", "bc", "€"])
def test_text_that_a_stop_string_holds_back_keeps_its_own_logprobs(tokenizer, stop):
    from pydecode._inputs.spelling import TokenBytes
    from pydecode.hf._text.detokenize import Detokenizer, stop_strings

    reader = Detokenizer(TokenBytes(tokenizer), None, stop_strings([stop]))
    ids = tokenizer.encode("a<turn>bcd€ cat", add_special_tokens=False)
    every = [("a", -1), ("b", -3), ("c", -4), ("d", -5), ("€", -6 - 7 - 8), (" cat", -9)]
    kept = {"cd!": 6, "bc": 1, "€": 4}[stop]
    assert list(reader.scored(zip(ids, range(-1, -99, -1), strict=False))) == every[:kept]


@pytest.mark.parametrize(
    "flags", [["--seed", 1], ["--seed", 1, "--num-return-sequences", 2], ["--num-beams", 2]]
)
def test_generate_colours_the_text_that_it_prints_without(run, models, flags):
    from pydecode.cli._terminal import harmless

    flags = "generate", "--model", models["llama"], "--prompt", "Hi", "--max-new-tokens", 9, *flags
    _, plain, _ = run(*flags)
    status, coloured, errors = run(*flags, "--color")
    assert status == 0
    assert ANSI.sub(r"\2", coloured) == harmless(plain)
    assert not re.sub(r"--- \d|\n", "", ANSI.sub("", coloured))
    assert len({colour for colour, _ in ANSI.findall(errors)}) == 5


def test_a_terminals_colours_follow_the_probability(run, tokenizer, monkeypatch):
    from pydecode.evaluate import _named_models

    model, _ = spelling("abc\nde", tokenizer, [0.9, 0.5, 0.1, 0.9, 0.02, 0.008])
    monkeypatch.setattr(_named_models, "load_pretrained", lambda *_, **__: (model, tokenizer))
    flags = "--prompt", "a", "--max-new-tokens", 6, "--no-do-sample", "--color"
    _, coloured, legend = run("generate", "--model", "any", *flags)
    keys = [colour for colour, _ in ANSI.findall(legend)]
    assert ANSI.findall(coloured) == list(zip(keys, "abcde", strict=True))


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_every_step_of_a_record_has_the_records_probability(run, record, tmp_path, kind):
    output, saved = record("--seed", 3, "--top-k", 2, "--repetition-penalty", 2, kind=kind)
    flags = "--record", output, "--id", "b", "--step", "all", "--top", 4
    status, shown, _ = run("explain", *flags, "--html", tmp_path / "page.html")
    assert status == 0
    assert "do not draw" not in shown
    rows = re.findall(r"(?m)^ +(\d) .* (\d+) +\d+ +(\S+) +\S+ +(\d+)$", shown)
    steps = enumerate(zip(saved["tokens"], saved["logprobs"], strict=True))
    assert rows == [(str(k), str(token), percent(math.exp(p)), "2") for k, (token, p) in steps]
    hovers = "\n".join(hover for _, hover, _ in Page((tmp_path / "page.html").read_text()).tokens)
    assert re.findall(r"step (\d)\n.*: (\S+), then", hovers) == [row[::2] for row in rows]
    assert hovers.count("removed by top_k") >= 2 * len(rows)

    saved["tokens"][1] += 1
    output.write_text(json.dumps(saved) + "\n")
    assert "The steps [1" in run("explain", *flags)[1]


def test_every_step_of_a_prompt_is_a_page_in_which_it_stays_text(run, models, tmp_path):
    flags = "--model", models["llama"], "--prompt", MARKUP, "--seed", 1, "--max-new-tokens", STEPS
    _, shown, _ = run("explain", *flags, "--step", "all", "--html", tmp_path / "page.html")
    markup = (tmp_path / "page.html").read_text(encoding="ascii")
    page = Page(markup)
    assert MARKUP in page.text
    assert "img" not in page.tags
    assert 'content="light dark"' in markup
    ids = re.findall(r"(?m)^ +\d .* (\d+) +\d+ +\S+ +\S+ +\d+$", shown)
    each = (drawn(run("explain", *flags, "--step", step)[1]) for step in range(len(ids)))
    assert list(map(int, ids)) == list(each) != []
    status, _, errors = run("explain", *flags, "--step", "all", "--token", "a")
    assert (status, errors) == (
        2,
        "pydecode: error: --token is for one step. Give --step a number.\n",
    )
