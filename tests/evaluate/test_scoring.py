"""score gives the logprobs of the model's own forward, on one unpadded text at a time."""

import copy
import functools

import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")

import torch
import transformers
from tokenizers.processors import TemplateProcessing

from pydecode import hf
from pydecode.evaluate import score
from pydecode.hf._model import packed, row_scorer, split_model
from tests.hf import vocabularies
from tests.hf.tiny import tiny_model

TOKENIZER = vocabularies.byte_level()
VOCAB = len(TOKENIZER)
PROMPTS = ["Hello", "", "Hello world, the cat", "é😀", "Hello", "a b"]
SHORT = [" world", "Hello the cat", "!", " the 😀", " cat", "c"]
# Enough tokens for head_logprobs.
LONG = [text + " jumps over a lazy dog, twice" for text in SHORT]

PLAIN = {
    "gpt2": {},
    "llama": {"pad_token_id": -1},
    "phi": {},  # its head has a bias
    "opt": {"word_embed_proj_dim": 16},
    "mamba": {},
    "phi3": {
        "original_max_position_embeddings": 8,
        "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4},
    },
}
RESCALED = {
    "cohere": {"logit_scale": 0.25},
    "granite": {"logits_scaling": 3.0},
    "gemma2": {"final_logit_softcapping": 30.0},
}


@functools.cache
def model_of(kind):
    return tiny_model(kind, vocab_size=VOCAB, **(PLAIN | RESCALED).get(kind, {}))


@pytest.fixture
def tiled(monkeypatch):
    """List the number of tokens in each call of head_logprobs."""
    calls, real = [], split_model.head_logprobs

    def record(hidden, *args, **options):
        calls.append(len(hidden))
        return real(hidden, *args, **options)

    monkeypatch.setattr(split_model, "head_logprobs", record)
    return calls


def assert_own_scores(model, prompts, continuations, scores, tolerance=1e-4):
    for prompt, text, found in zip(prompts, continuations, scores, strict=True):
        with torch.no_grad():
            if model.config.is_encoder_decoder:
                ids = TOKENIZER.encode(text)
                labels = torch.tensor([ids])
                logits = model(torch.tensor([TOKENIZER.encode(prompt)]), labels=labels).logits
            else:
                ids = TOKENIZER.encode(prompt + text)
                logits = model(input_ids=torch.tensor([ids[:-1]]), use_cache=False).logits
        assert TOKENIZER.decode(found.tokens) == text
        assert found.tokens == ids[-len(found.tokens) :]
        rows = logits[0, -len(found.tokens) :].double().log_softmax(-1)
        expected = rows[range(len(rows)), found.tokens]
        assert found.logprobs == pytest.approx(expected.tolist(), abs=tolerance)
        assert found.logprob == pytest.approx(sum(found.logprobs))
        assert found.is_greedy == (rows.argmax(-1).tolist() == found.tokens)


@pytest.mark.parametrize("continuations", [SHORT, LONG], ids=["short", "long"])
@pytest.mark.parametrize("kind", [*PLAIN, *RESCALED, "t5", "bart"])
def test_scores_equal_those_from_the_models_own_forward(kind, continuations, tiled):
    model = model_of(kind)
    for runner in ("auto", "torch", "plain"):
        tiled.clear()
        scores = score(model, TOKENIZER, PROMPTS, continuations, runner=runner)
        assert_own_scores(model, PROMPTS, continuations, scores)
    # Past its switch LongRoPE is not padded, which leaves its batches small.
    assert bool(tiled) == (continuations is LONG and kind in PLAIN.keys() - {"phi3"})


def test_a_soft_cap_that_barely_moves_the_logits_still_fails_the_probe(tiled):
    model = tiny_model("gemma2", vocab_size=VOCAB, initializer_range=0.002)
    score(model, TOKENIZER, PROMPTS, LONG, runner="plain")
    assert tiled == []
    model.config.final_logit_softcapping = None
    score(model, TOKENIZER, PROMPTS, LONG, runner="plain")
    assert tiled != []


