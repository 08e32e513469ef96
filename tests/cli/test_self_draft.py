"""The commands turn the self-draft on where it pays, and say so."""

import json
import re
import shutil

import pytest

from pydecode import cli
from pydecode._inputs import resources

pytest.importorskip("transformers")

from pydecode.hf._model import auto_draft, weight_sizes
from pydecode.hf._model.architecture import Architecture
from pydecode.hf._model.route import Route
from tests.hf import tiny, vocabularies
from tests.hf.model.test_shortcuts import wide

NOTICE = re.compile(r"^draft: self \(.* MiB.*--draft none turns it off\)\n", re.MULTILINE)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Save a model whose bits are the same in any batch, and one that leaves sums to torch."""
    root, tokenizer = tmp_path_factory.mktemp("models"), vocabularies.byte_level()
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 128}
    models = {"llama": wide(**sizes), "mixtral": tiny.tiny_model("mixtral", **sizes)}
    for name, model in models.items():
        model.save_pretrained(root / name)
        tokenizer.save_pretrained(root / name)
    return root


@pytest.fixture(params=["generate", "run"])
def command(request, folders, tmp_path, capsys, monkeypatch, simulated):
    """Give a function that runs a command, and returns its text and what it wrote to stderr."""
    monkeypatch.setattr(weight_sizes, "_STEP_OVERHEAD_BYTES", 0)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "prompts.txt").write_text("Hello\n")

    def run(*flags, model="llama"):
        flags = "--model", str(folders / model), "--seed", "0", *flags
        flags = "--max-new-tokens", "60", "--min-new-tokens", "60", *flags
        capsys.readouterr()
        if request.param == "generate":
            assert cli.main(["generate", "--prompt", "Hello", *flags]) == 0
            return capsys.readouterr()
        assert cli.main(["run", "prompts.txt", "--output", "out", *flags]) == 0
        record = json.loads((tmp_path / "out").read_text())
        assert "draft" not in json.loads((tmp_path / "out.run.json").read_text())
        for name in ("out", "out.run.json"):
            (tmp_path / name).unlink()
        return record["text"], capsys.readouterr().err

    return run


def test_it_is_on_by_itself_and_says_so_once(command, simulated):
    expected, errors = command("--draft", "none")
    assert not NOTICE.search(errors)
    assert not simulated.copies

    text, errors = command()
    assert text == expected
    assert len(NOTICE.findall(errors)) == simulated.copies == 1
    assert simulated.accepted


def test_asked_for_it_needs_no_notice(command, simulated):
    assert not NOTICE.search(command("--draft", "self")[1])
    assert simulated.accepted


@pytest.mark.parametrize("cause", ["beams", "torch", "other bits", "memory", "small model"])
def test_it_stays_off_in_silence(command, monkeypatch, simulated, cause):
    flags = {"beams": ["--num-beams", "2"], "torch": ["--runner", "torch"]}.get(cause, [])
    if cause == "memory":  # as for one of very many workers on a node
        monkeypatch.setattr(resources, "_memory_share", 200_000 / resources.usable_memory())
    if cause == "small model":
        monkeypatch.setattr(weight_sizes, "_STEP_OVERHEAD_BYTES", 10**6)
    _, errors = command(*flags, model="mixtral" if cause == "other bits" else "llama")
    assert not re.search("draft:|warning", errors)
    assert not simulated.copies


@pytest.mark.parametrize("name", ["self", "none"])
def test_a_draft_model_in_a_folder_of_such_a_name_is_given_by_its_path(
    command, folders, free_drafts, name
):
    shutil.copytree(folders / "llama", name)
    command("--draft", f"./{name}")
    assert free_drafts.accepted
    assert not free_drafts.copies


def test_a_sweep_in_which_some_configs_have_beams_gets_no_warning(
    folders, tmp_path, capsys, monkeypatch, simulated
):
    monkeypatch.setattr(weight_sizes, "_STEP_OVERHEAD_BYTES", 0)
    (tmp_path / "prompts.txt").write_text("Hello\n")
    files = [str(tmp_path / "prompts.txt"), "--output", str(tmp_path / "out")]
    flags = ["--model", str(folders / "llama"), "--sweep", "num_beams=1,2"]
    assert cli.main(["run", *files, *flags, "--max-new-tokens", "5"]) == 0
    errors = capsys.readouterr().err
    assert NOTICE.search(errors)
    assert "warning" not in errors


def test_a_fused_model_whose_output_layer_is_torchs_gets_none(monkeypatch):
    monkeypatch.setattr(weight_sizes, "_STEP_OVERHEAD_BYTES", 0)
    model = wide(vocab_size=20, tie_word_embeddings=False)
    assert auto_draft.self_draft_notice(Route(Architecture(model)), most_steps=500)
    model.lm_head.weight.data = model.lm_head.weight.data.T.contiguous().T
    route = Route(Architecture(model))
    assert route.arithmetic.fuses
    assert auto_draft.self_draft_notice(route, most_steps=500) is None


def test_a_short_text_gets_no_notice(folders, capsys, monkeypatch):
    monkeypatch.setattr(weight_sizes, "_STEP_OVERHEAD_BYTES", 0)
    flags = ["--model", str(folders / "llama"), "--prompt", "Hello", "--max-new-tokens", "4"]
    assert cli.main(["generate", *flags]) == 0
    assert not NOTICE.search(capsys.readouterr().err)
