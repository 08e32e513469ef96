"""verify_draft gives plain sampling's tokens, whatever the draft."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pydecode
from pydecode import LogitsError, SamplingConfig
from tests import oracle, workloads
from tests.workloads import FULL, pick

VOCAB, LENGTH, DRAFTED = 70, 14, 4
POOL = [0, 1, 2, 3, 69]
SURE = 50 * np.eye(4)[[[1, 2, 3]]]


def target(sequence):
    logits = np.random.default_rng([7, *sequence]).normal(size=VOCAB)
    logits[POOL] += 2
    return logits.astype(np.float32)


def allowed(sequence):
    return np.random.default_rng([8, *sequence]).random(VOCAB) < 0.8


class Sequence:
    """A row with random settings, and the tokens that the oracle samples for it one by one."""

    def __init__(self, rng, masked):
        self.seed, self.prompt = workloads.uint64(rng), workloads.ids(rng, POOL, 1, 3, 12)
        settings = {"eos_token_id": [3]} | workloads.settings(rng, POOL)
        self.config, self.generated, self.plain = SamplingConfig(**settings), [], []
        self.usable = True
        try:
            while len(self.plain) < LENGTH + DRAFTED and not self.ended(self.plain):
                ids = self.prompt + self.plain
                inputs = {"prompt": self.prompt, "generated": self.plain, "seed": self.seed}
                row = oracle.Row(
                    target(ids), mask=allowed(ids) if masked else None, **inputs, **settings
                )
                self.usable &= not row.close
                self.plain.append(row.token)
        except oracle.BadRowError:  # The mask banned a forced token.
            self.usable = False

    def ended(self, tokens):
        return bool(tokens) and np.isin(tokens[-1], self.config.eos_token_id)

    def draft(self, rng, quality):
        """Make a draft of any length, each token right with that chance, even after EOS."""
        right = [*self.plain[len(self.generated) :], *[0] * DRAFTED][: pick(rng, 0, 1, 3, 4, 4)]
        return [t if rng.random() < quality else int(rng.choice(POOL)) for t in right]


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("quality", [0, 0.7, 1])
def test_a_loop_gives_plain_samplings_tokens(quality, masked, record_property):
    rng = np.random.default_rng([int(10 * quality), masked])
    rows = [Sequence(rng, masked) for _ in range(300 if FULL else 16)]
    rows = [row for row in rows if row.usable]
    assert len(rows) >= 8
    while live := [r for r in rows if len(r.generated) < LENGTH and not r.ended(r.generated)]:
        drafts = [row.draft(rng, quality) for row in live]
        seen = [
            [row.prompt + row.generated + draft[:n] for n in range(DRAFTED + 1)]
            for row, draft in zip(live, drafts, strict=True)
        ]
        mask = np.array([list(map(allowed, row)) for row in seen])
        tokens, counts = pydecode.verify_draft(
            [draft + [-1] * (DRAFTED - len(draft)) for draft in drafts],
            np.array([list(map(target, row)) for row in seen]),
            [row.config for row in live],
            mask=pick(rng, mask, workloads.packed(mask)) if masked else None,
            **{name: [getattr(r, name) for r in live] for name in ("prompt", "generated", "seed")},
        )
        for row, draft, new, count in zip(live, drafts, tokens.tolist(), counts, strict=True):
            right = row.plain[len(row.generated) :]
            agreed = next((n for n, t in enumerate(right) if [t] != draft[n : n + 1]), len(right))
            assert new[:count] == right[: agreed + 1]
            assert set(new[count:]) <= {-1}
            row.generated += new[:count]
    record_property("tokens", sum(len(row.generated) for row in rows))


def test_a_draft_that_the_target_itself_sampled_is_accepted_whole(rng):
    logits = rng.normal(size=(5, 9, 300))
    shared = {"seed": 3, "prompt": [[1]] * 5, "top_p": 0.9, "presence_penalty": 1}
    sampler = pydecode.Sampler(**shared)
    plain = np.column_stack([sampler.step(logits[:, at]) for at in range(9)])
    tokens, counts = pydecode.verify_draft(plain[:, :-1], logits, **shared)
    assert_array_equal(tokens, plain)
    assert_array_equal(counts, 9)


def test_stream_and_step_are_those_of_the_first_position(rng):
    logits = rng.normal(size=(4, 300))
    plain = pydecode.sample(logits, seed=1, stream=[5] * 4, step=[9, 10, 11, 12])
    tokens, count = pydecode.verify_draft(plain[:-1], logits, seed=1, stream=5, step=9)
    assert (tokens.tolist(), count) == (plain.tolist(), 4)


def test_logits_after_a_rejected_token_are_not_read():
    logits = SURE.copy()
    logits[0, 2] = np.nan
    assert pydecode.verify_draft([[1, 0]], logits)[0].tolist() == [[1, 2, -1]]
    with pytest.raises(LogitsError, match="NaN"):
        pydecode.verify_draft([[1, 2]], logits)


def test_nothing_follows_eos_even_if_the_draft_goes_on():
    tokens, counts = pydecode.verify_draft([[1, 2]], SURE, eos_token_id=2, pad_token_id=0)
    assert (tokens.tolist(), counts.tolist()) == ([[1, 2, -1]], [2])


def test_an_empty_draft_gives_one_token_and_an_empty_batch_none():
    assert pydecode.verify_draft([[]], SURE[:, :1])[0].tolist() == [[1]]
    tokens, counts = pydecode.verify_draft(np.zeros((0, 2), int), SURE[:0])
    assert (tokens.shape, counts.shape) == ((0, 3), (0,))


def test_drafts_of_different_lengths_may_be_lists():
    tokens, _ = pydecode.verify_draft([[1, 2], np.array([1]), []], np.tile(SURE, (3, 1, 1)))
    assert tokens.tolist() == [[1, 2, 3], [1, 2, -1], [1, -1, -1]]


def test_torch_in_gives_torch_out():
    torch = pytest.importorskip("torch")
    tokens, counts = pydecode.verify_draft(torch.tensor([[1, 0]]), torch.tensor(SURE).bfloat16())
    assert torch.equal(tokens, torch.tensor([[1, 2, -1]]))
    assert torch.equal(counts, torch.tensor([2]))


@pytest.mark.parametrize(
    ("draft", "error", "message"),
    [
        ([[1, 2, 3]], ValueError, r"n \+ 1"),
        ([[1, 2], [1, 2]], ValueError, r"n \+ 1"),
        ([[1, 4]], ValueError, "outside the vocabulary"),
        ([[1.5, 2]], TypeError, "draft_tokens"),
    ],
)
def test_a_draft_that_does_not_fit_is_refused(draft, error, message):
    with pytest.raises(error, match=message):
        pydecode.verify_draft(draft, SURE)
