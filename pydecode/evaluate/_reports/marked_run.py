"""A run's records, read once and marked, by config and prompt."""

import dataclasses
import warnings
from bisect import bisect_left
from pathlib import Path

from pydecode._inputs.json_files import FilePath
from pydecode._inputs.scalars import show
from pydecode.evaluate._prompts.items import first_turn
from pydecode.evaluate._records.files import (
    CUT_OFF,
    Record,
    config_named,
    read_ranges,
    read_run,
    reply_of,
    run_path,
)
from pydecode.evaluate._records.saved import records_in
from pydecode.evaluate._reports.answers import Mark, Marker
from pydecode.evaluate._reports.measures import Marked


@dataclasses.dataclass
class Asked:
    """A prompt under one config. `row` is the id of its first turn."""

    row: str
    place: tuple[int, int]  # its index and its turn
    wanted: int  # how many samples the run makes of it
    samples: dict[int, Marked] = dataclasses.field(default_factory=dict)


class MarkedRun:
    """`configs` holds each config's prompts by id, and `stored` its settings, if they are known."""

    def __init__(self, output: FilePath, marker: Marker) -> None:
        self.path = path = Path(output)
        if path.is_dir() or not path.exists():
            raise FileNotFoundError(f"there is no file {path}. Name the output of a run.")
        # The records are often passed on without the file beside them.
        run = read_run(path) if run_path(path).exists() else {}
        self.marker = marker
        self.stored: dict[str, Record] = run.get("configs", {})
        self._order = read_ranges(run.get("indices", ""))
        found: dict[str, dict[str, Asked]] = {name: {} for name in self.stored}
        marker.survey(lambda: records_in(path))
        for record in records_in(path):
            self._add(found.setdefault(record["config"], {}), record, run)
        notes = marker.check()
        if marker.has_votes:
            for asked in (one for prompts in found.values() for one in prompts.values()):
                self._pool_votes(asked.samples)
        self.configs = {name: prompts for name, prompts in found.items() if prompts}
        if not self.configs:
            raise ValueError(f"{path} holds no records. Name the output of a run, as it wrote it.")
        self._warn_if_unfinished(found, run.get("totals", {}))
        for note in notes:
            warnings.warn(note, stacklevel=4)

    def _add(self, prompts: dict[str, Asked], record: Record, run: Record) -> None:
        key, sample, turn = str(record["id"]), record["sample"], record.get("turn")
        text = record["text"] if record["error"] is None else None
        reply = None if text is None else reply_of(record, run)
        settings = self.stored.get(record["config"], {}) | record["settings"]
        wanted = settings.get("num_return_sequences") or 1
        new = Asked(first_turn(key, turn), (record["index"], turn or 1), wanted)
        if sample in (samples := prompts.setdefault(key, new).samples):
            raise ValueError(f"{self.path} holds sample {sample} of {key!r} twice. Delete one.")
        is_cut_off = record.get("finish_reason") in CUT_OFF
        mark = self.marker.mark(record, reply) if self.marker.is_on else Mark()
        samples[sample] = Marked(text, reply, len(record["tokens"]), is_cut_off, mark)

    def _pool_votes(self, samples: dict[int, Marked]) -> None:
        marks = self.marker.pooled([one.mark for one in samples.values()])
        for (number, one), mark in zip(list(samples.items()), marks, strict=True):
            samples[number] = one._replace(mark=mark)

    def _warn_if_unfinished(self, configs: dict[str, dict[str, Asked]], totals: Record) -> None:
        every = {key: one for prompts in configs.values() for key, one in prompts.items()}
        places = {one.place[0] for one in every.values()}
        skipped = max(places) + 1 - len(places)  # an index is never passed over
        short = []
        for name, prompts in configs.items():
            has = sum(len(one.samples) for one in prompts.values())
            # For a run that has stored no totals, the other records show some of what is missing.
            least = (
                sum(one.wanted for one in prompts.values()) + len(every) - len(prompts) + skipped
            )
            if has < (total := totals.get(name, least)):
                short.append(
                    f"{show(name)} has {has} of {'at least ' * (name not in totals)}{total} records"
                )
        if short:
            others = f", and {len(short) - 1} more configs lack some" * (len(short) > 1)
            message = f"{self.path} is not finished: {short[0]}{others}. The run's command goes on."
            warnings.warn(message, stacklevel=4)

    def samples(self, *names: str) -> list[Marked]:
        """Return all samples of these configs, or of every one."""
        prompts = (one for name in names or self.configs for one in self.configs[name].values())
        return [sample for one in prompts for sample in one.samples.values()]

    def config(self, name: str | None) -> str:
        """Return the name that a config has here."""
        return config_named(name, list(self.configs), self.path)

    def texts(self, name: str | None) -> list[str | None]:
        """Return a config's replies in the order of prompts, turns and samples."""
        prompts = sorted(self.configs[self.config(name)].values(), key=lambda one: one.place)
        indices = [one.place[0] for one in prompts]
        moved = (
            place
            for part in self._order
            for place in range(bisect_left(indices, part.start), bisect_left(indices, part.stop))
        )
        in_order = (prompts[place] for place in dict.fromkeys([*moved, *range(len(prompts))]))
        samples = (one.samples[number] for one in in_order for number in sorted(one.samples))
        return [None if one.text is None else one.reply or "" for one in samples]
