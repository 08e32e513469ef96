"""The benchmark compares like with like, and its command runs. Nothing here depends on a timing."""

import collections
import dataclasses
import gc
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pydecode
from benchmarks import (
    converted,
    engines,
    llama_cpp,
    llama_engine,
    logits,
    openvino_engine,
    report,
    samplers,
    timing,
    works,
)
from benchmarks.__main__ import main
from benchmarks.sections import SECTIONS, drafts, end_to_end, hidden, stages
from benchmarks.sections import engines as engines_table
from benchmarks.workloads import PENALTIES, SOFTMAX, TOP_P, WORKLOADS

BUILDERS = {"pydecode": samplers.build_pydecode, **samplers.PEERS}
DRAWS = 2000
ROW = logits.load("zipf", 200)[0] + np.float32(3)  # Both signs, for the repetition penalty.
# Short, but with every penalty large enough to show in a few thousand draws.
STRONG_PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 0.2, "presence_penalty": 0.6}
SHORT_HISTORY = np.argsort(-ROW)[[0, 0, 0, 0, 1, 3, 3, 20, 2]]

needs_llama_cpp = pytest.mark.skipif(not llama_cpp.locate(), reason="llama.cpp is not installed")


@pytest.fixture(params=BUILDERS)
def build(request):
    if request.param not in ("pydecode", *samplers.installed_peers()):
        pytest.skip(f"{request.param} is not installed")
    return BUILDERS[request.param]


@pytest.fixture
def restore_threads():
    torch = pytest.importorskip("torch")
    before = pydecode.get_num_threads(), torch.get_num_threads()
    yield
    pydecode.set_num_threads(before[0])
    torch.set_num_threads(before[1])


def stated_distribution(settings, history):
    """Work out in float64, and without any contender, what ``settings`` mean on ``ROW``."""
    values = ROW.astype(np.float64)
    counts = np.bincount(history, minlength=len(ROW))
    repetition = settings.get("repetition_penalty", 1)
    penalised = np.where(values < 0, values * repetition, values / repetition)
    penalised -= counts * settings.get("frequency_penalty", 0) + settings.get("presence_penalty", 0)
    values = np.where(counts > 0, penalised, values)
    order = np.argsort(-values)
    temperature = settings.get("temperature", 1)
    kept = order[: settings.get("top_k") if temperature else 1]
    p = np.exp(values[kept] / (temperature or 1))
    p /= p.sum()
    p *= (p.cumsum() - p < settings.get("top_p", 2)) & (p >= settings.get("min_p", 0) * p[0])
    return np.bincount(kept, p / p.sum(), minlength=len(ROW))


def fits(tokens, p):
    """Whether no token is impossible, and a chi-square statistic is within five sigma."""
    counts = np.bincount(tokens, minlength=len(p))
    seen, expected = counts[p > 0], len(tokens) * p[p > 0]
    chi_square = ((seen - expected) ** 2 / expected).sum()
    return not counts[p == 0].any() and chi_square <= len(seen) + 5 * np.sqrt(2 * len(seen))


def draw(build, settings, history):
    step = build(np.tile(ROW, (DRAWS, 1)), settings, np.tile(history, (DRAWS, 1)), 0)
    return np.asarray(step())


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
def test_every_contender_draws_from_the_stated_distribution(build, workload):
    history = logits.draw_history(ROW[None], min(workload.history, 48))[0]
    tokens = draw(build, workload.settings, history)
    assert fits(tokens, stated_distribution(workload.settings, history))


def test_every_contender_applies_each_of_the_three_penalties(build):
    settings = PENALTIES.settings | STRONG_PENALTIES
    tokens = draw(build, settings, SHORT_HISTORY)
    assert fits(tokens, stated_distribution(settings, SHORT_HISTORY))
    for left_out in STRONG_PENALTIES:
        others = {name: value for name, value in settings.items() if name != left_out}
        assert not fits(tokens, stated_distribution(others, SHORT_HISTORY))


