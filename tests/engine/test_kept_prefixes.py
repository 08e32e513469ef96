"""A runner that stays open, with a model that checks every slot, window and state."""

import numpy as np
import pytest

import pydecode
from pydecode._engine.outcomes import in_order
from pydecode._engine.request import Prompt
from pydecode._engine.resolve import resolve
from pydecode._engine.runner import Tally
from pydecode._engine.runners.layout import CacheLayout, PoolSizes
from pydecode._engine.runners.packed import PackedRunner
from pydecode._engine.scheduler import Scheduler
from pydecode._engine.scoring import ScoredText, read_in_tree
from pydecode._models import open_drafting
from tests.engine import test_checkpoints
from tests.engine.test_checkpoints import VOCAB, Checker, check_logits, tokens, whole_rows
from tests.fresh_process import not_in_c

pytestmark = not_in_c
LAYOUTS = {"slots alone": CacheLayout(PoolSizes(slots=1)), **test_checkpoints.LAYOUTS}
every_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


class Open:
    def __init__(self, layout, budget=10**6, batch_size=None, draft=None):
        self.checker, self.tally = Checker(layout), Tally()
        self.runner = PackedRunner(self.checker, budget)
        self.runner.stay_open(self.tally)
        self.scheduler = Scheduler(self.runner, batch_size, open_drafting(draft, self.runner))

    def reply(self, prompt, length=20):
        requests = resolve([Prompt(np.array(prompt))], max_new_tokens=length, seed=0)
        ended = [outcome for step in self.scheduler.run(requests) for outcome in step.ended]
        return ended[0].generations[0].tokens

    def cost_of(self, prompt):
        before = self.checker.tokens_read
        self.reply(prompt, length=1)
        return self.checker.tokens_read - before


@every_layout
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.usefixtures("free_drafts")
@pytest.mark.filterwarnings("ignore:draft has no effect")
def test_calls_that_come_go_and_are_scored_in_any_order_get_their_own_tokens(layout, seed):
    random = np.random.default_rng(seed)
    budget = [10**6, 400, 120][seed % 3]
    model = Open(layout, budget, [None, 4][seed % 2], "lookup" if seed > 2 else None)
    searches = [{}, {}, {"num_return_sequences": 3}, {"num_beams": 2}]
    searches.append({"guidance_scale": 1.5, "negative_prompt": [1, 2, 3]})
    histories, waiting, checked = [[0]], {}, 0

    def some_prompt():
        history = histories[random.integers(len(histories))]
        start = history[: max(len(history) - random.choice([0, 0, 1, 3, 20]), 1)][:50]
        return start + random.integers(VOCAB, size=random.integers(6)).tolist()

    scoring = iter(())
    for step in range(400):
        if step < 250 and random.random() < 0.2:
            prompt = some_prompt()
            call = {"max_new_tokens": int(random.integers(1, 15)), "seed": step}
            call |= searches[random.integers(len(searches))]
            [request] = resolve([Prompt(np.array(prompt))], **call)
            model.scheduler.submit([request])
            waiting[request] = tokens(pydecode.generate(whole_rows, [prompt], **call)), []
        if waiting and random.random() < 0.03:
            request = list(waiting)[random.integers(len(waiting))]
            model.scheduler.cancel([request])
            del waiting[request]
        if next(scoring, None) is None and random.random() < 0.1:
            texts = [ScoredText(Prompt(np.array(some_prompt())), [1] * n) for n in (1, 4, 2)]
            scoring = read_in_tree(model.runner.held, [texts[:2], texts[2:]], check_logits)
        progress = model.scheduler.step()
        progress.raise_any_error()
        for outcome in progress.ended:
            expected, outcomes = waiting[outcome.request]
            outcomes.append(outcome)
            if sum(len(one.samples) for one in outcomes) == len(outcome.request.samples):
                assert tokens(in_order(1, outcomes)) == expected
                histories.append(outcome.request.prompt.ids.tolist() + expected[0][0])
                del waiting[outcome.request]
                checked += 1
    assert checked > 15
    assert model.tally.tokens_read == model.checker.tokens_read

    model.scheduler.cancel(waiting)
    model.runner.held.free_drafts()
    model.runner.held.kept.free_all()
    model.runner.held.last_prompt.forget()
    assert len(model.runner.tree) == 0


