"""chrF and BLEU, which sacreBLEU computes. It is imported only when one is asked for.

Such a metric is no mean: it is a function of counts that are summed over the whole corpus.
"""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from pydecode._imports import needs_extra
from pydecode._inputs.scalars import show, suggest
from pydecode.evaluate._reports.marks import Segment

if TYPE_CHECKING:
    from sacrebleu.metrics.base import Metric

METRICS = ("chrf", "chrf++", "bleu")
# sacreBLEU's other tokenizers download a SentencePiece model.
TOKENIZERS = ("13a", "intl", "zh", "ja-mecab", "ko-mecab", "char", "none")
_UNSPACED_SCRIPT = re.compile(
    "[\u0e00-\u109f"  # Thai, Lao, Tibetan and Myanmar
    "\u1780-\u17ff"  # Khmer
    "\u3040-\u30ff"  # hiragana and katakana
    "\u3400-\u9fff\U00020000-\U0003ffff]"  # Chinese characters
)
_LIST_OF_TEXTS = re.compile(r"""\s*\[\s*["'].*["']\s*\]\s*""", re.DOTALL)
_MAX_UNSPACED_SHARE = 0.1  # of the references: a test set in English may quote some Chinese


def metrics_named(metric: object, tokenize: object) -> list["CorpusMetric"]:
    """Return the metrics that the arguments of `report` ask for, each one once."""
    names = [] if metric is None else [metric] if isinstance(metric, str) else metric
    if not isinstance(names, Iterable):
        raise TypeError(f"metric must be a name or a list of names, got {show(metric)}.")
    checked: dict[str, None] = {}
    for name in names:
        if not isinstance(name, str) or name.lower() not in METRICS:
            raise ValueError(
                f"metric must be among {METRICS}, got {show(name)}.{suggest(name, METRICS)}"
            )
        checked[name.lower()] = None
    if tokenize is not None:
        if "bleu" not in checked:
            raise ValueError("tokenize has no effect without BLEU (metric, or --metric bleu).")
        if not isinstance(tokenize, str) or tokenize not in TOKENIZERS:
            raise ValueError(
                f"tokenize must be one of sacreBLEU's that download nothing, {TOKENIZERS}, got "
                f"{show(tokenize)}. For another, give sacreBLEU the replies (texts, or --texts)."
            )
    return [CorpusMetric(name, tokenize) for name in checked]


def notes_on_references(segments: Iterable[Segment]) -> list[str]:
    """Point out references that replies are unlikely to match as they are written."""
    references = {reference for segment in segments for reference in segment.references}
    notes = []
    decomposed = [text for text in references if not unicodedata.is_normalized("NFC", text)]
    if decomposed:
        notes.append(
            f"{len(decomposed)} references, like {show(min(decomposed))}, are not in Unicode's "
            "form NFC. To sacreBLEU, a letter followed by an accent differs from the accented one."
        )
    like_lists = list(filter(_LIST_OF_TEXTS.fullmatch, references))
    if like_lists:
        notes.append(
            f"{len(like_lists)} references, like {show(min(like_lists))}, are one text each, with "
            "its brackets. For several references, give a list in JSON or Parquet, not a CSV cell."
        )
    return notes


class CorpusMetric:
    """One of `METRICS`, with sacreBLEU's default settings but for BLEU's tokenizer."""

    def __init__(self, name: str, tokenize: str | None) -> None:
        self.name = name
        self._splits_at_spaces_by_default = name == "bleu" and tokenize is None
        self._metric = _new_metric(name, tokenize)

    def check(self, segments: Sequence[Segment]) -> None:
        """Refuse a corpus in which BLEU's default tokenizer would take a sentence for a word."""
        if not self._splits_at_spaces_by_default:
            return
        references = [segment.references[0] for segment in segments]
        unspaced = [text for text in references if _is_written_without_spaces(text)]
        if len(unspaced) > _MAX_UNSPACED_SHARE * len(references):
            raise ValueError(
                f"BLEU splits words at spaces, and references like {show(unspaced[0])} are written "
                "without. Choose its tokenizer (tokenize, or --tokenize): zh for Chinese, ja-mecab "
                "for Japanese, char for any language, or 13a for the default all the same."
            )

    def counts(self, segment: Segment) -> list[int]:
        """Return a segment's counts of n-grams and of matches."""
        streams = [[reference] for reference in segment.references]
        [counts] = self._metric._extract_corpus_statistics([segment.hypothesis], streams)
        return list(counts)

    def score(self, counts: list[int]) -> float:
        """Return the score, from 0 to 100, of a corpus whose `counts` add up to these."""
        return float(self._metric._compute_score_from_stats(counts).score)

    def signature(self, segments: Sequence[Segment]) -> str:
        """Return sacreBLEU's signature for a corpus that has been counted."""
        signature = self._metric.get_signature()
        sizes = {len(segment.references) for segment in segments}
        signature.update("nrefs", sizes.pop() if len(sizes) == 1 else "var")
        return signature.format()


def _new_metric(name: str, tokenize: str | None) -> "Metric":
    with needs_extra("report", f"the metric {name}", "sacrebleu"):
        from sacrebleu import BLEU, CHRF

    if name != "bleu":
        return CHRF(word_order=2 if name == "chrf++" else 0)
    try:
        return BLEU(tokenize=tokenize)
    except RuntimeError as error:
        if tokenize not in ("ja-mecab", "ko-mecab"):
            raise
        extra = f"sacrebleu[{tokenize.removesuffix('-mecab')}]"
        raise ModuleNotFoundError(
            f'the tokenizer {tokenize} needs MeCab and its dictionary. Run: pip install "{extra}"'
        ) from error


def _is_written_without_spaces(text: str) -> bool:
    """Say whether a text has more characters of a script without spaces than it has words."""
    return len(_UNSPACED_SCRIPT.findall(text)) > len(text.split())