def test_a_hook_on_the_head_is_obeyed():
    model = copy.deepcopy(model_of("gpt2"))
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits / 2)
    assert_own_scores(model, PROMPTS, LONG, score(model, TOKENIZER, PROMPTS, LONG))


def test_a_bfloat16_model_is_scored_on_its_own_rounded_logits(tiled):
    model = tiny_model("gpt2", vocab_size=VOCAB, max_position_embeddings=256).bfloat16()
    texts = ["xy z" * 40]
    assert_own_scores(model, [""], texts, score(model, TOKENIZER, "", texts, runner="plain"))
    assert tiled == []
    # The packed runner rounds at other places, so its logits are those that it generates from.
    [found] = score(model, TOKENIZER, "", texts)
    ids = TOKENIZER.encode(texts[0])
    logits = hf.Model(model).start([ids[:end] for end in range(1, len(ids))])
    expected = logits.double().log_softmax(-1)[range(len(logits)), ids[1:]]
    assert logits.dtype == torch.bfloat16
    assert found.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("method", ["lora", "lora on the head", "prompt tuning"])
def test_adapters_count(method):
    peft = pytest.importorskip("peft")
    if method == "prompt tuning":
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    else:
        target = "q_proj" if method == "lora" else "lm_head"
        config = peft.LoraConfig(
            task_type="CAUSAL_LM", target_modules=[target], init_lora_weights=False
        )
    model = peft.get_peft_model(copy.deepcopy(model_of("llama")), config).eval()
    assert_own_scores(model, PROMPTS, LONG, score(model, TOKENIZER, PROMPTS, LONG))


@pytest.mark.parametrize("runner", ["packed", "plain"])
@pytest.mark.parametrize("kind", ["llama", "cohere"])
def test_small_batches_and_a_low_memory_limit_change_no_score(kind, runner, monkeypatch):
    model = model_of(kind)
    scored = functools.partial(score, model, TOKENIZER, PROMPTS, runner=runner)
    assert_own_scores(model, PROMPTS, LONG, scored(LONG, batch_size=4))
    for module in (packed, row_scorer, split_model):
        monkeypatch.setattr(module, "LOGITS_AT_ONCE", 3 * VOCAB)
    assert_own_scores(model, PROMPTS, SHORT, scored(SHORT))


@pytest.mark.parametrize("kind", ["llama", "mamba", "t5"])
def test_lists_of_choices_give_lists_of_scores(kind):
    model, prompts = model_of(kind), ["Hello", "a b", "Hello world", "é"]
    choices = [[" world", " wor", " cat"], [], ("!", ""), "c"]
    first, none, second, single = score(model, TOKENIZER, prompts, choices)
    texts = [" world", " wor", " cat", "!", "c"]
    asked = ["Hello"] * 3 + ["Hello world", "é"]
    assert_own_scores(model, asked, texts, [*first, second[0], single])
    assert (none, second[1].logprobs) == ([], [])


@pytest.mark.parametrize("kind", ["llama", "mamba"])
def test_token_ids_are_scored_as_they_are(kind):
    model, prompt, text = model_of(kind), TOKENIZER.encode("Hello"), " the cat"
    [expected] = score(model, TOKENIZER, "Hello", text)
    ids, scored = expected.tokens, functools.partial(score, model, TOKENIZER)
    padded = torch.tensor([[-1, *prompt]])
    found = [*scored(prompt, ids), *scored(padded, torch.tensor([ids])), *scored("Hello", [ids])]
    found += [*scored([prompt], text), *scored([prompt], [[ids, [7]]])[0][:1]]
    assert_own_scores(model, ["Hello"] * 5, [text] * 5, found)
    assert scored([prompt], [[]])[0].logprobs == []
    assert scored([prompt, []], ids)[1] == scored(["Hello", ""], ids)[1]
    if kind == "llama":  # which is packed, and so has the same bits in any batch
        assert scored([prompt, []], ids)[1] == scored("", ids)[0]


