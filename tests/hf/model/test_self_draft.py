"""A 4-bit copy of a model drafts for it, and changes nothing else."""

import itertools
import weakref

import numpy as np
import pytest
import torch
import transformers

import pydecode
from pydecode import evaluate, hf
from pydecode._engine.drafters.drawing import DraftRows
from pydecode._engine.drafts import LiveSample
from pydecode._engine.request import Prompt
from pydecode._engine.resolve import resolve
from pydecode._engine.runner import SequenceGroup
from pydecode._engine.samples import Sample
from pydecode._engine.scheduler import Scheduler
from pydecode._inputs.logits import Logits
from pydecode._models import open_drafting, open_runner
from pydecode.hf._model import packed, weight_sizes
from pydecode.hf._model.cache_pool import CachePool
from pydecode.hf._model.coarse_head import CoarseHead
from pydecode.hf._model.kernels import LinearKernel
from tests.evaluate import runs
from tests.hf import changes, tiny, vocabularies
from tests.hf.model.test_shortcuts import wide, with_kernels

PROMPTS = [[5, 6, 7, 5, 6], [5, 6, 7, 5, 6], [5, 6, 8]]
CALL = {"max_new_tokens": 60, "seed": 0, "temperature": 0.7, "logprobs": "raw"}


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch, simulated):
    """Expect a tiny model's steps to be paced by its weights, as a real one's are."""
    monkeypatch.setattr(weight_sizes, "_STEP_OVERHEAD_BYTES", 0)


def generate(model, prompts=PROMPTS[:1], **options):
    return pydecode.generate(hf.Model(model), prompts, **CALL | options)


def after_each_read(monkeypatch, action):
    """Have ``action(packed_input)`` follow each step of a copy."""
    read = packed.CoarseCopy.read

    def watched(copy, packed_input):
        logits = read(copy, packed_input)
        action(packed_input)
        return logits

    monkeypatch.setattr(packed.CoarseCopy, "read", watched)


@pytest.mark.parametrize(
    ("model_type", "dtype"),
    [
        *(("llama", dtype) for dtype in (torch.float32, torch.bfloat16, torch.float16)),
        *((name, torch.bfloat16) for name in ("gpt2", "qwen2", "qwen3", "mistral", "olmo2")),
    ],
)
def test_it_changes_no_bit(free_drafts, model_type, dtype):
    model = wide(model_type, dtype)
    assert generate(model, PROMPTS, draft="self") == generate(model, PROMPTS)
    assert 10 < free_drafts.accepted < sum(free_drafts.drafted)  # so some were wrong


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0, "logprobs": None, "on_token": id},
        {"temperature": 3, "repetition_penalty": 1.3, "presence_penalty": 0.5, "top_p": 0.9},
        {"temperature": 2, "mirostat": 2, "mirostat_tau": 3.0},
        {"temperature": 2, "num_return_sequences": 2, "logprobs": "both", "top_logprobs": 2},
        {"regex": "([a-f]{2}[0-9],){30}", "temperature": 2},
    ],
    ids="-".join,
)
def test_an_exact_copy_is_always_right_under_a_rows_settings(monkeypatch, free_drafts, options):
    monkeypatch.setattr(LinearKernel, "coarse", lambda kernel: kernel)
    tokenizer = vocabularies.byte_level()
    model = wide(vocab_size=len(tokenizer))
    if "regex" in options:
        options = options | {"tokenizer": tokenizer, "eos_token_id": tokenizer.eos_token_id}
    assert generate(model, draft="self", **options) == generate(model, **options)
    drafted = sum(free_drafts.drafted[free_drafts.copied_at :])
    assert free_drafts.accepted - free_drafts.accepted_before_copy == drafted > 35


def test_a_tokens_leads_are_those_that_it_has_over_the_next_best():
    requests = resolve([Prompt(np.array([0]))] * 3, max_new_tokens=9, temperature=0)
    samples = [Sample(SequenceGroup(request, [0]), 0) for request in requests]
    rows = DraftRows([LiveSample(sample, None, b"") for sample in samples])
    logits = Logits(np.array([[2, 1.8, 0], [1, 2, 0], [0, 0, 2]], np.float32))
    tokens, leads = rows.draw_with_leads(logits, [0.5, 1.5])
    assert (tokens.tolist(), leads, rows.drafts) == ([0, 1, 2], [0, 1, 2], [[0], [1], [2]])


