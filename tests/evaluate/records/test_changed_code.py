"""A resume notices any edit of what a user's stage reads, and passes over what a run leaves."""

import importlib
import sys

import numpy as np
import pytest

from pydecode import SamplingConfig, evaluate
from tests.fresh_process import mostly_torch

pytestmark = mostly_torch
pytest.importorskip("transformers")

from tests.hf import vocabularies  # noqa: E402

TOKENIZER = vocabularies.byte_level()
LOGITS = np.random.default_rng(0).normal(size=len(TOKENIZER)).astype(np.float32)
IMPORTS = "import collections, functools, itertools, operator, random, types, numpy as np\n"
HELPERS = "".join(f"def {name}(values): return GAP\n" for name in ("trim", "add", "update", "pop"))
# In each, `gap(values)` depends on the number that takes the place of GAP.
WAYS = {
    **{
        f"helper named {name}": f"import my_helpers\ndef gap(v): return my_helpers.{name}(v)"
        for name in ("trim", "add", "update", "pop")
    },
    "submodule": "import my_tools.inner\ndef gap(v): return my_tools.inner.add(v)",
    "getattr": "import my_helpers\nN = 'im'\ndef gap(v): return getattr(my_helpers, 'tr' + N)(v)",
    "globals": "def g1(v): return GAP\nN = 1\ndef gap(v): return globals()[f'g{N}'](v)",
    "module as a default": "import my_helpers\ndef gap(v, m=my_helpers): return m.trim(v)",
    "import inside": "def gap(v):\n from my_helpers import trim as t\n return t(v)",
    "method named update": (
        "class A:\n def update(s, out): out[0] = GAP\na = A()\n"
        "def gap(v):\n out = [0]\n a.update(out)\n return out[0]"
    ),
    "setdefault": "D = {'gap': GAP}\ndef gap(v): return D.setdefault('gap', 1)",
    "dict with a counter": "D = {'gap': GAP, 'n': 0}\ndef gap(v):\n D['n'] += 1\n return D['gap']",
    "list that grows": "L = [GAP]\ndef gap(v):\n L.append(1)\n return L[0]",
    "cache": "C, G = {}, GAP\ndef gap(v):\n C[len(v)] = C.get(len(v), G)\n return C[len(v)]",
    "name of an attribute": (
        "g = GAP\ndef gap(v):\n o = types.SimpleNamespace()\n o.g = g\n return o.g"
    ),
    "converted in place": (
        "class A:\n def __init__(s, g): s.g = g\n"
        " def __call__(s, v):\n  s.g = float(s.g)\n  return s.g\ngap = A(GAP)"
    ),
    "nonlocal": (
        "def make(g):\n def gap(v):\n  nonlocal g\n  g = float(g)\n  return g\n return gap\n"
        "gap = make(GAP)"
    ),
    "attribute of a function": "def gap(v): return gap.size\ngap.size = GAP",
    "cached property": (
        "class A:\n @functools.cached_property\n def g(s): return GAP\na = A()\n"
        "def gap(v): return a.g"
    ),
    "subclass of dict": "class A(dict):\n def g(s): return GAP\na = A()\ndef gap(v): return a.g()",
    "default factory": "D = collections.defaultdict(lambda: GAP)\ndef gap(v): return D[0]",
    "choice among functions": (
        "def a(v): return 1\ndef b(v): return 9\nALL = {1: a, 9: b}\nCHOSEN = ALL[GAP]\n"
        "def gap(v): return ALL and CHOSEN(v)"
    ),
    "deque": "Q = collections.deque([GAP])\ndef gap(v): return Q[0]",
    "bound builtin": "gap_of = {0: GAP}.get\ndef gap(v): return gap_of(0)",
    "library's object": "P = np.polynomial.Polynomial([GAP])\ndef gap(v): return P(0)",
    "library's closure": "F = functools.singledispatch(lambda v: GAP)\ndef gap(v): return F(v)",
    "long regex": (
        "import re\nR = re.compile('a' * 300 + '|GAP')\n"
        "def gap(v): return int(R.search('19').group())"
    ),
    "inherited slot": (
        "class A: __slots__ = ('g',)\nclass B(A): __slots__ = ('h',)\nb = B()\nb.g = GAP\n"
        "def gap(v): return b.g"
    ),
    "private slot": (
        "class A:\n __slots__ = ('__g',)\n def __init__(s, g): s.__g = g\n"
        " def __call__(s, v): return s.__g\ngap = A(GAP)"
    ),
    "singledispatch": (
        "gap = functools.singledispatch(lambda v: 0)\ngap.register(np.ndarray, lambda v: GAP)"
    ),
    "singledispatchmethod": (
        "class A:\n @functools.singledispatchmethod\n def __call__(s, v): return 0\n"
        " __call__.register(np.ndarray, lambda s, v: GAP)\ngap = A()"
    ),
    "context variable": (
        "import contextvars\nC = contextvars.ContextVar('g', default=GAP)\n"
        "def gap(v): return C.get()"
    ),
    "thread's variable": (
        "import threading\nT = threading.local()\nT.g = GAP\ndef gap(v): return T.g"
    ),
    "one weight of a layer": (
        "import torch\nL = torch.nn.Linear(1, 999, bias=False)\nL.weight.data.fill_(0)\n"
        "L.weight.data[1] = GAP\ndef gap(v): return L(torch.ones(1)).sum().item()"
    ),
    "beside a log, noise and a file": (
        "import logging, tempfile, time\nLOG, R, F = [time.time()], random.Random(), "
        "tempfile.TemporaryFile('w')\nL = logging.getLogger(F.name.__repr__())\n"
        "def gap(v):\n LOG.append(R.random())\n F.write('a')\n L.debug('a')\n return GAP"
    ),
}


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Write a stage and its helpers with a number in them, and import them afresh."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "my_tools").mkdir()

    def forget():
        for name in ("my_stage", "my_helpers", "my_tools", "my_tools.inner"):
            sys.modules.pop(name, None)
        importlib.invalidate_caches()

    def call(way, gap):
        stage = (
            f"{IMPORTS}{way}\ndef stage(ids, values): return values >= values[0] - gap(values)\n"
        )
        files = {"my_stage.py": stage, "my_helpers.py": HELPERS, "my_tools/inner.py": HELPERS}
        for name, text in files.items():
            (tmp_path / name).write_text(text.replace("GAP", str(gap)) + "#" * gap)
        forget()
        return importlib.import_module("my_stage").stage

    yield call
    forget()


