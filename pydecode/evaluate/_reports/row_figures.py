"""Which figures a row of a report has, in the order of its columns."""

import collections
import math
from collections.abc import Callable, Sequence
from statistics import fmean

from pydecode.evaluate._reports import measures
from pydecode.evaluate._reports.answers import Marker
from pydecode.evaluate._reports.estimators import CorpusEstimator, Estimator, MeanEstimator
from pydecode.evaluate._reports.marked_run import MarkedPrompt, MarkedRun
from pydecode.evaluate._reports.marks import Mark, Segment

Conversations = dict[str, list[MarkedPrompt]]  # the turns of each, by its id


def by_conversation(prompts: Sequence[MarkedPrompt]) -> Conversations:
    """Gather the turns of each conversation. They are not independent, so they count as one."""
    conversations: Conversations = collections.defaultdict(list)
    for prompt in prompts:
        conversations[prompt.conversation].append(prompt)
    return dict(conversations)


def figures_of(
    conversations: Conversations, run: MarkedRun, pass_at: Sequence[int]
) -> dict[str, Estimator]:
    """Return a row's figures: those of one sample, of several together, and of the texts."""
    marker = run.marker
    figures = _of_one_sample(conversations, marker)
    if marker.reads_replies or run.has_programs:
        figures["tokens"] = MeanEstimator(
            {key: _tokens_of(turns) / _count_samples(turns) for key, turns in conversations.items()}
        )
    for k in pass_at:
        figures[f"pass@{k}"] = _pass_at(conversations, k)
    if marker.can_vote:
        figures |= _of_the_vote(conversations, marker)
    figures |= _of_texts(conversations)
    if run.has_only_programs:
        del figures["length"]
    return figures


def _of_one_sample(conversations: Conversations, marker: Marker) -> dict[str, Estimator]:
    figures: dict[str, Estimator] = {}
    if marker.knows_what_is_right:
        figures["accuracy"] = _mean_of(conversations, measures.accuracy)
    if marker.verdicts is not None and marker.verdicts.are_scores:
        failed_score = marker.verdicts.failed_score
        figures["score"] = _mean_of(
            conversations, lambda marks: measures.score(marks, failed_score)
        )
    for metric in marker.metrics:
        segments = {key: _segments_of(turns) for key, turns in conversations.items()}
        figures[metric.name] = CorpusEstimator(metric, segments)
    return figures


def _pass_at(conversations: Conversations, k: int) -> Estimator:
    if any(len(turn.samples) < k for turns in conversations.values() for turn in turns):
        return MeanEstimator({})  # the prompts that have enough would be another test set
    return _mean_of(conversations, lambda marks: measures.pass_at(marks, k))


def _of_the_vote(conversations: Conversations, marker: Marker) -> dict[str, Estimator]:
    figures: dict[str, Estimator] = {}
    if marker.knows_what_is_right:
        figures["majority"] = _mean_of(conversations, measures.majority)
    if marker.verdicts is not None and marker.verdicts.are_scores:
        failed_score = marker.verdicts.failed_score
        figures["majority_score"] = _mean_of(
            conversations, lambda marks: measures.majority_score(marks, failed_score)
        )
    figures["majority_tokens"] = MeanEstimator(
        {key: _tokens_of(turns) for key, turns in conversations.items()}
    )
    return figures


def _of_texts(conversations: Conversations) -> dict[str, Estimator]:
    values: dict[str, dict[str, float]] = {name: {} for name in measures.OF_TEXTS}
    for key, turns in conversations.items():
        of_turns = [measures.of_texts(list(turn.samples.values())) for turn in turns]
        for name in measures.OF_TEXTS:
            known = [figures[name] for figures in of_turns if not math.isnan(figures[name])]
            values[name][key] = fmean(known) if known else math.nan
    return {name: MeanEstimator(values[name]) for name in measures.OF_TEXTS}


def _mean_of(conversations: Conversations, measure: Callable[[list[Mark]], float]) -> Estimator:
    """Average a measure of one turn's marks, first over each conversation's turns."""
    return MeanEstimator(
        {key: fmean(measure(turn.marks) for turn in turns) for key, turns in conversations.items()}
    )


def _tokens_of(turns: Sequence[MarkedPrompt]) -> int:
    return sum(sample.tokens_spent for turn in turns for sample in turn.samples.values())


def _count_samples(turns: Sequence[MarkedPrompt]) -> int:
    """Count a conversation's samples. Each goes through all of its turns under one number."""
    return len({number for turn in turns for number in turn.samples})


def _segments_of(turns: Sequence[MarkedPrompt]) -> list[Segment]:
    return [mark.segment for turn in turns for mark in turn.marks if mark.segment is not None]
