"""The tables on published shapes compare like with like. Nothing here depends on a timing."""

import dataclasses
import itertools

import pytest

from benchmarks import engines, on_model, shapes, works
from benchmarks.__main__ import main
from benchmarks.sections import device, hybrids
from benchmarks.timing import on_threads

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

TINY = {
    "vocab_size": 300,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,
}
RAGGED = works.Work(kind="ragged", count=3, lengths=(3, 9), new_tokens=16)


def skip_if_lacking(shape):
    if lack := shapes.lacking(shape):
        pytest.skip(lack)


def shrink(monkeypatch, name, layers, **sizes):
    """Give a shape tiny sizes, and keep its other settings."""
    skip_if_lacking(name)
    shape = shapes.SHAPES[name]
    tiny = shapes.Shape(shape.model_type, layers, lambda n: shape.settings(n) | TINY | sizes)
    monkeypatch.setitem(shapes.SHAPES, name, tiny)


def printed_rows(out):
    lines = [line for line in out.splitlines() if line.startswith("|")]
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(header, row, strict=True)) for row in rows]


@pytest.mark.parametrize(
    ("shape", "billions"),
    [
        ("SmolLM2-360M", 0.362),
        ("Qwen3.5-0.8B", 0.752),
        ("Gemma 4 E2B", 4.63),
        ("LFM2-350M", 0.354),
        ("Falcon-Mamba-7B", 7.27),
        ("Qwen3-30B-A3B", 30.5),
        ("Mamba2-130M", 0.129),
    ],
)
def test_a_shape_has_as_many_parameters_as_the_docs_say(shape, billions):
    skip_if_lacking(shape)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(shapes.config(shape))
    assert float(f"{model.num_parameters() / 1e9:.3g}") == billions


@pytest.mark.parametrize(
    ("shape", "sizes"),
    [
        ("SmolLM2-360M", {}),
        ("Gemma 4 E2B", {"vocab_size_per_layer_input": 300, "hidden_size_per_layer_input": 8}),
        ("Qwen3.5-0.8B", {"linear_key_head_dim": 8, "linear_value_head_dim": 8}),
    ],
)
def test_a_built_model_has_every_tensor_set_and_no_two_embeddings_alike(monkeypatch, shape, sizes):
    shrink(monkeypatch, shape, 7, **sizes)
    monkeypatch.setattr(shapes, "LARGE", 2000)
    monkeypatch.setattr(shapes, "NOISE_LENGTH", 4999)
    to_empty = torch.nn.Module.to_empty

    def to_nan(model, *, device):
        to_empty(model, device=device)
        for tensor in itertools.chain(model.parameters(), model.buffers()):
            tensor.data.fill_(torch.nan)

    monkeypatch.setattr(torch.nn.Module, "to_empty", to_nan)
    model = shapes.build(shape)
    assert all(weight.isfinite().all() for weight in model.parameters())
    assert model.lm_head.weight is model.get_input_embeddings().weight
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding):
            assert len(module.weight.unique(dim=0)) == TINY["vocab_size"]
    ordinary = transformers.AutoModelForCausalLM.from_config(shapes.config(shape))
    torch.testing.assert_close(dict(model.named_buffers()), dict(ordinary.named_buffers()))


def test_the_ragged_batch_has_the_stated_amount_of_work():
    prompts, limits = works.random_prompts(hybrids.RAGGED, 300), works.limits(hybrids.RAGGED)
    assert len(prompts) == 24
    assert (sum(map(len, prompts)), sum(limits), max(limits)) == (753, 774, 122)