def test_a_draft_ends_sooner_at_a_token_that_barely_wins(monkeypatch, simulated):
    draw, lengths = DraftRows.draw_with_leads, {}
    monkeypatch.setattr(LinearKernel, "coarse", lambda kernel: kernel)
    for lead in (0, 2):
        simulated.drafted.clear()
        monkeypatch.setattr(
            DraftRows, "draw_with_leads", lambda *given, lead=lead: (draw(*given)[0], [lead])
        )
        generate(wide(dtype=torch.bfloat16), draft="self")
        lengths[lead] = simulated.drafted[simulated.copied_at]
    assert lengths[0] == 1
    assert lengths[2] > 4


def test_it_never_prefills_and_keeps_within_the_cache_of_rows_that_are_preempted(
    monkeypatch, free_drafts
):
    model = wide()
    limited = hf.Model(model, cache_mib=0.025)
    budget = limited._route().budget
    assert 70 < budget < 120
    begin, highest_slots, rows_read = CachePool.begin, [], []

    def watched(pool, packed_input):
        highest_slots.append(packed_input.slots.max())
        begin(pool, packed_input)

    expected = generate(model, PROMPTS)
    monkeypatch.setattr(CachePool, "begin", watched)
    after_each_read(monkeypatch, lambda packed_input: rows_read.append(len(packed_input.tokens)))
    assert pydecode.generate(limited, PROMPTS, draft="self", **CALL) == expected
    assert max(highest_slots) < budget
    assert 1 in rows_read
    assert max(rows_read) == len(PROMPTS)


@pytest.mark.parametrize("error", [None, RuntimeError, KeyboardInterrupt])
def test_its_keys_and_values_are_never_taken_for_real_ones(monkeypatch, free_drafts, error):
    """Spoil them after each draft, and then continue the same text in the same runner."""
    model = wide()
    [[expected]] = generate(model, temperature=0)
    runner = open_runner(hf.Model(model))
    drafting = open_drafting("self", runner)
    propose, written, reads = drafting.drafter.propose, [], itertools.count()

    def note_slots(packed_input):
        written.extend(packed_input.slots[packed_input.starts + packed_input.positions].tolist())
        if error is not None and next(reads) == 9:
            raise error

    def propose_and_spoil(order, pace):
        try:
            return propose(order, pace)
        finally:
            with torch.inference_mode():
                for pools in runner.model.pool.layers.values():
                    pools.keys[:, written] = pools.values[:, written] = torch.nan
            written.clear()

    def decode(prompts):
        requests = resolve([Prompt(np.array(ids)) for ids in prompts], **CALL | {"temperature": 0})
        results = {}
        for progress in Scheduler(runner, 2, drafting).run(requests):
            progress.raise_any_error()
            results |= {outcome.request.index: outcome.results() for outcome in progress.ended}
        return [results[index] for index in range(len(prompts))]

    after_each_read(monkeypatch, note_slots)
    monkeypatch.setattr(drafting.drafter, "propose", propose_and_spoil)
    if error is not None:
        with pytest.raises(error):
            decode(PROMPTS[:1])
    prompts = [PROMPTS[0] + expected.tokens[:length] for length in (0, 0, 7, 20)]
    assert decode(prompts) == generate(model, prompts, temperature=0)
    assert free_drafts.accepted > 20


@pytest.mark.parametrize("at_token", [2, 3, 4, 20, 21, 22])
@pytest.mark.parametrize("change", ["in place", "assigned data", "freed and gathered"])
def test_a_change_to_the_model_counts_and_no_outdated_twin_runs(
    monkeypatch, free_drafts, change, at_token
):
    def streamed(**draft):
        model, events = wide(), []
        for event in pydecode.stream(hf.Model(model), PROMPTS[:1], **CALL, **draft):
            events.append(event)
            if len(events) == at_token:
                torch.manual_seed(1)
                with torch.no_grad():
                    changes.TO_TENSORS[change](model)
        return events

    def checked(method):
        def if_current(copy, *arguments):
            assert not copy._snapshot.differs()
            return method(copy, *arguments)

        return if_current

    for name in ("make", "read"):
        monkeypatch.setattr(packed.CoarseCopy, name, checked(getattr(packed.CoarseCopy, name)))
    assert streamed(draft="self") == streamed()
    assert free_drafts.draft_steps


def test_a_model_that_keeps_changing_is_not_copied_each_time(simulated):
    model = wide(dtype=torch.bfloat16)

    def move_a_norm(event):
        if next(events) % 10 == 9:
            model.model.norm.weight.data = model.model.norm.weight.data.clone()

    events = itertools.count()
    generate(model, draft="self", on_token=move_a_norm, max_new_tokens=100)
    assert simulated.copies == 1


