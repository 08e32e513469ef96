"""BeamSearch: the likeliest sequences of many prompts at once."""

import array
import dataclasses
import functools
import warnings
from collections.abc import Callable, Collection, Iterable, MutableSequence, Sequence
from typing import Any, TypeAlias

import numpy as np

from pydecode import _core
from pydecode._inputs.arrays import Array, like, read_logits, untraced
from pydecode._inputs.json_files import damaged, without_version
from pydecode._inputs.logits import Logits
from pydecode._inputs.scalars import check_callable, show
from pydecode._rows import core, user_stages
from pydecode._rows.beam_options import BeamOptions
from pydecode._rows.locks import lock_for
from pydecode._rows.reporting import Reporting, Reports
from pydecode._rows.settings import Configs, compiled, refuse_stage_keywords
from pydecode.logprobs import top_logprobs as best_logprobs
from pydecode.results import FinishReason, Generation, StopFn
from pydecode.runtime import open_blas

# Version 2 adds "keys", "states", `replacement` and both kinds of logprobs. A search that has none
# of those is stored as version 1.
FORMAT_VERSION = 2
# pd_node, pd_entry and pd_ending in csrc/beam/search.h. Pickles hold them as they are.
_NODE = np.dtype(
    [("parent", "<i4"), ("token", "<i4"), ("row", "<i4"), ("raw", "<f4"), ("processed", "<f4")]
)
_ENTRY = np.dtype([("value", "<f8"), ("node", "<i4"), ("ending", "<i4")])
_ENDINGS: dict[int, FinishReason] = {1: "eos", 2: "stop", 3: "length"}
_Tokens: TypeAlias = "array.array[int]"


