"""The edits. Each changes the float32 row x in place, given the settings s and the past."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from tests.oracle.settings import as_list

f32 = np.float32
LARGEST = float(np.finfo(f32).max)


@dataclass
class Past:
    prompt: list
    generated: list
    last_step: bool

    @property
    def history(self):
        return self.prompt + self.generated

    def seen(self, scope, window):
        return last(self.history if scope == "all" else self.generated, window)


def last(tokens, n):
    return tokens if n is None else tokens[max(0, len(tokens) - n) :]


def ends_with(tokens, suffix):
    return last(tokens, len(suffix)) == list(suffix)


def ban(x, tokens):
    x[list(tokens)] = -np.inf


def force(x, tokens):
    x[:] = -np.inf
    x[as_list(tokens)] = 0


def logit_bias(x, s, past):
    """As in transformers, a token's biases are summed first, its one-token key leading."""
    total = {}
    for key in sorted(s.logit_bias, key=lambda key: len(as_list(key)) > 1):
        *rest, t = as_list(key)
        if ends_with(past.history, rest):
            total[t] = total.get(t, f32(0)) + f32(s.logit_bias[key])
    for t, bias in total.items():
        x[t] = -np.inf if -np.inf in (x[t], bias) else x[t] + bias


def repetition_penalty(x, s, past):
    r = f32(s.repetition_penalty)
    for t in set(past.seen(s.repetition_scope, s.penalty_window)):
        x[t] = x[t] * r if x[t] < 0 else x[t] / r


def frequency_and_presence(x, s, past):
    for t, c in Counter(past.seen(s.frequency_scope, s.penalty_window)).items():
        if np.isfinite(x[t]):
            x[t] -= f32(c) * f32(s.frequency_penalty) + f32(s.presence_penalty)


def dry(x, s, past):
    if not s.dry_multiplier:
        return
    history = last(past.history, s.dry_window)
    breakers = [as_list(breaker) for breaker in s.dry_sequence_breakers]
    ends = [n for n in range(len(history) + 1) for b in breakers if ends_with(history[:n], b)]
    limit = len(history) - max(ends, default=0)
    longest = {}
    for place, t in enumerate(history):
        length = 0
        while length < min(place, limit) and history[place - 1 - length] == history[-1 - length]:
            length += 1
        longest[t] = max(length, longest.get(t, 0))
    for t, length in longest.items():
        if length >= s.dry_allowed_length and [t] not in breakers and np.isfinite(x[t]):
            power = f32(s.dry_base) ** f32(length - s.dry_allowed_length)
            x[t] = np.clip(x[t] - f32(s.dry_multiplier) * power, -LARGEST, LARGEST)


def no_repeat_ngram(x, s, past):
    n, history = s.no_repeat_ngram_size, past.history
    if n:
        grams = (history[i : i + n] for i in range(len(history) - n + 1))
        ban(x, [gram[-1] for gram in grams if ends_with(history, gram[:-1])])


def bad_words(x, s, past):
    ban(x, [word[-1] for word in s.bad_words_ids if ends_with(past.history, word[:-1])])


def suppress(x, s, past):
    ban(x, s.suppress_tokens)


def begin_suppress(x, s, past):
    if not past.generated:
        ban(x, s.begin_suppress_tokens)


def minimum_lengths(x, s, past):
    if len(past.generated) < s.min_new_tokens or len(past.history) < s.min_length:
        ban(x, as_list(s.eos_token_id))


def forced_bos(x, s, past):
    if s.forced_bos_token_id is not None and len(past.history) == 1:
        force(x, s.forced_bos_token_id)


def forced_eos(x, s, past):
    if s.forced_eos_token_id is not None and past.last_step:
        force(x, s.forced_eos_token_id)


def thinking_sections(s, past):
    """How many tokens were generated in closed sections, and the open one's, or None."""
    spent, opened = 0, None
    for n in range(1, len(past.history) + 1):
        tokens = past.history[:n]
        if opened is None and ends_with(tokens, s.thinking_start_ids):
            opened = max(n, len(past.prompt))
        elif opened is not None and ends_with(tokens, s.thinking_end_ids):
            spent += max(0, n - len(s.thinking_end_ids) - opened)
            opened = None
    return spent, None if opened is None else past.history[opened:]


def thinking_budget(x, s, past):
    if s.thinking_budget is None:
        return
    spent, thought = thinking_sections(s, past)
    if thought is not None and spent + len(thought) >= s.thinking_budget:
        close = list(s.thinking_close_ids or s.thinking_end_ids)
        overrun = thought[max(0, s.thinking_budget - spent) :]
        force(x, close[max(n for n in range(len(close)) if ends_with(overrun, close[:n]))])


# The mask follows all of these, since it beats even a forced token.
EDITS = (
    logit_bias,
    repetition_penalty,
    frequency_and_presence,
    dry,
    no_repeat_ngram,
    bad_words,
    suppress,
    begin_suppress,
    minimum_lengths,
    forced_bos,
    forced_eos,
    thinking_budget,
)
