"""BeamSearch: the likeliest sequences of many prompts at once."""

import array
import dataclasses
import functools
import warnings
from collections.abc import Callable, Collection, Iterable, MutableSequence, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from pydecode import _core
from pydecode._inputs.array_like import ArrayLike
from pydecode._inputs.arrays import Array, like, read_logits, untraced
from pydecode._inputs.callables import check_callback
from pydecode._inputs.logits import Logits
from pydecode._inputs.scalars import show
from pydecode._inputs.stored import damaged, without_version
from pydecode._rows import core, user_stages
from pydecode._rows.beam_options import BeamOptions
from pydecode._rows.locks import lock_for
from pydecode._rows.reporting import Reporting, Reports
from pydecode._rows.settings import Configs, compiled, refuse_stage_keywords
from pydecode._rows.stop_functions import check_for_beams
from pydecode._rows.streams import Seed
from pydecode.logprobs import top_logprobs as best_logprobs
from pydecode.results import FinishReason, Generation, StopFn
from pydecode.runtime import open_blas

# Version 1, which is still read, has no "keys", no "states" and no `replacement` among its options.
FORMAT_VERSION = 2
# pd_node, pd_entry and pd_ending in csrc/beam/search.h. Pickles hold them as they are.
_NODE = np.dtype(
    [("parent", "<i4"), ("token", "<i4"), ("row", "<i4"), ("raw", "<f4"), ("processed", "<f4")]
)
_ENTRY = np.dtype([("value", "<f8"), ("node", "<i4"), ("ending", "<i4")])
_ENDINGS: dict[int, FinishReason] = {1: "eos", 2: "stop", 3: "length"}
_Tokens: TypeAlias = "array.array[int]"
# Given the row and the token of each of a step's candidates, says which of them end there.
_StopCheck = Callable[[Array, Array], ArrayLike]