@pytest.mark.parametrize("case", stages.CASES, ids=lambda case: case.name)
def test_every_contender_of_a_stage_draws_from_one_distribution(case):
    row = ROW * np.float32(1.5)  # Steep enough for every cutoff to remove something.
    values, history = np.tile(row, (DRAWS, 1)), np.empty((DRAWS, 0), np.int64)
    peers = stages.builders(case, tuple(samplers.installed_peers()))
    del peers["pydecode"]
    if not peers:
        pytest.skip("no peer with this stage is installed")
    sampler = pydecode.Sampler(**case.settings)
    step = sampler.step_with_logprobs(row, top=len(ROW), kind="processed")
    ours = np.bincount(step.top_tokens, np.exp(step.top_logprobs), len(ROW))
    for build in peers.values():
        assert fits(np.asarray(build(values, case.settings, history, 0)()), ours)
    assert not fits(pydecode.sample(values, seed=0), ours)


def test_the_text_that_dry_is_timed_on_has_repetitions_to_penalise():
    values = logits.load("zipf", 5000)
    text = stages.english(values, stages.DRY_HISTORY)
    assert text.shape == (logits.ROWS, 32_000)
    edited = pydecode.process(values, generated=text, dry_multiplier=stages.DRY_MULTIPLIER)
    assert (edited < values).any(axis=1).mean() > 0.25


def test_no_contender_overlooks_a_setting(build):
    with pytest.raises((TypeError, ValueError), match="top_q"):
        build(ROW[None], {"top_q": 0.5}, np.empty((1, 0), np.int64), 0)()


@pytest.mark.parametrize("batch", [1, logits.ROWS])
def test_every_pass_covers_all_rows_with_new_noise(build, batch):
    values = logits.load("zipf", 200)
    contender = samplers.contenders({"it": build}, values, SOFTMAX, batch)["it"]
    passes = set()
    for _ in range(3):
        contender.prepare()
        calls = contender.run()
        assert [len(tokens) for tokens in calls] == [batch] * contender.calls
        passes.add(tuple(int(token) for tokens in calls for token in tokens))
    assert [len(tokens) for tokens in passes] == [logits.ROWS] * 3


def test_every_timed_step_with_penalties_starts_from_the_same_1024_tokens(monkeypatch):
    made = []

    def remember(*args, create=pydecode.Sampler, **kwargs):
        made.append(create(*args, **kwargs))
        return made[-1]

    monkeypatch.setattr(pydecode, "Sampler", remember)
    values = logits.load("zipf", 200)
    contender = samplers.contenders(BUILDERS, values, PENALTIES, logits.ROWS)["pydecode"]
    for _ in range(2):
        contender.prepare()
        np.testing.assert_array_equal(made[-1].generated, logits.draw_history(values, 1024))
        contender.run()


@needs_llama_cpp
def test_a_llama_cpp_chain_shows_what_it_keeps():
    left = llama_cpp.Chain([("temp", 0.7), ("top_p", 0.9, 0), ("dist", 0)]).apply(ROW)
    expected = stated_distribution(TOP_P.settings, np.empty(0, np.int64))
    np.testing.assert_allclose(np.bincount(left["id"], left["p"], len(ROW)), expected, rtol=1e-5)


@needs_llama_cpp
def test_a_llama_cpp_chain_that_selects_nothing_is_an_error():
    with pytest.raises(ValueError, match="selected no token"):
        llama_cpp.bind([llama_cpp.Chain([("top_k", 5)])], ROW[None])()


def test_a_time_is_the_median_over_rounds_of_the_mean_call_without_its_setup():
    now = [0.0]
    # A warm-up, then rounds of an untimed pass and two timed ones. The second round is disturbed.
    milliseconds = iter([1, 1, 1, 7, 1, 2, 900, 1, 2, 4])

    def spend(amount):
        now[0] += amount / 1000

    contender = timing.Contender(lambda: spend(next(milliseconds)), 2, lambda: spend(3))
    assert timing.measure({"it": contender}, 3, lambda: now[0]) == {"it": pytest.approx(0.002)}
    assert gc.isenabled()


def test_a_missed_target_is_marked_and_listed():
    rows = [
        {"case": "near", "target": report.Target(2.5, 2.5)},
        {"case": "far", "target": report.Target(2.51, 2.5)},
    ]
    assert ["missed" in line for line in report.table(rows).splitlines()[2:]] == [False, True]
    assert report.summary(rows) == (
        "Targets met: 1 of 2. Missed:\n\n- far: target is 2.5x, measured 2.51x"
    )