@every_layout
@pytest.mark.parametrize("cut", [0, 1, 2, 5], ids="{} tokens cut from the reply".format)
def test_the_next_turn_reads_little_but_what_is_new(layout, cut):
    model = Open(layout)
    prompt = [1] * 40
    reply = model.reply(prompt, length=31)
    model.reply([2] * 40)
    assert model.cost_of(prompt + reply[: len(reply) - cut] + [0] * 10) <= 10 + 4


@every_layout
@pytest.mark.parametrize("cut", [0, 2, 4, 9], ids="{} tokens cut from the prompt".format)
def test_so_does_one_that_goes_on_from_the_end_of_the_prompt(layout, cut):
    model = Open(layout)
    model.reply([1] * 40)
    model.reply([2] * 40)
    assert model.cost_of([1] * (40 - cut) + [3] * 10) <= 10 + 3


@every_layout
@pytest.mark.parametrize("common", [3, 10, 30, 90, 150])
def test_a_reply_that_comes_back_in_other_tokens_is_read_again_only_in_part(layout, common):
    model = Open(layout)
    reply = model.reply([1] * 40, length=200)
    other = [(reply[common] + 1) % VOCAB] * 10
    assert model.cost_of([1] * 40 + reply[:common] + other) <= 10 + max(common // 3, 7)


def test_a_long_reply_does_not_push_out_the_checkpoints_of_its_own_prompt():
    model = Open(LAYOUTS["state alone"], budget=80)  # eight states
    model.reply([1] * 40, length=300)
    assert model.cost_of([1] * 36 + [3] * 10) == 10


@every_layout
def test_a_start_that_two_calls_have_shared_is_not_read_a_third_time(layout):
    model = Open(layout)
    for token in (1, 2):
        model.reply([0] * 100 + [token] * 30)
    assert model.cost_of([0] * 100 + [3] * 30) == 30


def test_many_conversations_at_once_all_keep_their_checkpoints():
    model = Open(LAYOUTS["state"])
    prompts = np.random.default_rng(0).integers(VOCAB, size=(150, 20))
    requests = resolve([Prompt(prompt) for prompt in prompts], max_new_tokens=20, seed=0)
    ended = [outcome for step in model.scheduler.run(requests) for outcome in step.ended]
    for outcome in ended[::30]:
        assert model.cost_of([*outcome.request.prompt.ids[:-4], *[0] * 10]) <= 10


def test_a_kept_prefix_takes_no_table_of_its_whole_length():
    model = Open(LAYOUTS["window"])
    model.reply([1] * 300)
    tables = model.runner.held.kept.newest_first()
    assert {(len(table), table.base) for table in tables} == {(5, None)}


def test_the_least_recently_used_go_first():
    model = Open(LAYOUTS["slots alone"], budget=200)
    first, second, third, fourth = ([token] * 50 for token in range(4))
    for prompt in (first, second, third, first, fourth):
        model.cost_of(prompt)
    assert [model.cost_of(prompt) for prompt in (first, third, second)] == [1, 1, 50]
    assert model.checker.peak.slots <= 200


@every_layout
def test_what_is_kept_stays_within_the_budget(layout):
    budget = 300
    model = Open(layout, budget)
    random = np.random.default_rng(0)
    for _ in range(40):
        model.reply(random.integers(VOCAB, size=30).tolist(), length=15)
    assert model.checker.most_bytes <= budget * layout.token_bytes


def test_read_and_reused_tokens_add_up_to_the_prompts_and_replies():
    model = Open(LAYOUTS["slots alone"])
    reply = model.reply([1] * 30, length=10)
    model.reply([1] * 30 + reply + [2] * 5, length=10)
    assert (model.tally.tokens_read, model.tally.tokens_reused) == (30 + 9 + 6 + 9, 39)