def model(rows):
    return np.tile(LOGITS, (len(rows), 1))


def run(stage, output, count, sweep=None):
    config, prompts = SamplingConfig(order=[stage]), list("abcdef"[:count])
    options = {"tokenizer": TOKENIZER, "max_new_tokens": 1, "seed": 0, "verbose": False}
    return evaluate.run(prompts, model, output, config, sweep=sweep, **options)


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_an_edit_is_refused_however_the_stage_reaches_it(load, out, way):
    stage = load(way, 1)
    run(stage, out, 1)
    assert run(stage, out, 2).written == 1
    assert run(load(way, 1), out, 3).written == 1
    with pytest.raises(ValueError, match="the stage 'stage' has changed"):
        run(load(way, 9), out, 4)


@pytest.mark.parametrize(
    ("width", "depth", "cause"), [(10, 9, "in too many places"), (1, 2000, "nested too deeply")]
)
def test_data_past_the_limits_is_refused_with_a_fix_that_works(load, out, width, depth, cause):
    build = (
        f"@functools.cache\ndef build():\n node = GAP\n for _ in range({depth}):\n"
        f"  node = dict.fromkeys(range({width}), node)\n return node\n"
    )
    with pytest.raises(ValueError, match=f"'stage' reads data that .*{cause}.*functools.cache"):
        run(load(f"{build}DATA = build()\ndef gap(v): return len(DATA)", 1), out, 1)
    assert run(load(f"{build}def gap(v): return len(build())", 1), out, 1).written == 1


def test_a_large_table_may_share_its_rows(load, out):
    way = "T = [(GAP,)] * 30_000\ndef gap(v): return T[0][0]"
    assert run(load(way, 1), out, 1).written == 1


def test_a_new_function_beside_the_helper_is_no_edit(load, out):
    run(stage := load(WAYS["helper named add"], 1), out, 1)
    sys.modules["my_helpers"].unused = lambda values: 0
    assert run(stage, out, 2).written == 1


def test_a_library_outside_site_packages_is_not_searched(load, out, tmp_path, monkeypatch):
    (target := tmp_path / "target" / "my_library-1.dist-info").mkdir(parents=True)
    target.with_name("my_library.py").write_text(
        "def gap(v):\n import my_helpers\n return my_helpers.trim(v) * 0"
    )
    monkeypatch.syspath_prepend(target.parent)
    run(load("from my_library import gap", 1), out, 1)
    assert run(load("from my_library import gap", 9), out, 2).written == 1


def test_an_edited_stage_cannot_join_a_sweep_by_a_new_value(load, out):
    run(load(WAYS["helper named add"], 1), out, 1, {"min_length": [1]})
    with pytest.raises(ValueError, match="the stage 'stage' has changed"):
        run(load(WAYS["helper named add"], 9), out, 1, {"min_length": [2]})


def test_code_that_runs_counts_and_not_the_file_that_was_edited_since(load, out):
    stale = load("def gap(v): return GAP", 1)
    edited = load("def gap(v): return GAP", 9)
    run(stale, out, 1)
    with pytest.raises(ValueError, match="the stage 'stage' has changed"):
        run(edited, out, 2)


class Counting:
    def __init__(self, scale):
        self.scale = scale

    def start(self, prompts):
        self.lengths = [len(prompt) for prompt in prompts]
        self.scale = float(self.scale)
        return model(self.lengths) * self.scale

    def advance(self, tokens, parents):
        self.lengths = [self.lengths[parent] + 1 for parent in parents]
        return model(self.lengths) * self.scale


def test_the_rows_of_ones_own_model_do_not_count_and_its_settings_do(out):
    own, options = Counting(2), {"tokenizer": TOKENIZER, "max_new_tokens": 2, "verbose": False}
    evaluate.run(["a"], own, out, **options)
    own.start([[1, 2, 3]] * 5)
    assert evaluate.run(["a", "b"], own, out, **options).written == 1
    with pytest.raises(ValueError, match="the model's own code reads has changed"):
        evaluate.run(["a", "b"], Counting(3), out, **options)