@pytest.mark.usefixtures("restore_threads")
def test_the_command_prints_a_table_for_every_section(capsys, monkeypatch):
    monkeypatch.setattr(timing, "TURN_SECONDS", 0)
    main(["--vocab", "200", "--rounds", "1", "--cases", "zipf"])
    heading, *tables = capsys.readouterr().out.split("\n### ")
    without_zipf = {"end_to_end", "evaluation", "engines", "hidden", "drafts", "busy_core"}
    without_zipf |= {"hybrids", "device", "inspect", "rollouts", "conversations"}
    assert len(tables) == len(SECTIONS.keys() - without_zipf)
    assert all("| zipf, " in table and "gpt2" not in table for table in tables)
    assert tables[0].count("| zipf, ") == 2 * len(WORKLOADS)
    for peer, version in samplers.installed_peers().items():
        assert f"{peer}: {version}" in heading
        assert f"| {peer} " in tables[0]


@pytest.mark.usefixtures("restore_threads")
def test_whole_generations_do_equal_work_and_a_slow_one_misses_its_target(capsys, monkeypatch):
    from tests.hf.tiny import tiny_model

    model = tiny_model("llama", max_position_embeddings=512)
    for work in end_to_end.WORKS:
        stock, ours, *_ = (call() for call in end_to_end.contenders(model, work).values())
        assert ours.shape == stock.shape
        assert ours.shape[1] == work.prompt_length + work.new_tokens
        assert "do_sample" in work.arguments or ours.equal(stock)
    monkeypatch.setattr(end_to_end, "MODELS", {"tiny": lambda: model})
    main(["--rounds=1", "-s", "end_to_end", "-k", "batch 1,"])
    assert "| tiny, greedy, batch 1," in capsys.readouterr().out
    assert [report.AtLeast(ratio, 3).met for ratio in (2.99, 3)] == [False, True]


@pytest.fixture(scope="module")
def tiny_cases(tmp_path_factory):
    """Cut the cases of the engines table down, to tiny models with a token for each byte."""
    transformers = pytest.importorskip("transformers")
    import tokenizers

    from tests.hf.tiny import tiny_model

    names = [
        "<s>",
        "<pad>",
        "</s>",
        "<unk>",
        *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()),
    ]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({n: i for i, n in enumerate(names)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    special = dict(zip(["bos_token", "pad_token", "eos_token", "unk_token"], names, strict=False))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special)
    folder = tmp_path_factory.mktemp("models")
    for name in ("llama", "t5"):
        model = tiny_model(name, vocab_size=len(names), max_position_embeddings=2048)
        if name == "llama":  # Any token would end a row, in an engine that heeded the model's EOS.
            model.generation_config.eos_token_id = list(range(len(names)))
        model.save_pretrained(folder / name)
        tokenizer.pad_token = None if name == "llama" else "<pad>"  # as GPT-2 has none
        tokenizer.save_pretrained(folder / name)

    def cut(work):
        return dataclasses.replace(
            work,
            model=str(folder / ("t5" if work.kind == "translation" else "llama")),
            count=min(work.count, works.ROWS + 2 if work == works.RAGGED else 2),
            lengths=tuple(min(length, 48) for length in work.lengths),
            new_tokens=min(work.new_tokens, 16),
            threads=1,
        )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logits, "cache_folder", lambda: folder)
        yield {c.name: dataclasses.replace(c, work=cut(c.work)) for c in engines_table.CASES}
    engines._converted.cache_clear()  # ends CTranslate2's threads


@pytest.mark.usefixtures("restore_threads")
@pytest.mark.parametrize(
    ("name", "peer"),
    [
        (case.name, peer)
        for case in engines_table.CASES
        # These have no route of their own.
        if case.work not in (works.BFLOAT16, works.LARGER, works.LONG, works.SMALL_ROW)
        # The converters of OpenVINO and llama.cpp need a published model: see the next test.
        if "OpenVINO" not in case.peers
        for peer in case.peers
    ],
)
def test_every_engine_gives_our_answers(tiny_cases, name, peer):
    work = tiny_cases[name].work
    if lack := engines.lacking(peer, work):
        pytest.skip(lack)
    ours, theirs = (engines.ENGINES[engine](work)() for engine in ("pydecode", peer))
    assert engines_table.agreement(work, ours, theirs) == 1


@pytest.mark.models
@pytest.mark.usefixtures("restore_threads")
@pytest.mark.parametrize("peer", ["OpenVINO", "llama.cpp"])
def test_an_engine_with_16_bit_weights_gives_nearly_all_of_our_answers(peer):
    work = dataclasses.replace(works.RAGGED, count=works.ROWS + 4, lengths=(4, 8), new_tokens=6)
    if lack := engines.lacking(peer, work):
        pytest.skip(lack)
    ours, theirs = (engines.ENGINES[engine](work)() for engine in ("pydecode", peer))
    assert engines_table.agreement(work, ours, theirs) >= 0.75