def test_the_hybrids_table_compares_tokens_and_tells_of_turns_not_taken(monkeypatch, capsys):
    shrink(monkeypatch, "LFM2-350M", 16)
    monkeypatch.setattr(hybrids, "CASES", [hybrids.Case("LFM2-350M", RAGGED, 2.5, layers=3)])
    monkeypatch.setattr(hybrids, "TURN_BUDGET", 0)
    monkeypatch.setattr("os.cpu_count", lambda: 1)
    with on_threads(1):  # which puts back what `main` changes
        main(["-s", "hybrids"])
        [row] = printed_rows(capsys.readouterr().out)
        main(["-s", "hybrids", "--all-turns", "--rounds=2"])
    assert row["case"] == "LFM2-350M, 3 of 16 layers, ragged, float32"
    assert row["stock"].endswith("(100%), 1 of 3 turns")
    assert row["target"].startswith("2.5x")
    assert capsys.readouterr().err.count("stock, turn") == 2


@pytest.fixture
def tiny_device_table(monkeypatch):
    shrink(monkeypatch, "SmolLM2-360M", 2)
    shrink(monkeypatch, "LFM2-350M", 3)
    monkeypatch.setattr(device, "DTYPE", "float32")  # in which the tokens must agree
    monkeypatch.setattr(device, "WARM_UP_TURNS", 1)
    monkeypatch.setattr(device, "CASES", [device.Case("ragged", RAGGED)])


@pytest.mark.usefixtures("tiny_device_table")
def test_every_engine_of_the_device_table_gives_our_tokens(capsys):
    main(["--device", "cpu", "--rounds=1", "-k", "SmolLM2"])
    out = capsys.readouterr().out
    assert "- Device: cpu\n" in out
    [row] = printed_rows(out)
    for peer in device.PEERS:
        assert row[peer].endswith(engines.lacking(peer, RAGGED) or "(100%)")


@pytest.mark.usefixtures("tiny_device_table")
def test_a_peer_that_refuses_a_model_has_its_reason_in_its_cell(capsys):
    if lack := engines.lacking("continuous batching", RAGGED):
        pytest.skip(lack)
    main(["--device", "cpu", "--rounds=1", "-k", "LFM2"])
    [row] = printed_rows(capsys.readouterr().out)
    assert row["continuous batching"] == "ValueError: Invalid layer type: conv"
    assert row["stock"].endswith("(100%)")


@pytest.mark.usefixtures("tiny_device_table")
def test_a_step_is_what_one_more_token_adds_to_a_run(monkeypatch, capsys):
    def two_seconds_and_3_ms_a_token(run, device, label):
        answers = run()
        return 2 + 0.003 * len(answers[0]), answers

    work = dataclasses.replace(works.ONE_ROW, new_tokens=5)
    monkeypatch.setattr(device, "CASES", [device.Case("step", work, per_step=True)])
    monkeypatch.setattr(on_model, "time_turn", two_seconds_and_3_ms_a_token)
    main(["--device", "cpu", "--rounds=1", "--no-peers", "-k", "SmolLM2"])
    [row] = printed_rows(capsys.readouterr().out)
    assert row["pydecode"] == "3.00 ms"


def test_a_turn_on_a_gpu_counts_its_own_queued_work_and_no_other(monkeypatch):
    gpu = {"now": 0, "queued": 100}

    def synchronize():
        gpu.update(now=gpu["now"] + gpu["queued"], queued=0)

    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    seconds, _ = on_model.time_turn(
        lambda: gpu.update(queued=7), torch.device("cuda"), "turn", clock=lambda: gpu["now"]
    )
    assert seconds == 7


@pytest.mark.parametrize(
    ("name", "reason"), [("cuda", "finds no such GPU"), ("gpu", "knows no such device")]
)
def test_without_the_gpu_the_command_says_so_and_fails(monkeypatch, capsys, name, reason):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match=f"Cannot run on {name}: .*{reason}"):
        main(["--device", name])
    assert not capsys.readouterr().out


@pytest.mark.parametrize("arguments", [["--device=cpu", "-s", "hybrids"], ["-s", "device"]])
def test_a_table_never_runs_elsewhere_than_it_was_asked_to(capsys, arguments):
    with pytest.raises(SystemExit):
        main(arguments)
    assert "error: " in capsys.readouterr().err