@pytest.mark.parametrize(
    ("rows", "options", "copies"),
    [
        (1, {"max_new_tokens": 4}, 0),
        (1, {"max_new_tokens": 16}, 0),
        (1, {"max_new_tokens": 60}, 1),
        (9, {"max_new_tokens": 60}, 0),
        (9, {"max_new_tokens": [9] * 8 + [100]}, 1),
        (20, {"max_new_tokens": 12, "batch_size": 1}, 1),
        (1, {"max_new_tokens": 100, "stop_fn": lambda index, tokens: len(tokens) == 12}, 0),
        (1, {"max_new_tokens": 100, "stop_fn": lambda index, tokens: False}, 1),
    ],
)
def test_the_copy_is_made_once_and_only_if_it_should_pay_back(simulated, rows, options, copies):
    generate(wide(dtype=torch.bfloat16), [[5, row] for row in range(rows)], draft="self", **options)
    assert simulated.copies == copies


def test_no_copy_is_made_where_the_model_is_slow_to_read_drafts(simulated):
    simulated.token = 0.5
    model, call = wide(dtype=torch.bfloat16), {"max_new_tokens": 120}
    plain = simulated.seconds(lambda: generate(model, **call))
    assert simulated.seconds(lambda: generate(model, draft="self", **call)) < 1.05 * plain
    assert any(simulated.drafted)
    assert not simulated.copies


@pytest.mark.parametrize(("logprobs", "copies"), [(None, 0), ("raw", 1)])
def test_no_copy_is_made_where_the_sketch_saves_as_much(simulated, logprobs, copies):
    generate(wide(), draft="self", logprobs=logprobs)  # most of it is its output layer
    assert simulated.copies == copies


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("bias", [False, True])
def test_the_copys_best_logits_are_exact_even_if_states_have_a_huge_common_part(bias, dtype):
    with_kernels(wide(dtype=dtype))
    torch.manual_seed(0)
    layer = torch.nn.Linear(64, 3000, bias=bias, dtype=dtype).requires_grad_(False)
    common = 100 * torch.randn(64)
    layer.weight -= torch.outer(layer.weight.float() @ common, common) / (common @ common)
    states = (common + torch.randn(1, 9, 64)).to(dtype)
    exact = LinearKernel(layer)
    best = exact(states).float().topk(3)
    assert not torch.equal(exact.coarse()(states).argmax(-1), best.indices[..., 0])
    assert torch.equal(CoarseHead(exact.coarse(), layer)(states).topk(3).values, best.values)


def test_a_model_whose_steps_are_not_paced_by_its_weights_is_not_copied(monkeypatch, simulated):
    monkeypatch.setattr(weight_sizes, "_STEP_OVERHEAD_BYTES", 10**7)
    generate(wide(), draft="self", max_new_tokens=120)
    assert not simulated.copies


def test_a_run_makes_one_copy_for_all_its_windows_and_resumes_without_it(tmp_path, simulated):
    tokenizer = vocabularies.byte_level()
    model, prompts = wide(vocab_size=len(tokenizer)), [f"{number}" for number in range(40)]
    call = {"tokenizer": tokenizer, "max_new_tokens": 8, "seed": 0, "progress": False}

    def records(name, count, **draft):
        evaluate.run(prompts[:count], model, tmp_path / name, batch_size=1, **call, **draft)
        return sorted(runs.read(tmp_path / name), key=lambda record: record["index"])

    records("drafted", 38, draft="self")  # a window has 32 prompts
    assert simulated.copies == 1
    assert simulated.accepted > 30
    assert records("drafted", 40) == records("plain", 40)


def test_a_run_frees_the_copy_for_a_prompt_that_fits_only_without_it(tmp_path, monkeypatch):
    tokenizer = vocabularies.byte_level()
    model = wide(vocab_size=len(tokenizer), max_position_embeddings=500)
    copies, coarse, grow = weakref.WeakSet(), LinearKernel.coarse, CachePool._grow

    def noted(kernel):
        copies.add(made := coarse(kernel))
        return made

    def limited(pool, needed):
        if needed.slots > 280 and copies:
            raise MemoryError
        grow(pool, needed)

    monkeypatch.setattr(LinearKernel, "coarse", noted)
    monkeypatch.setattr(CachePool, "_grow", limited)
    call = {"tokenizer": tokenizer, "batch_size": 1, "progress": False, "draft": "self"}
    call |= {"max_new_tokens": 60, "min_new_tokens": 60}
    with pytest.warns(UserWarning, match="without the memory for a 4-bit copy"):
        summary = evaluate.run(["a", "z" + "#%" * 200], model, tmp_path / "out", **call)
    assert not summary.failed


