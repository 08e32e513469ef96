"""The stages. Each takes the survivors v and the settings s, and returns the next survivors."""

from dataclasses import dataclass, replace

import numpy as np

SLACK = 1e-6


@dataclass
class Survivors:
    """Token ids and their edited values in rank order, with the temperature so far."""

    ids: np.ndarray
    x: np.ndarray
    vocab: int
    xtc_fires: bool = False
    temperature: float = 1.0

    def __len__(self):
        return len(self.ids)

    @property
    def log_p(self):
        z = (self.x - self.x[0]) / (self.temperature or 1)  # At 0 there is one survivor.
        return z - np.log(np.exp(z).sum())

    @property
    def p(self):
        return np.exp(self.log_p)

    def spread(self, values, elsewhere):
        row = np.full(self.vocab, elsewhere, np.float64)
        row[self.ids] = values
        return row

    def only(self, ranks):
        return replace(self, ids=self.ids[ranks], x=self.x[ranks])

    def first(self, count, s):
        return self.only(slice(max(int(count), s.min_tokens_to_keep)))


def entropy_terms(p):
    return -p * np.log(np.where(p > 0, p, 1))


def entropy(p):
    return entropy_terms(p).sum()


def temperature(v, s):
    t = s.temperature
    if s.dynatemp_range:
        if len(v) == 1:
            return v
        lo = max(0, t - s.dynatemp_range)
        spread = entropy(v.p) / np.log(len(v))
        t = lo + (t + s.dynatemp_range - lo) * spread**s.dynatemp_exponent
    return replace(v.only(slice(1)) if t == 0 else v, temperature=float(t))


def top_n_sigma(v, s):
    return v.first(np.sum(v.x >= v.x[0] - s.top_n_sigma * v.x.std()), s)


def top_h(v, s):
    running = np.cumsum(entropy_terms(v.only(slice(100)).p))
    return v.first(np.sum(running <= s.top_h * running[-1]), s)


def top_k(v, s):
    k = min(max(s.top_k, s.min_tokens_to_keep), len(v))
    return v.first(np.sum(v.x >= v.x[k - 1]) if s.top_k_ties == "keep" else k, s)


def top_p(v, s):
    mass_above = np.concatenate([[0], np.cumsum(v.p)[:-1]])
    return v.first(np.sum(mass_above < s.top_p - SLACK), s)


def min_p(v, s):
    p = v.p
    return v.first(np.sum(p >= s.min_p * (1 - SLACK) * p[0]), s)


def typical_p(v, s):
    distance = np.abs(-v.log_p - entropy(v.p))
    order = np.argsort(distance, kind="stable")
    count = 1 + np.sum(np.cumsum(v.p[order]) < s.typical_p - SLACK)
    count = min(max(count, s.min_tokens_to_keep), len(v))
    return v.only(distance <= distance[order[count - 1]])


def epsilon_cutoff(v, s):
    return v.first(np.sum(v.p >= s.epsilon_cutoff), s)


def eta_cutoff(v, s):
    e = s.eta_cutoff
    return v.first(np.sum(v.p >= min(e, np.sqrt(e) * np.exp(-entropy(v.p)))), s)


def xtc(v, s):
    removed = max(0, np.sum(v.p >= s.xtc_threshold) - 1)
    return v if len(v) - removed < s.min_tokens_to_keep else v.only(slice(removed, None))


# Name: (stage, whether it is on), in the default order.
STAGES = {
    "temperature": (temperature, lambda v, s: s.temperature != 1 or s.dynatemp_range),
    "top_n_sigma": (top_n_sigma, lambda v, s: s.top_n_sigma > 0),
    "top_h": (top_h, lambda v, s: s.top_h is not None),
    "top_k": (top_k, lambda v, s: s.top_k > 0),
    "top_p": (top_p, lambda v, s: s.top_p < 1),
    "min_p": (min_p, lambda v, s: s.min_p > 0),
    "typical_p": (typical_p, lambda v, s: s.typical_p < 1),
    "epsilon_cutoff": (epsilon_cutoff, lambda v, s: s.epsilon_cutoff > 0),
    "eta_cutoff": (eta_cutoff, lambda v, s: s.eta_cutoff > 0),
    "xtc": (xtc, lambda v, s: v.xtc_fires),
}


def run_stages(v, s):
    order = s.order or tuple(STAGES)
    for name, (_, is_on) in STAGES.items():
        if is_on(v, s) and name not in order:
            raise ValueError(f"order leaves out {name}")
    for name in order:
        stage, is_on = STAGES[name]
        if is_on(v, s):
            v = stage(v, s)
    return v


# The last stages also take their state, and also return a function from the drawn token's rank
# to the next state.


def cut_and_steer(v, s, mu, count):
    kept = v.first(count, s)
    return kept, lambda rank: mu - s.mirostat_eta * (-np.log2(kept.p[rank]) - s.mirostat_tau)


def mirostat_2(v, s, mu):
    return cut_and_steer(v, s, mu, np.sum(v.p >= np.exp2(-mu)))


def mirostat_1(v, s, mu):
    i = np.arange(1, min(100, len(v)))
    a, b = np.log((i + 1) / i), v.log_p[i - 1] - v.log_p[i]
    zipf = a @ b / (a @ a) if len(i) else 0
    if zipf == 0:
        return cut_and_steer(v, s, mu, len(v))
    scale = 1 / np.log(v.vocab) if zipf == 1 else (zipf - 1) / (1 - v.vocab ** (1 - zipf))
    count = np.floor((scale * np.exp2(mu)) ** (1 / zipf))
    return cut_and_steer(v, s, mu, np.clip(count, 1, len(v)))


def adaptive_p(v, s, m):
    p, d = v.p, s.adaptive_p_decay
    u = np.abs(p - np.clip(2 * s.adaptive_p_target - m, 0, 1)) / 0.3
    x = 5 - 10 * u**2 / (1 + u)
    order = np.lexsort((v.ids, -x))
    reshaped = replace(v, x=x, temperature=1.0).only(order)
    return reshaped, lambda rank: d * m + (1 - d) * p[order][rank]


def run_last_stage(v, s, state):
    """Run mirostat or adaptive-p, if on. A state of None is the one at the start."""
    if s.mirostat:
        stage = {1: mirostat_1, 2: mirostat_2}[s.mirostat]
        return stage(v, s, 2.0 * s.mirostat_tau if state is None else state)
    if s.adaptive_p_target is not None:
        return adaptive_p(v, s, s.adaptive_p_target if state is None else state)
    return v, lambda rank: None
