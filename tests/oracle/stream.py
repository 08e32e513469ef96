"""Stream version 1: Philox, each token's noise, and the default streams."""

import numpy as np

MASK32 = 2**32 - 1
MASK64 = 2**64 - 1


def philox(key, counter):
    """Philox4x32-10. The counter's words are Python ints or uint64 arrays."""
    (k0, k1), (c0, c1, c2, c3) = key, counter
    for _ in range(10):
        a, b = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c1, c2, c3 = (b >> 32) ^ c1 ^ k0, b & MASK32, (a >> 32) ^ c3 ^ k1, a & MASK32
        k0, k1 = (k0 + 0x9E3779B9) & MASK32, (k1 + 0xBB67AE85) & MASK32
    return c0, c1, c2, c3


def halves(number):
    return int(number) & MASK32, int(number) >> 32


def draw_key(seed, stream, step):
    return philox(halves(seed), halves(stream) + halves(step))


def words(k, u, count):
    """word(u, i) for every i below count."""
    groups = np.arange((count + 3) // 4, dtype=np.uint64)
    return np.stack(philox(k[:2], (groups, u, k[2], k[3])), axis=1).ravel()[:count]


def unit(w):
    return (w + 0.5) / 2**32


def expo(w):
    return -np.log1p(-unit(w))


def noise(vocab, seed, stream, step):
    """E_i for every token."""
    k = draw_key(seed, stream, step)
    i = np.arange(vocab)
    b = i // 64
    blocks = b[-1] + 1
    smallest = expo(words(k, 0, blocks)) / 64
    place = (words(k, 1, blocks) % 64).astype(np.int64)
    return smallest[b] + np.where(i % 64 == place[b], 0, expo(words(k, 2, vocab)))


def xtc_coin(seed, stream, step):
    return unit(words(draw_key(seed, stream, step), 3, 1))[0]


def draw(p, seed, stream, step):
    """Pick the token with the smallest E_i / p_i; the lowest id on a tie."""
    with np.errstate(divide="ignore", over="ignore"):
        return int(np.argmin(noise(len(p), seed, stream, step) / p))


def mix(z):
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & MASK64
    z = (z ^ z >> 27) * 0x94D049BB133111EB & MASK64
    return z ^ z >> 31


def hash_items(items):
    h = 0
    for item in items:
        h = mix((h + int(item) + 0x9E3779B97F4A7C15) & MASK64)
    return h


def unpadded(ids):
    return [int(t) for t in ids if t >= 0]


def default_streams(prompts, own_seeds=False):
    """Give the streams of the rows of one call or constructor."""
    prompts = [unpadded(prompt) for prompt in prompts]
    return [
        (hash_items(prompt) + (0 if own_seeds else prompts[:row].count(prompt))) & MASK64
        for row, prompt in enumerate(prompts)
    ]


def added_stream(prompt, rows_ever_held, own_seed=False):
    return (hash_items(unpadded(prompt)) + (0 if own_seed else rows_ever_held)) & MASK64


def fork_stream(stream, fork_number):
    return hash_items([stream, fork_number])


def sample_stream(stream, j):
    return (stream + (j << 32)) & MASK64


def id_stream(prompt_id):
    return hash_items(str(prompt_id).encode())
