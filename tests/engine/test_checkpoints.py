"""Windows and recurrent states, under the packed runner, with a model that checks every slot."""

import zlib

import numpy as np
import pytest

import pydecode
from pydecode._engine.request import Prompt
from pydecode._engine.runners.layout import CacheLayout, PoolSizes
from pydecode._engine.runners.packed import PackedRunner
from pydecode._engine.runners.packing import NO_STATE
from pydecode._engine.scoring import ScoredText, batches_by_prefix, read_in_tree
from pydecode._models import BuiltInModel

VOCAB = 5  # so that rows often meet again, and drafts are often right
LAYOUTS = {
    "window": CacheLayout(PoolSizes(1, 4, 0), window=5),
    "window alone": CacheLayout(PoolSizes(0, 1, 0), window=1),
    "state": CacheLayout(PoolSizes(1, 0, 30)),
    "state alone": CacheLayout(PoolSizes(0, 0, 10)),
    "both": CacheLayout(PoolSizes(1, 2, 20), window=3),
}
every_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def logits_after(prefix):
    return np.random.default_rng(zlib.crc32(bytes(prefix))).normal(size=VOCAB).astype(np.float32)


def whole_rows(rows):
    return np.array([logits_after(row.tolist()) for row in rows])


class Checker:
    """A packed model whose every entry is the prefix that it stands for."""

    most_tokens, most_wanted, coarse = 7, 5, None

    def __init__(self, layout):
        self.layout = layout
        self.tokens_read = 0
        self.peak = PoolSizes()
        self.most_bytes = 0
        self.clear()

    def clear(self):
        self.slots, self.window_slots, self.states = {}, {}, {NO_STATE: ()}

    def read(self, packed):
        self.tokens_read += len(packed.tokens)
        in_use = packed.in_use or PoolSizes(max(*packed.slots, *self.slots, 0) + 1)
        self.peak = PoolSizes(*map(max, self.peak, in_use))
        self.most_bytes = max(self.most_bytes, self.layout.bytes_of(in_use))
        pools = self.slots, self.window_slots, self.states
        for pool, count in zip(pools, in_use, strict=True):  # the rest may be given back
            for index in [index for index in pool if index >= count]:
                del pool[index]
        places = (packed.starts + packed.positions).tolist()
        prefixes = []
        for token, place, start in zip(packed.tokens.tolist(), places, packed.starts, strict=True):
            before = self.slots[packed.slots[place - 1]] if place > start else ()
            prefixes.append((*before, token))
            self.slots[packed.slots[place]] = prefixes[-1]
        if self.layout.window:
            self.check_windows(packed, places, prefixes)
        if self.layout.is_recurrent:
            self.check_states(packed, prefixes)
        return np.array([logits_after(prefixes[place]) for place in packed.wanted])

    def check_windows(self, packed, places, prefixes):
        self.window_slots |= zip(packed.window_slots[places], prefixes, strict=True)
        for start, prefix in zip(packed.starts, prefixes, strict=True):
            for position in range(len(prefix))[-self.layout.window :]:
                held = self.window_slots[packed.window_slots[start + position]]
                assert held == prefix[: position + 1]

    def check_states(self, packed, prefixes):
        first = 0
        for end, source, target in zip(*packed.segments, strict=True):
            assert end > first
            assert 0 <= target < packed.in_use.states
            state = self.states[source]
            for place in range(first, end):
                state = (*state, packed.tokens[place])
                assert state == prefixes[place]
            self.states[target], first = state, end
        assert first == len(prefixes)

    def copy_state(self, source, target):
        self.states[target] = self.states[source]

    def join(self, logits):
        return np.concatenate(logits)

    def defer(self, *, on):
        pass

    def drop_sketch(self):
        pass

    def refresh(self):
        return False


class Packed(BuiltInModel):
    def __init__(self, layout, budget=10**6):
        self.checker, self.budget = Checker(layout), budget

    def _open_runner(self, budget):
        return PackedRunner(self.checker, self.budget)


