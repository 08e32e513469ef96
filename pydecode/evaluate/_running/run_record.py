"""The run's record as a call leaves it: the call's settings, joined with those of earlier calls."""

import datetime
from collections.abc import Iterator

from pydecode.evaluate._records import changes, config_names
from pydecode.evaluate._records.files import as_ranges
from pydecode.evaluate._records.schema import Environment, RunRecord, RunSettings, StoredModel
from pydecode.evaluate._running.ledger import Ledger
from pydecode.evaluate._running.stored_run import template_tells_the_date


def resume_warnings(
    earlier: RunRecord, settings: RunSettings, environment: Environment
) -> Iterator[str]:
    """Yield what a call changes in a stored run that is allowed, but may be a surprise."""
    environments = earlier["environments"]
    if environments and environment not in environments:
        changed = changes.in_environment(environments[-1], environment)
        if changed:
            yield f"the model may round differently now: {changed}."
    yield from config_names.hidden_differences(earlier["configs"], settings["configs"])


def updated_run_record(
    earlier: RunRecord | None,
    settings: RunSettings,
    environment: Environment,
    ledger: Ledger,
    began: datetime.datetime,
) -> RunRecord:
    """Return the run's record after a call. It keeps the configs that the call leaves out."""
    model = settings["model"]
    configs = settings["configs"]
    environments = []
    if earlier is not None:
        model = _with_known_revisions(model, earlier["model"])
        if not earlier["configs"].keys() <= configs.keys():
            configs = earlier["configs"] | configs
        environments = list(earlier["environments"])
    if environment not in environments:
        environments.append(environment)
    totals = {name: ledger.records_needed(config) for name, config in configs.items()}
    run: RunRecord = {
        **settings,
        "model": model,
        "configs": configs,
        "indices": as_ranges(ledger.indices()),
        "totals": totals,
        "began": began.isoformat(),
        "environments": environments,
    }
    if not template_tells_the_date(settings):
        del run["began"]  # or two runs of one command would differ in their files
    return run


def _with_known_revisions(model: StoredModel, earlier: StoredModel) -> StoredModel:
    """Keep the commit of a model that came loaded this time, and so may not know it."""
    model = dict(model)
    if model["revision"] is None and model["name"] == earlier.get("name"):
        model["revision"] = earlier.get("revision")
    if "amateur" in model:
        model["amateur"] = _with_known_revisions(model["amateur"], earlier.get("amateur", {}))
    return model