class CountingContext:
    """Stands in for llama.cpp. A sequence's next token is the sum of those in its KV cache."""

    sequences = 2

    def __init__(self):
        self.kv_cache = collections.defaultdict(list)
        self.batches = []

    def step(self, running):
        batch = {key: sequence.tokens[sequence.cached :] for key, sequence in running.items()}
        self.batches.append(list(batch.items()))
        for key, tokens in batch.items():
            self.kv_cache[key] += tokens
        return [sum(self.kv_cache[key]) for key in batch]

    def drop(self, sequence_id):
        del self.kv_cache[sequence_id]


def test_llama_cpp_gets_the_longest_rows_first_and_a_new_prompt_as_soon_as_a_row_ends():
    context = CountingContext()
    answers = llama_engine.generate(context, [[5, 6], [1, 2], [10]], limits=[1, 3, 2])
    assert answers == [[11], [3, 6, 12], [10, 20]]
    assert context.batches == [
        [(0, [1, 2]), (1, [10])],
        [(0, [3]), (1, [10])],
        [(0, [6]), (1, [5, 6])],
    ]
    assert not context.kv_cache


def test_the_peers_use_bfloat16_only_where_the_cpu_has_it():
    assert llama_engine.weight_type(["AVX2", "AVX512", "AVX512_BF16"]) == "bf16"
    assert llama_engine.weight_type(["AVX2", "F16C"]) == "f16"
    for capabilities, expected in (["BF16", "FP32"], ("bf16", "bf16")), (["FP32"], ("f32", "f16")):
        settings = openvino_engine.properties(capabilities, threads=2)
        assert (settings["INFERENCE_PRECISION_HINT"], settings["KV_CACHE_PRECISION"]) == expected


def test_a_goal_is_judged_against_the_fastest_rival_and_only_if_all_of_them_ran():
    goal = engines_table.Goal(1.25, "slow", "fast")
    assert engines_table.verdict(goal, {"pydecode": 2, "slow": 4, "fast": 2.2, "other": 1}) == {
        "speed-up": "1.10x fast",
        "target": report.AtLeast(1.1, 1.25),
    }
    without_fast = engines_table.verdict(goal, {"pydecode": 2, "slow": 4})
    assert without_fast == {"speed-up": "2.00x slow", "target": ""}
    assert engines_table.verdict(goal, {"pydecode": 2}) == {"speed-up": "", "target": ""}


def test_a_model_is_converted_once_a_version_and_a_failure_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(logits, "cache_folder", lambda: tmp_path)

    def fail(path):
        path.write_text("half")
        converted.run_converter(sys.executable, "-c", "raise SystemExit('out of ' + 'memory')")

    with pytest.raises(OSError, match="out of memory"):
        converted.cached("org/model", "peer", "1", fail)
    assert not list(tmp_path.iterdir())
    path = converted.cached("org/model", "peer", "1", lambda path: path.write_text("whole"))
    assert converted.cached("org/model", "peer", "1", fail).read_text() == "whole"
    assert converted.cached("org/model", "peer", "2", lambda path: path.touch()) != path


@pytest.mark.usefixtures("restore_threads")
def test_a_case_runs_without_openvino_and_llama_cpp_and_has_a_row_for_each_goal(
    tiny_cases, capsys, monkeypatch
):
    monkeypatch.setattr(engines_table, "CASES", tiny_cases.values())
    monkeypatch.setattr(engines_table, "_process", ThreadPoolExecutor)
    monkeypatch.setitem(sys.modules, "openvino_genai", None)
    monkeypatch.delenv(llama_cpp.LIBRARY_VARIABLE, raising=False)
    main(["-s", "engines", "-k", "in bfloat16, long prompt", "--rounds=1"])
    out, err = capsys.readouterr()
    assert out.count("| needs openvino-genai | needs PYDECODE_LIBLLAMA |") == 2
    assert re.search(r"long prompt, against stock .*x stock \| 1\.2x ", out)
    assert re.search(r"Targets met: \d of 1\.", out)
    assert err.count("pydecode, turn") == 1