def random_prompts(random, count):
    stem = random.integers(VOCAB, size=30).tolist()
    return [
        stem[: random.choice([0, 1, 12, 30])] + random.integers(VOCAB, size=length).tolist()
        for length in random.integers(1, 12, count)
    ]


def check_logits(texts, packed):
    found = np.concatenate(list(packed.chunks))[packed.rows]
    ends = [(t, len(t.prompt.ids) + n) for t in texts for n in range(len(t.continuation))]
    np.testing.assert_array_equal(found, [logits_after(t.decoder_ids[:end]) for t, end in ends])
    return texts


def tokens(results):
    return [[one.tokens for one in own] for own in results]


@every_layout
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.usefixtures("free_drafts")
def test_any_call_finds_its_windows_and_states(layout, seed):
    random = np.random.default_rng(seed)
    prompts = random_prompts(random, 9)
    search = [
        {},
        {"num_return_sequences": 3},
        {"num_beams": 3},
        {"guidance_scale": 1.5, "negative_prompt": prompts[0]},
    ][seed % 4]
    call = {"max_new_tokens": random.integers(1, 20, 9).tolist(), "seed": seed, **search}
    expected = tokens(pydecode.generate(whole_rows, prompts, **call))
    for budget, batch_size in [(10**6, None), (10**6, 1), (int(random.integers(1, 300)), 6)]:
        draft = [None, "lookup", Packed(layout)][seed % 3] if seed % 4 < 2 else None
        found = pydecode.generate(
            Packed(layout, budget), prompts, batch_size=batch_size, draft=draft, **call
        )
        assert tokens(found) == expected


@every_layout
@pytest.mark.parametrize("budget", [10**6, 80])
def test_scoring_finds_them_too(layout, budget):
    random = np.random.default_rng(budget)
    texts = [
        ScoredText(Prompt(np.array(prompt)), random.integers(VOCAB, size=length).tolist())
        for prompt in random_prompts(random, 20)
        for length in (1, 3, 9)
    ]
    runner = PackedRunner(Checker(layout), budget)
    batches = list(batches_by_prefix(texts, batch_size=3))
    assert sum(map(len, read_in_tree(runner.held, batches, check_logits))) == len(texts)


@every_layout
@pytest.mark.parametrize("batch_size", [None, 4, 1])
def test_a_shared_prefix_is_read_once(layout, batch_size):
    prompts = [[0] * 200 + [1 + n // 4, 1 + n % 4, 0] for n in range(16)]
    model = Packed(layout)
    pydecode.generate(model, prompts, max_new_tokens=3, batch_size=batch_size, seed=0)
    assert 200 < model.checker.tokens_read <= 200 + 16 * 5


@every_layout
@pytest.mark.usefixtures("free_drafts")
def test_no_draft_has_a_prompt_read_again(layout):
    model, draft = Packed(layout), Packed(layout)
    draft.checker.read = lambda packed: Checker.read(draft.checker, packed)[..., ::-1] * 0.1
    pydecode.generate(model, [[1] * 500], max_new_tokens=20, draft=draft, seed=0)
    assert 520 < model.checker.tokens_read < 1000
    assert 500 < draft.checker.tokens_read < 1000


def test_a_window_frees_what_no_row_can_see():
    model = Packed(LAYOUTS["window"])
    pydecode.generate(model, [[1] * 300, [2] * 300], max_new_tokens=100, seed=0)
    assert model.checker.peak.slots >= 798
    assert model.checker.peak.window_slots <= 3 * 5 + Checker.most_tokens


@pytest.mark.parametrize("search", [{"num_return_sequences": 4}, {"num_beams": 4}])
def test_states_keep_to_the_budget(search):
    model = Packed(LAYOUTS["state alone"], budget=90)
    prompts = random_prompts(np.random.default_rng(0), 30)
    pydecode.generate(model, prompts, max_new_tokens=10, seed=0, **search)
    assert 8 <= model.checker.peak.states <= 9
