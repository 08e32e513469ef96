"""From a run's records to a table. docs/reports.md defines each figure."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from pydecode._inputs.json_files import FilePath
from pydecode._inputs.limits import MAX_SAMPLES
from pydecode._inputs.scalars import integer
from pydecode.evaluate._reports.answers import NEEDS_ANSWERS, Marker
from pydecode.evaluate._reports.endings import checked_dropped
from pydecode.evaluate._reports.extraction import Extract
from pydecode.evaluate._reports.grouping import Grouping
from pydecode.evaluate._reports.judges import Judge
from pydecode.evaluate._reports.marked_run import MarkedRun

if TYPE_CHECKING:
    import pandas as pd  # type: ignore[import-untyped, unused-ignore]
    from matplotlib.figure import Figure

    from pydecode.evaluate._reports.estimates import Estimates


def report(
    output: FilePath,
    *,
    answer: str | None = None,
    extract: Extract | None = None,
    judge: Judge | None = None,
    pass_at: int | Iterable[int] | None = None,
    choices: str | Sequence[str] | None = None,
    first_index: int | None = None,
    metric: str | Sequence[str] | None = None,
    tokenize: str | None = None,
    by: str | Sequence[str] | None = None,
    failed_score: float | None = None,
    dropped: str | Sequence[str] | None = None,
) -> "pd.DataFrame":
    """Return each config's figures, with their standard errors over prompts.

    It needs the ``report`` extra.

    Parameters
    ----------
    output : path
        The records of `run`.
    answer : str, optional
        The field of the prompts that holds the right answer, or with `metric` the references.
        Without it or `judge`, there are only the figures of the texts.
    extract : "exact", "number", "math", a regular expression or a function, optional
        What a reply's answer is: all of it (the default), its final number, its final formula, the
        last match, or what the function returns for it. The model's thinking is not read.
    judge : function, optional
        Given a record, says whether it is right, or returns its score, a finite number. It stands
        in place of `answer`.
    pass_at : int or list of int, optional
        Each k for which to estimate pass@k.
    choices : str or list of str, optional
        The field that lists a prompt's choices, or the field of each. The right answer is then an
        index into them, and a reply may answer with a choice's letter, label or text.
    first_index : 0 or 1, optional
        The index of the first choice, by default 0. Without `choices`, it says that the right
        answer is the index of a letter.
    metric : "chrf", "chrf++", "bleu" or a list of them, optional
        sacreBLEU's score of the corpus of all replies, from 0 to 100. It stands in place of the
        accuracy, unless there is a `judge` too.
    tokenize : str, optional
        BLEU's tokenizer, such as "zh" or "char". The default is "13a".
    by : str or list of str, optional
        A field of the prompts, of the records or of the settings. Each config gets a row for each
        of its values, and the table a column of that name.
    failed_score : float, optional
        The score of a sample that has no reply to judge. The default is 0.
    dropped : str or list of str, optional
        Finish reasons, such as a `stop_fn` names, with which a sample has given no answer. It
        counts as wrong, has no vote, and is counted in a column of this name.

    Returns
    -------
    pandas.DataFrame
        A row for each config: `config`, `prompts`, `samples`, `failed`; `accuracy`, `score` or a
        metric, and the `tokens` that a sample spent; ``pass@k``, `majority`, `majority_tokens`;
        `distinct_1`, `distinct_2`, `repetition`, `length`, `cut_off`. Each figure's standard error
        has its name and ``_se``, and a metric's signature its name and ``_signature``. A failed
        sample counts as wrong. With "math", `timed_out` counts the answers that were too slow to
        compare. With `judge`, `majority` needs `extract`.

    Examples
    --------
    >>> import tempfile
    >>> from pydecode import evaluate
    >>> from transformers import AutoModelForCausalLM, AutoTokenizer
    >>> model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    >>> options = {"tokenizer": AutoTokenizer.from_pretrained("distilbert/distilgpt2")}
    >>> rows = [{"prompt": "1, 2, 3, 4,", "next": 5}, {"prompt": "2, 3, 4, 5,", "next": 0}]
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     made = evaluate.run(rows, model, f"{folder}/out", max_new_tokens=1, **options)
    ...     table = evaluate.report(made.output, answer="next", extract="number")
    >>> table[["config", "accuracy", "accuracy_se"]]
        config  accuracy  accuracy_se
    0  default       0.5          0.5
    """
    marker = Marker(answer, extract, judge, choices, first_index, metric, tokenize, failed_score)
    return _estimates(output, marker, _checked_pass_at(pass_at, marker), by, dropped).table()


def compare(
    output: FilePath,
    a: str,
    b: str,
    *,
    answer: str | None = None,
    extract: Extract | None = None,
    judge: Judge | None = None,
    pass_at: int | Iterable[int] | None = None,
    choices: str | Sequence[str] | None = None,
    first_index: int | None = None,
    metric: str | Sequence[str] | None = None,
    tokenize: str | None = None,
    by: str | Sequence[str] | None = None,
    failed_score: float | None = None,
    dropped: str | Sequence[str] | None = None,
) -> "pd.DataFrame":
    """Return the paired difference of the configs named `a` and `b`, in each figure of `report`.

    Returns
    -------
    pandas.DataFrame
        A row for each `measure`: the means `a` and `b`, their `difference` a - b, its `se`, its 95%
        interval from `low` to `high`, and the number of `prompts` that both have it for. With
        `by`, each value has these rows.

    Examples
    --------
    >>> import tempfile
    >>> from pydecode import evaluate
    >>> from transformers import AutoModelForCausalLM, AutoTokenizer
    >>> model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    >>> options = {"tokenizer": AutoTokenizer.from_pretrained("distilbert/distilgpt2")}
    >>> configs = {"long": {"max_new_tokens": 3}, "short": {"max_new_tokens": 1}}
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     made = evaluate.run(["1, 2,", "a, b,"], model, f"{folder}/out", configs, **options)
    ...     gaps = evaluate.compare(made.output, "long", "short")
    >>> float(gaps.set_index("measure").difference["length"])
    2.0
    """
    marker = Marker(answer, extract, judge, choices, first_index, metric, tokenize, failed_score)
    return _estimates(output, marker, _checked_pass_at(pass_at, marker), by, dropped).difference(
        a, b
    )


def texts(output: FilePath, config: str | None = None) -> list[str | None]:
    """Return a run's replies in the order of its prompts, and within each, of turns and samples.

    They are without the model's thinking, so a text that never ended its thinking is empty. A
    sample that failed is None. A run of several configs needs the name of one.

    Examples
    --------
    >>> import tempfile
    >>> from pydecode import evaluate
    >>> from transformers import AutoModelForCausalLM, AutoTokenizer
    >>> model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    >>> options = {"tokenizer": AutoTokenizer.from_pretrained("distilbert/distilgpt2")}
    >>> prompts = ["2, 3, 4, 5,", "1, 2, 3, 4,"]
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     made = evaluate.run(prompts, model, f"{folder}/out", max_new_tokens=1, **options)
    ...     evaluate.texts(made.output)
    [' 6', ' 5']
    """
    return MarkedRun(output, Marker(), Grouping()).texts(config)


def plot_report(table: "pd.DataFrame") -> "Figure":
    """Draw the figures of `report`, or of some of its rows and columns, with 95% intervals.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> import pandas
    >>> from pydecode import evaluate
    >>> row = {"config": "greedy", "prompts": 100, "accuracy": 0.5, "accuracy_se": 0.05}
    >>> [panel.get_title("left") for panel in evaluate.plot_report(pandas.DataFrame([row])).axes]
    ['accuracy']
    """
    from pydecode.evaluate._reports.plot import draw

    return draw(table)


def _checked_pass_at(pass_at: int | Iterable[int] | None, marker: Marker) -> list[int]:
    """Return each k once, in rising order."""
    if pass_at is None:
        return []
    values = pass_at if isinstance(pass_at, Iterable) else [pass_at]
    checked = sorted({integer("pass_at", k, 1, MAX_SAMPLES) for k in values})
    if checked and marker.metrics and not marker.knows_what_is_right:
        raise ValueError(
            "pass_at needs right and wrong samples, so with a metric it needs a judge."
        )
    if checked and not marker.knows_what_is_right:
        raise ValueError(f"pass_at {NEEDS_ANSWERS}")
    return checked


def _estimates(
    output: FilePath,
    marker: Marker,
    pass_at: list[int],
    by: str | Sequence[str] | None = None,
    dropped: str | Sequence[str] | None = None,
) -> "Estimates":
    """Read and mark a run. Only from here on are pandas and SciPy needed."""
    from pydecode.evaluate._reports.estimates import Estimates

    return Estimates(MarkedRun(output, marker, Grouping(by), checked_dropped(dropped)), pass_at)