def test_llama_cpp_is_no_engine_without_its_source_tree(tmp_path, monkeypatch):
    monkeypatch.setenv(llama_cpp.LIBRARY_VARIABLE, str(tmp_path / "build/bin/libllama.so"))
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    assert llama_engine.lacking() == "needs libllama in its source tree"
    (tmp_path / llama_engine.CONVERTER).touch()
    assert llama_engine.lacking() == "needs sentencepiece"


@pytest.mark.usefixtures("restore_threads")
def test_the_tables_of_drafts_and_hidden_states_judge_their_cases(tiny_cases, capsys, monkeypatch):
    import torch

    model = tiny_cases["one row"].work.model
    cases = [dataclasses.replace(case, model=model) for case in drafts.CASES[:2]]
    monkeypatch.setattr(drafts, "CASES", cases)
    monkeypatch.setattr(drafts, "NEW_TOKENS", 5)
    monkeypatch.setattr(hidden, "_layer", lambda: (torch.randn(300, 8), torch.randn(40, 8)))
    monkeypatch.setattr(timing, "TURN_SECONDS", 0)
    main(["--rounds=1", "-s", "hidden", "drafts"])
    assert re.search(r"Targets met: \d+ of 10", capsys.readouterr().out)


def test_ragged_rows_have_the_stated_lengths_and_share_only_the_prefix(tiny_cases):
    limits = works.limits(works.RAGGED)
    assert (len(limits), min(limits), np.median(limits), max(limits)) == (64, 4, 24, 128)
    prompts = works.prompts(dataclasses.replace(tiny_cases["few-shot"].work, count=64))
    assert all(16 <= len(ids) - 256 <= 48 for ids in prompts)
    assert [len({tuple(ids[:end]) for ids in prompts}) for end in (256, 256 + 16)] == [1, 64]
    contexts = collections.Counter(context for context, _ in works.choices(works.CHOICES))
    assert list(contexts.values()) == [4] * works.CHOICES.count
    assert {context.count("Question: ") for context in contexts} == {6}


def test_other_tokens_lower_the_agreement_and_fewer_tokens_are_an_error():
    work = works.Work(kind="batch", count=2, new_tokens=2)
    assert engines_table.agreement(work, [[1, 2], [3, 4]], [[1, 2], [3, 5]]) == 0.5
    with pytest.raises(RuntimeError, match="unequal work"):
        engines_table.agreement(work, [[1, 2], [3]], [[1, 2], [3]])
    assert engines_table.agreement(works.CHOICES, [-1.0, -2.0], [-1.001, -2.1]) == 0.5


@pytest.mark.usefixtures("restore_threads")
def test_the_engines_table_tells_of_a_missing_peer_and_of_turns_not_taken(
    tiny_cases, capsys, monkeypatch
):
    monkeypatch.setattr(engines_table, "CASES", tiny_cases.values())
    monkeypatch.setattr(engines_table, "TURN_BUDGET", 0)
    monkeypatch.setattr(engines_table, "_process", ThreadPoolExecutor)  # quicker to start
    monkeypatch.setitem(sys.modules, "ctranslate2", None)
    main(["-s", "engines", "-k", "beams"])
    out, err = capsys.readouterr()
    assert "| needs ctranslate2 |" in out
    assert "(100%), 1 of 3 turns |" in out
    assert (err.count("pydecode, turn"), err.count("stock, turn")) == (3, 1)
    main(["-s", "engines", "-k", "beams", "--all-turns"])
    assert capsys.readouterr().err.count("stock, turn") == 3
    main(["-s", "engines", "-k", "ragged, bfloat16", "--rounds=1"])
    assert "x our float32 | 1x " in capsys.readouterr().out


@pytest.mark.usefixtures("restore_threads")
def test_the_command_narrows_to_one_case_without_peers(capsys):
    quick = ["--no-peers", "--cpu-time", "--vocab=200", "--rounds=1"]
    main([*quick, "-s", "sampling", "-k", "flat, batch 1", "top_k"])
    header, _, *rows = (line for line in capsys.readouterr().out.splitlines() if "|" in line)
    assert [row.split("|")[1].strip() for row in rows] == ["flat, batch 1, 0.7, top_k 50"]
    assert not any(peer in header for peer in samplers.PEERS)


@pytest.mark.usefixtures("restore_threads")
def test_a_filter_that_matches_nothing_is_an_error():
    with pytest.raises(SystemExit, match="No case"):
        main(["--no-peers", "-k", "no such case"])