class _FinishedSequence(NamedTuple):
    score: float
    reason: FinishReason
    nodes: Array  # of dtype _NODE, one for each generated token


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
        ``stop_fn(prompt_index, generated_tokens)`` says whether a candidate ends there. It gets
        no ``row``, since a candidate belongs to no sample.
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
        prompts: ArrayLike,
        config: Configs = None,
        *,
        num_beams: int,
        max_new_tokens: int | ArrayLike,
        length_penalty: float = 1.0,
        length_norm: str = "power",
        early_stopping: bool | str = False,
        num_return_sequences: int = 1,
        stop: ArrayLike | None = None,
        stop_fn: StopFn | None = None,
        renormalize_logits: bool = False,
        do_sample: bool = False,
        replacement: bool = True,
        seed: Seed = None,
        stream: int | ArrayLike | None = None,
        num_beam_groups: int = 1,
        diversity_penalty: float = 0.0,
        force_words_ids: ArrayLike | None = None,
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
        plan = core.RowPlan(
            config,
            settings,
            prompt=prompts,
            seed=seed,
            stream=stream,
            max_new_tokens=max_new_tokens,
        )
        self._start(plan.rows(len(plan.prompts)), options, reporting, stop_fn)

    def _start(
        self,
        origins: _core.Rows,
        options: BeamOptions,
        reporting: Reporting,
        stop_fn: StopFn | None,
    ) -> None:
        """Start a search from each of these rows, which hold a prompt and its settings."""
        check_callback("stop_fn", stop_fn)
        check_for_beams(stop_fn, options)
        config_for_beams = functools.cache(options.applied)  # most prompts share their config
        configs = [config_for_beams(config) for config in origins.each_config()]
        origins.configure([compiled(config) for config in configs])
        limits = core.numbers_of(origins)[:, core.LIMIT].tolist()
        for limit, config in set(zip(limits, configs, strict=True)):
            options.check_fits(limit, config)
        open_blas()
        # All sequences, as one tree of back-pointers. Its `standings` are the number of steps, and
        # for each prompt, or each group of one, its live and its finished beams as bytes of _ENTRY.
        self._tree = _core.BeamState(origins, **options.to_core())
        self._origins = origins
        self._prompts = origins.each_prompt()
        self._options = options
        self._reporting = reporting
        self._stop_fn = stop_fn
        self._lock = lock_for(self)
        self._asks_candidates = stop_fn is not None  # whether `_ends` is asked about each one
        self._top_logprobs: list[list[dict[int, float]]] = []  # for each step, of each row
        # The ``row.state`` of each live row's stages.
        self._memories: list[user_stages.Memory | None] = [None] * len(origins)
        # The live rows' generated tokens as of some step, so that not each step walks the tree.
        self._cached_tokens: list[_Tokens] = []
        self._cached_step = -1

    @property
    def done(self) -> bool:
        """Whether every prompt is done."""
        return not len(self._tree)

    @untraced
    def step(self, logits: ArrayLike, mask: ArrayLike | None = None) -> tuple[ArrayLike, ArrayLike]:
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
        self,
        logits: Logits | ArrayLike,
        mask: ArrayLike | None,
        stops: _StopCheck | None = None,
        names: Sequence[int] = (),
    ) -> tuple[Array, Array]:
        """Do `step`, with more `stops` than the search's own. Errors call the rows by `names`."""
        top_logprobs = self._best_tokens(logits) if self._reporting.top else None
        if self._asks_candidates:
            stops = self._stop_check(stops)
        memories = list(self._memories)  # the core writes to this, also in a step that fails
        tokens, parents = core.run(self._tree.step, logits, mask, stops, memories, names=names)

        if top_logprobs is not None:
            self._top_logprobs.append(top_logprobs)
        self._memories = [user_stages.latest(memories[parent]) for parent in parents.tolist()]
        # Whoever read the rows' tokens before this step will most likely read them after it.
        if self._cached_tokens and self._cached_step + 1 == self._steps_taken:
            self._cached_tokens = _extended(self._cached_tokens, tokens, parents)
            self._cached_step += 1
        return tokens, parents

    def _generated(self) -> list[_Tokens]:
        """Return each live row's generated tokens. The next step changes these arrays."""
        step = self._steps_taken
        if step != self._cached_step:
            self._cached_tokens = [
                array.array("q", self._path(node)["token"].tolist()) for _, node in self._live()
            ]
            self._cached_step = step
        return self._cached_tokens

    def _best_tokens(self, logits: Logits | ArrayLike) -> list[dict[int, float]]:
        """Return each row's best tokens with the model's own logprobs, before any guidance."""
        if isinstance(logits, Logits):
            unguided = logits if logits.unguided is None else logits.unguided
            logits = unguided.gathered()
        count = self._reporting.top
        tokens, logprobs = best_logprobs(read_logits(logits), count)
        tokens_by_row = tokens.reshape(-1, count).tolist()
        logprobs_by_row = logprobs.reshape(-1, count).tolist()
        return [
            dict(zip(row_tokens, row_logprobs, strict=True))
            for row_tokens, row_logprobs in zip(tokens_by_row, logprobs_by_row, strict=True)
        ]

    def _stop_check(self, other_check: _StopCheck | None) -> _StopCheck:
        """Return the check of this step's candidates: by `_ends`, and by any other check."""
        prompts = [prompt for prompt, _ in self._live()]
        generated = self._generated()

        def check(rows: Array, tokens: Array) -> ArrayLike:
            ends = [
                self._ends(prompts[row], row, generated[row], token)
                for row, token in zip(rows.tolist(), tokens.tolist(), strict=True)
            ]
            if other_check is None:
                return ends
            return np.logical_or(ends, other_check(rows, tokens))

        return check

    def _ends(self, prompt: int, row: int, generated: MutableSequence[int], token: int) -> bool:
        """Say whether a live row ends with this next token."""
        assert self._stop_fn is not None
        return bool(self._stop_fn(prompt, [*generated, token]))

    def _live(self) -> list[tuple[int, int]]:
        """Return the prompt and the last node of each row that the next step takes."""
        steps, standings = self._tree.standings()
        groups = self._options.num_beam_groups
        rows = []
        for index, (live_beams, _) in enumerate(standings):
            prompt, group = divmod(index, groups)
            if steps == 0 and group > 0:  # at first, all groups read the prompt's one row
                continue
            nodes = np.frombuffer(live_beams, _ENTRY)["node"].tolist()
            rows += [(prompt, node) for node in nodes]
        return rows

    def _nodes(self) -> Array:
        """Return all nodes of the tree, in the order in which the steps added them."""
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
        self._top_logprobs = list(self._top_logprobs)
        self._cached_tokens = []
        self._cached_step = -1

    def _finished(self, prompts: Iterable[int]) -> list[list[_FinishedSequence]]:
        """Return the best finished sequences of each of these prompts, best first."""
        _, standings = self._tree.standings()
        groups = self._options.num_beam_groups
        results = []
        for prompt in prompts:
            entries = []
            for _, finished in standings[prompt * groups : (prompt + 1) * groups]:
                entries += np.frombuffer(finished, _ENTRY).tolist()
            if groups > 1:  # each group's own are in order already
                entries.sort(key=lambda entry: -entry[0])  # by score
            best = [
                _FinishedSequence(score, _ENDINGS[ending], self._path(node))
                for score, node, ending in entries[: self._options.num_return_sequences]
            ]
            results.append(best)
        return results

    def prompt_indices(self) -> Array:
        """Return the prompt that each live row belongs to."""
        with self._lock:
            return np.array([prompt for prompt, _ in self._live()], np.int64)

    def sequences(self) -> list[Array]:
        """Return the live rows, prompt included."""
        with self._lock:
            return [
                np.concatenate([self._prompts[prompt], generated])
                for (prompt, _), generated in zip(self._live(), self._generated(), strict=True)
            ]

    def results(self) -> list[list[Generation]]:
        """Return each prompt's finished sequences so far, best first.

        There are fewer than `num_return_sequences` if bans or forced words left no more. A prompt
        that is done without a sequence that holds the forced words gives a RuntimeWarning.
        """
        return self._results_of(range(len(self._prompts)))

    def _results_of(self, prompts: Sequence[int]) -> list[list[Generation]]:
        """Do `results` for some of the prompts."""
        with self._lock:
            finished = self._finished(prompts)
            results = [[self._generation(sequence) for sequence in best] for best in finished]
            without_any = [
                prompt for prompt, best in zip(prompts, results, strict=True) if not best
            ]
            live = set(self.prompt_indices().tolist()) if without_any else set()
        ended_empty = [self._prompt_name(prompt) for prompt in without_any if prompt not in live]
        if ended_empty and self._options.force_words_ids:
            warnings.warn(
                f"no sequence that holds all of force_words_ids fits in max_new_tokens, for "
                f"prompts {show(ended_empty)}: they have no results. Raise max_new_tokens, and "
                "check that no ban or stop rules the words out.",
                RuntimeWarning,
                stacklevel=3,
            )
        return results

    def _prompt_name(self, prompt: int) -> int:
        """Return the number by which a warning calls a prompt."""
        return prompt

    def _generation(self, sequence: _FinishedSequence) -> Generation:
        nodes = sequence.nodes
        # A node knows the row of its step's logits that its token came from.
        steps = zip(self._top_logprobs, nodes["row"], strict=False)
        reports = Reports(
            raw=self._raw_logprobs(nodes),
            processed=nodes["processed"].tolist(),
            tops=[dict(best_by_row[row]) for best_by_row, row in steps],
        )
        bare = Generation(nodes["token"].tolist(), sequence.reason, sequence.score)
        return self._reporting.generation(bare, reports)

    def _raw_logprobs(self, nodes: Array) -> list[float]:
        """Return the model's own logprob of each token of a sequence."""
        return list(nodes["raw"].tolist())

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            steps, standings = self._tree.standings()
            return {
                "format_version": FORMAT_VERSION,
                "keys": self._tree.keys(),
                "states": [user_stages.stored(memory) for memory in self._memories],
                "options": dataclasses.asdict(self._options),
                **core.stored_rows(self._origins),
                "nodes": self._tree.nodes(),
                "steps": steps,
                "standings": standings,
                "stop_fn": self._stop_fn,
                "logprobs": self._reporting.kind,
                "top_logprobs": self._reporting.top,
                "tops": list(self._top_logprobs),
            }

    def __setstate__(self, stored: dict[str, Any]) -> None:
        state = without_version(stored, FORMAT_VERSION, "this BeamSearch")
        is_version_1 = stored["format_version"] == 1
        with damaged("BeamSearch"):
            reporting = Reporting.checked(state["logprobs"], state["top_logprobs"], beams=True)
            options = BeamOptions(**state["options"])
            self._start(core.restored_rows(state), options, reporting, state["stop_fn"])
            keys = b"" if is_version_1 else state["keys"]
            self._tree.restore(state["nodes"], keys, state["steps"], state["standings"])
            user_states = [()] * len(self._tree) if is_version_1 else state["states"]
            self._memories = [user_stages.restored(states) for states in user_states]
            if len(self._memories) != len(self._tree):
                raise ValueError("its stages' states do not fit its beams")
            self._top_logprobs = [[dict(row) for row in step] for step in state["tops"]]
            reported_steps = state["steps"] if self._reporting.top else 0
            if len(self._top_logprobs) != reported_steps:
                raise ValueError("its top logprobs do not fit its steps")


def _extended(rows: list[_Tokens], tokens: Array, parents: Array) -> list[_Tokens]:
    """Return the rows of the next step. A row's first child takes it over, and others copy it."""
    children = []
    taken = set()
    for parent in parents.tolist():
        children.append(rows[parent][:] if parent in taken else rows[parent])
        taken.add(parent)
    for child, token in zip(children, tokens.tolist(), strict=True):
        child.append(token)
    return children