class BeamSearch:
    """Beam search with the results of transformers', driven by the caller's own loop.

    Prompts never affect each other. A step that fails changes nothing. A search can be pickled
    and copied in mid-run. docs/beam-search.md defines it.

    Parameters
    ----------
    prompts : token ids per prompt
        Lists of any lengths, or an array padded with negative ids.
    config : SamplingConfig, or one per prompt, optional
        Its edits apply to each beam's log-probabilities. Its stages run only with `do_sample`.
    num_beams : int
    max_new_tokens : int, or one per prompt
    length_penalty : float
        A score is the sum of the log-probabilities over ``length ** length_penalty``.
    length_norm : {"power", "gnmt"}
        "gnmt" puts ``(5 + length) / 6`` in place of the length.
    early_stopping : bool or "never"
        Once `num_beams` sequences are finished, True stops; False stops when no live beam scores
        better now; "never" stops when none could at any length.
    num_return_sequences : int
    stop : list of token sequences, optional
    stop_fn : function, optional
        ``stop_fn(prompt_index, generated_tokens)`` says whether a candidate ends there.
    renormalize_logits : bool
        Normalise each row again after the edits and stages.
    do_sample : bool
        Draw each step's candidates, instead of taking the best. The results are no sample of the
        model's distribution.
    replacement : bool
        With `do_sample`, False makes the `num_beams` results an exact sample of distinct sequences,
        in the order drawn.
    seed, stream : int, or one per prompt, optional
    num_beam_groups, diversity_penalty : int, float
        Diverse search: a token loses this much for each beam of an earlier group that just took it.
    force_words_ids : list, optional
        Constrained search: each item is a token sequence, or a list of alternative ones, that
        every result holds.
    logprobs : {"raw", "processed", "both"}, optional
        Report each token's logprob: the model's own, or the one that the score adds up.
    top_logprobs : int
        With ``logprobs="raw"``, also report this many of the best tokens at each step.
    **settings
        Fields of `SamplingConfig`, which override `config`.

    Examples
    --------
    >>> import numpy as np, pydecode
    >>> after = np.log([[0.01, 0.59, 0.4], [0.3, 0.3, 0.4], [0.9, 0.05, 0.05]])
    >>> search = pydecode.BeamSearch([[0]], num_beams=2, max_new_tokens=2)
    >>> while not search.done:
    ...     tokens, parents = search.step(after[[row[-1] for row in search.sequences()]])
    >>> search.results()[0][0].tokens
    [2, 0]
    """

    @untraced
    def __init__(
        self,
        prompts: Any,
        config: Configs = None,
        *,
        num_beams: int,
        max_new_tokens: Any,
        length_penalty: float = 1.0,
        length_norm: str = "power",
        early_stopping: bool | str = False,
        num_return_sequences: int = 1,
        stop: Any = None,
        stop_fn: StopFn | None = None,
        renormalize_logits: bool = False,
        do_sample: bool = False,
        replacement: bool = True,
        seed: Any = None,
        stream: Any = None,
        num_beam_groups: int = 1,
        diversity_penalty: float = 0.0,
        force_words_ids: Any = None,
        logprobs: str | None = None,
        top_logprobs: int = 0,
        **settings: Any,
    ) -> None:
        options = BeamOptions(
            num_beams=num_beams,
            num_return_sequences=num_return_sequences,
            length_penalty=length_penalty,
            length_norm=length_norm,
            early_stopping=early_stopping,
            renormalize_logits=renormalize_logits,
            do_sample=do_sample,
            replacement=replacement,
            stop=stop,
            num_beam_groups=num_beam_groups,
            diversity_penalty=diversity_penalty,
            force_words_ids=force_words_ids,
        )
        if not options.do_sample:
            refuse_stage_keywords(settings, "in a beam search that does not sample", options)
        reporting = Reporting.checked(logprobs, top_logprobs, beams=True)
        plan = core.RowPlan(config, settings, prompts, None, seed, stream, None, max_new_tokens)
        self._start(plan.rows(len(plan.prompts)), options, reporting, stop_fn)

    def _start(
        self, origins: _core.Rows, options: BeamOptions, reporting: Reporting, stop_fn: Any
    ) -> None:
        """Start a search from each of these rows."""
        check_callable("stop_fn", stop_fn)
        configs = list(map(functools.cache(options.applied), origins.each_config()))
        origins.configure(list(map(compiled, configs)))
        limits = core.numbers_of(origins)[:, core.LIMIT].tolist()
        for limit, config in set(zip(limits, configs, strict=True)):
            options.check_fits(limit, config)
        open_blas()
        self._tree = _core.BeamState(origins, **options.to_core())
        self._origins, self._prompts, self._options = origins, origins.each_prompt(), options
        self._reporting, self._stop_fn, self._lock = reporting, stop_fn, lock_for(self)
        self._tops: list[list[dict[int, float]]] = []  # for each step, of each row
        self._asks_candidates = stop_fn is not None
        self._known: tuple[int, list[_Tokens]] = -1, []  # a step, and its rows' generated tokens
        self._memories: list[Any] = [None] * len(origins)  # of the live rows' stages

    @property
    def done(self) -> bool:
        """Whether every prompt is done."""
        return not len(self._tree)

    @untraced
    def step(self, logits: Any, mask: Any = None) -> tuple[Any, Any]:
        """Take one row of logits for each live beam; at first, one for each prompt.

        Returns
        -------
        tokens, parents : int64 arrays
            Row r of the next step continues row ``parents[r]`` of this one with ``tokens[r]``.
            The rows of a prompt that is done are gone.
        """
        with self._lock:
            if self.done:
                raise ValueError("the search is done and takes no more steps. Call results().")
            tokens, parents = self._step(logits, mask)
        return like(logits, tokens), like(logits, parents)

    def _step(
        self, logits: Any, mask: Any, stops: Any = None, names: Sequence[int] = ()
    ) -> tuple[Array, Array]:
        """Advance. `stops`, given each candidate's row and token, says which of them end."""
        tops = [self._best_of(logits)] if self._reporting.top else []
        if self._asks_candidates:
            stops = self._with_own_stops(stops)
        memories = list(self._memories)
        how = stops, memories
        rows: tuple[Array, Array] = core.run(self._tree.step, logits, mask, *how, names=names)
        self._tops += tops
        self._memories = [user_stages.latest(memories[parent]) for parent in rows[1].tolist()]
        step, before = self._known
        if before and step + 1 == self._tree.standings()[0]:  # the caller will ask again
            self._known = step + 1, _extended(before, *rows)
        return rows

    def _generated(self) -> list[_Tokens]:
        """Return each live row's tokens. Each step extends these, and does not walk the tree."""
        if (step := self._tree.standings()[0]) != self._known[0]:
            paths = (self._path(node)["token"] for _, node in self._live())
            self._known = step, [array.array("q", path.tolist()) for path in paths]
        return self._known[1]

    def _best_of(self, logits: Any) -> list[dict[int, float]]:
        if isinstance(logits, Logits):
            logits = (logits if logits.unguided is None else logits.unguided).gathered()
        top, rows = self._reporting.top, read_logits(logits)
        best = (part.reshape(-1, top).tolist() for part in best_logprobs(rows, top))
        return [dict(zip(*row, strict=True)) for row in zip(*best, strict=True)]

    def _with_own_stops(self, others: Any) -> Callable[[Array, Array], Any]:
        """Return what says which of this step's candidates end, by `_ends` or by `others`."""
        prompts, generated = [prompt for prompt, _ in self._live()], self._generated()

        def stops(rows: Array, tokens: Array) -> Any:
            candidates = zip(rows.tolist(), tokens.tolist(), strict=True)
            ends = [self._ends(prompts[row], row, generated[row], new) for row, new in candidates]
            return ends if others is None else np.logical_or(ends, others(rows, tokens))

        return stops

    def _ends(self, prompt: int, row: int, generated: MutableSequence[int], token: int) -> bool:
        """Say whether a live row ends with this next token."""
        return bool(self._stop_fn(prompt, [*generated, token]))

    def _live(self) -> list[tuple[int, int]]:
        """Return the prompt and the last node of each row that the next step takes."""
        (steps, standings), groups = self._tree.standings(), self._options.num_beam_groups
        return [
            (index // groups, node)
            for index, (live, _) in enumerate(standings)
            if steps or index % groups == 0
            for node in np.frombuffer(live, _ENTRY)["node"].tolist()
        ]

    def _nodes(self) -> Array:
        return np.frombuffer(self._tree.nodes(), _NODE)

    def _path(self, node: int) -> Array:
        """Return the nodes from a sequence's first generated token to this one."""
        return np.frombuffer(self._tree.path(node), _NODE)

    @property
    def _steps_taken(self) -> int:
        return self._tree.standings()[0]

    def _keep_prompts(self, prompts: Collection[int], their_rows: list[int]) -> None:
        """End the search of all other prompts, after a first step. Change no list in place."""
        steps, standings = self._tree.standings()
        groups = self._options.num_beam_groups
        kept = [
            (live if index // groups in prompts else b"", finished)
            for index, (live, finished) in enumerate(standings)
        ]
        tree = _core.BeamState(self._origins, **self._options.to_core())
        tree.restore(self._tree.nodes(), self._tree.keys(), steps, kept)
        self._tree = tree
        self._memories = [self._memories[row] for row in their_rows]
        self._tops = list(self._tops)
        self._known = -1, []

    def _finished(self, prompts: Iterable[int]) -> list[list[tuple[float, FinishReason, Array]]]:
        """Return the score, reason and nodes of these prompts' best finished sequences."""
        standings, groups = self._tree.standings()[1], self._options.num_beam_groups
        results = []
        for prompt in prompts:
            of_prompt = standings[prompt * groups : (prompt + 1) * groups]
            entries = np.frombuffer(
                b"".join(finished for _, finished in of_prompt), _ENTRY
            ).tolist()
            if groups > 1:
                entries.sort(key=lambda entry: -entry[0])
            best = entries[: self._options.num_return_sequences]
            results.append([(score, _ENDINGS[end], self._path(node)) for score, node, end in best])
        return results

    def prompt_indices(self) -> Array:
        """Return the prompt that each live row belongs to."""
        with self._lock:
            return np.array([prompt for prompt, _ in self._live()], np.int64)

    def sequences(self) -> list[Array]:
        """Return the live rows, prompt included."""
        with self._lock:
            rows = zip(self._live(), self._generated(), strict=True)
            return [np.concatenate([self._prompts[prompt], tokens]) for (prompt, _), tokens in rows]

    def results(self) -> list[list[Generation]]:
        """Return each prompt's finished sequences so far, best first.

        There are fewer than `num_return_sequences` if bans or forced words left no more. A prompt
        that is done without a sequence that holds the forced words gives a RuntimeWarning.
        """
        return self._results_of(range(len(self._prompts)))

    def _results_of(self, prompts: Sequence[int]) -> list[list[Generation]]:
        with self._lock:
            finished = self._finished(prompts)
            results = [[self._generation(*sequence) for sequence in best] for best in finished]
            without_any = [
                prompt for prompt, best in zip(prompts, results, strict=True) if not best
            ]
            live = set(self.prompt_indices().tolist()) if without_any else set()
        empty = [self._name(prompt) for prompt in without_any if prompt not in live]
        if empty and self._options.force_words_ids:
            warnings.warn(
                f"no sequence that holds all of force_words_ids fits in max_new_tokens, for "
                f"prompts {show(empty)}: they have no results. Raise max_new_tokens, and check "
                "that no ban or stop rules the words out.",
                RuntimeWarning,
                stacklevel=3,
            )
        return results

    def _name(self, prompt: int) -> int:
        return prompt

    def _generation(self, score: float, reason: FinishReason, nodes: Array) -> Generation:
        tops = [dict(step[row]) for step, row in zip(self._tops, nodes["row"], strict=False)]
        reports = Reports(self._raw(nodes), nodes["processed"].tolist(), tops)
        bare = Generation(nodes["token"].tolist(), reason, score)
        return self._reporting.generation(bare, reports)

    def _raw(self, nodes: Array) -> list[float]:
        return list(nodes["raw"].tolist())

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            steps, standings = self._tree.standings()
            options = dataclasses.asdict(self._options)
            states = list(map(user_stages.stored, self._memories))
            versioned = {"format_version": 2, "keys": self._tree.keys(), "states": states}
            if self._options.replacement and not any(states) and self._reporting.kind != "both":
                versioned = {"format_version": 1}
                del options["replacement"]
            return {
                **versioned,
                "options": options,
                **core.stored_rows(self._origins),
                "nodes": self._tree.nodes(),
                "steps": steps,
                "standings": standings,
                "stop_fn": self._stop_fn,
                "logprobs": self._reporting.kind,
                "top_logprobs": self._reporting.top,
                "tops": list(self._tops),
            }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = without_version(state, FORMAT_VERSION, "this BeamSearch")
        with damaged("BeamSearch"):
            reporting = Reporting.checked(state["logprobs"], state["top_logprobs"], beams=True)
            options = BeamOptions(**state["options"])
            self._start(core.restored_rows(state), options, reporting, state["stop_fn"])
            nodes = state["nodes"], state.get("keys", b"")
            self._tree.restore(*nodes, state["steps"], state["standings"])
            states = state.get("states", [()] * len(self._tree))
            self._memories = list(map(user_stages.restored, states))
            if len(self._memories) != len(self._tree):
                raise ValueError("its stages' states do not fit its beams")
            self._tops = [[dict(row) for row in step] for step in state["tops"]]
            if len(self._tops) != (state["steps"] if self._reporting.top else 0):
                raise ValueError("its top logprobs do not fit its steps")


def _extended(rows: list[_Tokens], tokens: Array, parents: Array) -> list[_Tokens]:
    """Return the rows of the next step. A row's first child takes it over, and others copy it."""
    children, taken = [], set()
    for parent in parents.tolist():
        children.append(rows[parent][:] if parent in taken else rows[parent])
        taken.add(parent)
    for child, token in zip(children, tokens.tolist(), strict=True):
        child.append(token)
    return children