def test_a_decoders_ids_follow_its_start_token_alone():
    model, prompt, labels = model_of("t5"), [4, 5, 6], [7, 8]
    [found] = score(model, TOKENIZER, prompt, labels)
    loss = model(torch.tensor([prompt]), labels=torch.tensor([labels])).loss.item()
    assert found.logprob == pytest.approx(-2 * loss, abs=1e-4)


@pytest.mark.parametrize("runner", ["packed", "plain"])
@pytest.mark.parametrize("continuations", [SHORT, LONG], ids=["short", "long"])
def test_a_temperature_divides_the_logits(continuations, runner):
    model, cooled = model_of("llama"), copy.deepcopy(model_of("llama"))
    cooled.lm_head.weight = torch.nn.Parameter(cooled.lm_head.weight / 0.5)
    found = score(model, TOKENIZER, PROMPTS, continuations, temperature=0.5, runner=runner)
    assert_own_scores(cooled, PROMPTS, continuations, found)


def test_is_greedy_is_exact_on_the_tiled_route(tiled):
    """Cover sure tokens, unsure best ones, and a miss that is not the text's least likely token."""
    generator = torch.Generator().manual_seed(0)
    head = torch.nn.Linear(8, 50).requires_grad_(False)
    head.weight.normal_(generator=generator)
    head.bias.zero_()
    hidden = torch.randn(200, 10, 8, generator=generator)
    hidden *= torch.rand(200, 10, 1, generator=generator) * 3
    ranked = head(hidden).argsort(descending=True)
    ranks = torch.zeros(200, 10, dtype=torch.long)
    ranks[50:, 3] = torch.tensor([1, 1, 49]).repeat(50)
    tokens = ranked.gather(-1, ranks[..., None])
    model = split_model.SplitModel(None, head)
    scores = model.score(hidden.flatten(0, 1), tokens.flatten(), [10] * 200)
    assert tiled == [2000]
    assert (torch.tensor([text.logprobs for text in scores[50:]]).argmin(1) != 3).any()
    assert [text.is_greedy for text in scores] == [True] * 50 + [False] * 150


def test_choices_of_one_token_share_one_row():
    model = copy.deepcopy(model_of("gpt2"))
    shapes = []
    model.transformer.wte.register_forward_pre_hook(lambda _, ids: shapes.append(ids[0].shape))
    scores = score(model, TOKENIZER, "Hello world", list("ABCD"))
    assert shapes[-1] == (1, 3)
    assert_own_scores(model, ["Hello world"] * 4, list("ABCD"), scores)


@pytest.mark.parametrize("family", [vocabularies.byte_level, vocabularies.sentencepiece])
@pytest.mark.parametrize(
    ("prompt", "continuation", "scored"),
    [
        ("Hello", " world", [" world"]),
        ("Hello", "x", ["x"]),  # alone, SentencePiece would put a space before it
        ("Hello ", "world", [" world"]),
        ("Hello wor", "ld the", [" world", " the"]),
        ("<s>Hello", " cat", [" cat"]),
        ("Hello", "", []),
    ],
)
def test_a_token_that_spans_the_join_is_the_continuations(family, prompt, continuation, scored):
    tokenizer = family()
    model = tiny_model("gpt2", vocab_size=len(tokenizer))
    [found] = score(model, tokenizer, prompt, continuation)
    pieces = tokenizer.convert_ids_to_tokens(found.tokens)
    assert [piece.replace("Ġ", " ").replace("▁", " ") for piece in pieces] == scored
    [whole] = score(model, tokenizer, "", prompt + continuation)
    assert found.logprobs == pytest.approx(whole.logprobs[len(whole.tokens) - len(scored) :], 1e-4)


