"""examples/rollouts.py in TRL's own GRPOTrainer."""

import itertools
import runpy
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
trl = pytest.importorskip("trl")
peft = pytest.importorskip("peft")
datasets = pytest.importorskip("datasets", exc_type=ImportError)  # as beside an old transformers
try:
    GRPOTrainer = trl.GRPOTrainer
except RuntimeError:  # which is how TRL reports a failed import
    pytest.skip("TRL does not import with this transformers", allow_module_level=True)

from pydecode import hf  # noqa: E402
from tests.hf import vocabularies  # noqa: E402
from tests.hf.text.models import random_model  # noqa: E402
from tests.hf.trainers import own_accelerate_state, require_kernels, unwrapped_logits  # noqa: E402

EXAMPLES = Path(__file__).parents[2] / "examples"
TEMPLATE = (
    "{% for message in messages %}<turn>{{ message.role }}:{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant:{% endif %}"
)
FEEDBACK = "<turn>user:again</s><turn>assistant:"
TEMPERATURE = 0.7
LIMIT = 70


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return runpy.run_path(str(EXAMPLES / "rollouts.py"))


@pytest.fixture
def tokenizer():
    tokenizer = vocabularies.byte_level()
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def logprob_errors(model, output):
    """Return how far the logprob of each sampled token is from the model's own, as it is now."""
    errors = []
    names = "prompt_ids", "completion_ids", "logprobs", "env_mask"
    for prompt, ids, logprobs, mask in zip(*map(output.get, names), strict=True):
        logits = unwrapped_logits(model, [prompt + ids])[0, len(prompt) - 1 : -1]
        expected = (logits.double() / TEMPERATURE).log_softmax(-1)[range(len(ids)), ids]
        errors += (expected - torch.tensor(logprobs)).abs()[torch.tensor(mask) == 1].tolist()
    return errors


@pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")
@pytest.mark.filterwarnings("error::pydecode.SlowRunnerWarning")
@pytest.mark.parametrize("adapter", [None, peft.LoraConfig(task_type="CAUSAL_LM")], ids=type)
def test_the_trainer_learns_from_the_sampled_ids_with_the_current_logprobs(
    adapter, example, tokenizer, tmp_path, monkeypatch
):
    require_kernels(monkeypatch)
    # With so many EOS ids, a random model ends its turns. Its own top-k must not act.
    eos_ids = [tokenizer.eos_token_id, *range(10, 50)]
    model = random_model(tokenizer, eos_token_id=eos_ids, top_k=3, do_sample=True)
    rounds, trained_on, engines = [], [], []
    close = hf.Engine.__exit__
    monkeypatch.setattr(
        hf.Engine, "__exit__", lambda *args: engines.append(args[0]) or close(*args)
    )

    def rollout_func(prompts, trainer):
        output = example["rollout_func"](prompts, trainer, environment=lambda reply: "again")
        assert max(logprob_errors(model, output)) < 1e-3
        if rounds:  # the update is large enough to tell the old weights from the new
            assert max(logprob_errors(model, rounds[-1])) > 0.1
        rounds.append(output)
        return output

    def reward(completion_ids, reply, **_):
        assert reply == rounds[-1]["reply"]
        return [float(sum(ids)) for ids in completion_ids]

    class Trainer(GRPOTrainer):
        def compute_loss(self, model, inputs, **options):
            in_loss = (inputs["completion_mask"] * inputs["tool_mask"]).bool()
            rows = zip(inputs["completion_ids"], in_loss, strict=True)
            trained_on.append(sorted(ids[mask].tolist() for ids, mask in rows))
            return super().compute_loss(model, inputs, **options)

    prompts = datasets.Dataset.from_dict({"prompt": [[{"role": "user", "content": "Hello"}]]})
    options = {"max_completion_length": LIMIT, "temperature": TEMPERATURE, "learning_rate": 0.05}
    with own_accelerate_state():
        config = trl.GRPOConfig(
            str(tmp_path), use_cpu=True, max_steps=2, save_strategy="no", **options
        )
        parts = {"processing_class": tokenizer, "peft_config": adapter}
        Trainer(model, reward, config, prompts, rollout_func=rollout_func, **parts).train()

    assert len(rounds) == 2
    for output, in_loss, engine in zip(rounds, trained_on, engines, strict=True):
        rows = list(zip(output["completion_ids"], output["env_mask"], strict=True))
        assert in_loss == sorted(list(itertools.compress(ids, mask)) for ids, mask in rows)
        assert len(set(map(tuple, in_loss))) == len(rows) == config.num_generations
        assert max(len(ids) for ids, _ in rows) <= LIMIT
        assert sum(0 in mask for _, mask in rows) > len(rows) / 2
        # Text would not have kept these ids.
        retokenised = [tokenizer.encode(tokenizer.decode(ids))[1:] for ids, _ in rows]
        assert retokenised != output["completion_ids"]
        # No turn read the ones before it again.
        assert engine.tokens_read <= len(output["prompt_ids"][0]) + sum(len(ids) for ids, _ in rows)
        for ids, mask in rows:
            masked = [token for token, is_sampled in zip(ids, mask, strict=True) if not is_sampled]
            assert (
                tokenizer.decode(masked).replace("</s>" + FEEDBACK, "").replace(FEEDBACK, "") == ""
            )


def test_a_turn_is_closed_once(example, tokenizer):
    class Trainer:
        processing_class = tokenizer
        chat_template_kwargs = {}  # noqa: RUF012

    def after(last_token):
        return tokenizer.decode(example["feedback_ids"](Trainer, "again", last_token))

    assert after(tokenizer.eos_token_id) == FEEDBACK
    assert after(10) == "</s>" + FEEDBACK


def test_the_reward_reads_the_models_last_turn(example):
    replies = ["The answer is 12.", "calc(3 * 4)", "The answer is -12.", ""]
    assert example["is_right"](reply=replies, answer=["3 * 4 = 12"] * 4) == [1, 0, 0, 0]