def test_an_output_bias_that_bans_tokens_spoils_no_guess(free_drafts):
    model = wide(tie_word_embeddings=False)
    model.lm_head.bias = torch.nn.Parameter(torch.zeros(2000))
    model.lm_head.bias.data[1990:] = -torch.inf
    with np.errstate(all="raise"):
        assert generate(model, draft="self") == generate(model)
    assert free_drafts.accepted > 10


def test_a_first_state_that_is_nan_spoils_no_later_one():
    with_kernels(wide())
    layer = torch.nn.Linear(64, 300).requires_grad_(False)
    exact, states = LinearKernel(layer), torch.randn(1, 3, 64)
    head = CoarseHead(exact.coarse(), layer)
    assert head(torch.full_like(states, torch.nan)).isnan().all()
    assert torch.equal(head(states).amax(-1), exact(states).amax(-1))


def test_without_memory_for_the_copy_the_call_warns_and_goes_on(monkeypatch):
    def refuse(kernel):
        raise MemoryError

    model = wide()
    monkeypatch.setattr(LinearKernel, "coarse", refuse)
    with pytest.warns(UserWarning, match="without the memory for a 4-bit copy") as warned:
        assert generate(model, draft="self") == generate(model)
    assert len(warned) == 1


@pytest.mark.parametrize(
    "make_model",
    [
        lambda: hf.Model(wide(), runner="torch"),
        lambda: hf.Model(wide(), runner="plain"),
        lambda: hf.Model(tiny.tiny_model("t5")),
        lambda: pydecode.Contrastive(wide(), wide("gpt2")),
        lambda: lambda rows: np.zeros((len(rows), 9)),
    ],
    ids=["torch", "plain", "t5", "contrast", "function"],
)
def test_a_model_that_cannot_have_a_copy_gets_one_warning(make_model):
    model, call = make_model(), CALL | {"max_new_tokens": 5}
    with pytest.warns(UserWarning, match="'self' needs the packed runner and its") as warned:
        found = pydecode.generate(model, PROMPTS, draft="self", **call)
    assert len(warned) == 1
    assert found == pydecode.generate(model, PROMPTS, **call)


def test_beams_get_a_warning_and_no_copy(simulated):
    with pytest.warns(UserWarning, match="beam search"):
        generate(wide(), draft="self", num_beams=2, do_sample=True)
    assert not simulated.copies


@pytest.mark.models
class TestOnARealModel:
    NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

    @pytest.fixture(scope="class")
    @classmethod
    def loaded(cls):
        model = transformers.AutoModelForCausalLM.from_pretrained(cls.NAME, dtype=torch.bfloat16)
        return with_kernels(model), transformers.AutoTokenizer.from_pretrained(cls.NAME)

    @pytest.mark.parametrize(
        ("prompt", "options"),
        [
            ("Describe a harbour.", {"do_sample": False, "repetition_penalty": 1.2}),
            ("Describe a harbour.", {"temperature": 0.7, "presence_penalty": 0.3}),
            ("Write quicksort in Python.", {"do_sample": False}),
            ("Write quicksort in Python.", {"temperature": 0.7, "top_p": 0.9}),
            ("List ten cities as JSON.", {"json_schema": {"type": "array", "minItems": 30}}),
        ],
    )
    def test_tokens_and_logprobs_are_the_same(self, free_drafts, loaded, prompt, options):
        free_drafts.draft_step = 0.3
        call = {"max_new_tokens": 36, "min_new_tokens": 36, "seed": 0, "logprobs": "raw"} | options
        expected = hf.complete(*loaded, prompt, **call)
        assert hf.complete(*loaded, prompt, draft="self", **call) == expected
        assert free_drafts.accepted > 10

    def test_the_copy_takes_the_sketchs_place_and_under_35_percent(self, monkeypatch, loaded):
        model, _ = loaded
        runner = open_runner(hf.Model(model))
        coarse, kernels, sketches = LinearKernel.coarse, [], []
        monkeypatch.setattr(
            LinearKernel, "coarse", lambda kernel: kernels.append(coarse(kernel)) or kernels[-1]
        )
        head = runner.model._deferred_head
        after_each_read(monkeypatch, lambda _: sketches.append(head._sketched_layer))
        requests = resolve([Prompt(np.array([5, 6]))], max_new_tokens=80, temperature=0)
        drafting = open_drafting("self", runner)
        list(Scheduler(runner, drafting=drafting, user_code_between_steps=False).run(requests))

        assert set(sketches) == {None}
        sizes = weight_sizes.WeightSizes.of(model)
        added = sum(kernel.linear.nbytes for kernel in kernels)
        assert added == pytest.approx(sizes.coarse_bytes, rel=0.05)
        assert added < 0.35 * sum(weight.nbytes for weight in model.parameters())