def test_an_eos_that_the_tokenizer_appends_is_neither_read_nor_scored():
    closing = vocabularies.byte_level()
    closing.backend_tokenizer.post_processor = TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    model = model_of("gpt2")
    assert_own_scores(model, PROMPTS, SHORT, score(model, closing, PROMPTS, SHORT))


def test_a_conversation_goes_through_its_template():
    model, options = model_of("gpt2"), {"chat_template": vocabularies.TEMPLATE}
    asked = [{"role": "user", "content": "Hello"}]
    begun = [*asked, {"role": "assistant", "content": "Hello wor"}]
    found = score(
        model,
        TOKENIZER,
        [asked, begun, "Hello"],
        [" cat", "ld", " cat"],
        chat=True,
        chat_template_kwargs=options,
    )
    lead = "<turn>user:Hello<turn>assistant:"
    assert_own_scores(model, [lead, lead + "Hello", lead], [" cat", " world", " cat"], found)


def test_one_continuation_serves_every_prompt_and_no_pairs_give_no_scores():
    model = model_of("gpt2")
    assert_own_scores(model, PROMPTS, ["!"] * 6, score(model, TOKENIZER, iter(PROMPTS), "!"))
    assert score(model, TOKENIZER, [], []) == []


def test_a_text_may_be_one_token_longer_than_the_context_as_the_last_is_not_read():
    model, text = model_of("gpt2"), "x" * 48
    assert_own_scores(model, [""], [text], score(model, TOKENIZER, "", text))
    with pytest.raises(ValueError, match=r"pair 1 needs .* 49 tokens, but it reads at most 48"):
        score(model, TOKENIZER, ["", "y"], text)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"prompts": ["a", "b"], "continuations": ["c"]}, ValueError, "2 prompts and 1 cont"),
        ({"continuations": [[4.5]]}, TypeError, "continuation 0 must be text"),
        ({"continuations": None}, TypeError, "continuations must be text or a list"),
        ({"prompts": [[4.5]]}, TypeError, "a prompt must be text"),
        ({"prompts": [[4, 5]], "chat": True}, ValueError, "no effect on token ids"),
        ({"continuations": [[4, VOCAB]]}, ValueError, f"holds token {VOCAB}"),
        ({"continuations": [7, -100, 8]}, ValueError, "negative id between its tokens"),
        ({"prompts": ["a", 5]}, TypeError, "prompt 1 is a number"),
        ({"temperature": 0}, ValueError, "temperature must be"),
        ({"batch_size": 0}, ValueError, "batch_size must be at least 1"),
        ({"tokenizer": "gpt2"}, TypeError, "tokenizer must be a transformers tokenizer"),
        ({"model": "gpt2"}, TypeError, "model must be a transformers model"),
        ({"chat": True}, ValueError, "no chat template"),
        ({"model": tiny_model("gpt2")}, ValueError, "only 61 tokens"),
    ],
)
def test_bad_input_is_named(changes, error, message):
    given = {"model": model_of("gpt2"), "tokenizer": TOKENIZER, "prompts": "a"}
    with pytest.raises(error, match=message):
        score(**{**given, "continuations": " world", **changes})


@pytest.mark.models
def test_joins_in_gpt2s_vocabulary():
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    cases = {
        ("Title\n\n", "Once"): ["Once"],  # the blank line is spelt anew, but is still the prompt's
        ("The capital is Par", "is."): [" Paris", "."],
        ("Hel", "lo"): ["Hello"],  # no token is left before it, so it follows BOS
        ("", "Hello"): ["Hello"],
    }
    scores = score(model, tokenizer, *zip(*cases, strict=True))
    assert [[tokenizer.decode(token) for token in s.tokens] for s in scores] == [*cases.values()]
    with torch.no_grad():
        first = model(torch.tensor([[tokenizer.bos_token_id]])).logits[0, 0].log_softmax(-1)
    assert scores[2].logprob == pytest.approx(first[scores[2].tokens[0]].item(), abs=1e-4)
