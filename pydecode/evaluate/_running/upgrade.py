"""Going on with a run of pydecode 0.1, which cut to a top-k of 50 where nobody named one.

In such a run, ``top_k=50`` brings that default back. Unlike the keyword, a default does not turn
sampling on, and yields to a config's own top-k.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from pydecode._engine.resolve import Defaults
from pydecode.dialects._dialect import is_greedy
from pydecode.evaluate._prompts.items import Item
from pydecode.evaluate._records.files import Record
from pydecode.evaluate._running.spec import RunSpec

Options = Mapping[str, Any]

OLD_DEFAULT_TOP_K = 50


def is_from_0_1(run: Record) -> bool:
    """Say whether that release began a run."""
    return any(str(first.get("pydecode")).startswith("0.1.") for first in run["environments"][:1])


def asks_for_the_old_default(spec: RunSpec, earlier: Record) -> bool:
    """Say whether a call has ``top_k=50`` for a stored config that the keyword would change."""
    if not is_from_0_1(earlier):
        return False
    stored = earlier["configs"]
    asking = [
        n for n in spec.configs if n in stored and spec.configs[n].get("top_k") == OLD_DEFAULT_TOP_K
    ]
    had_the_default = any(
        config.get("top_k") == OLD_DEFAULT_TOP_K for config in stored.values()
    ) or any(_has_no_stages(spec.configs[name], stored[name]) for name in asking)
    return had_the_default and not all(_fits_as_given(spec.configs[n], stored[n]) for n in asking)


def restore_the_old_default(spec: RunSpec, earlier: Record, bare: Mapping[str, Options]) -> None:
    """Make a call's ``top_k=50`` the default. `bare` has its configs without that keyword."""
    spec.default_top_k = OLD_DEFAULT_TOP_K
    for name, options in spec.configs.items():
        stored = earlier["configs"].get(name)
        if stored is None or not _fits_as_given(options, stored):
            spec.configs[name] = {
                k: v for k, v in bare[name].items() if (k, v) != ("top_k", OLD_DEFAULT_TOP_K)
            }


def _fits_as_given(options: Options, stored: Record) -> bool:
    is_greedy_by_itself = is_greedy(stored) and options.keys().isdisjoint(("config", "temperature"))
    return stored.get("top_k") == OLD_DEFAULT_TOP_K and not is_greedy_by_itself


def _has_no_stages(options: Options, stored: Record) -> bool:
    """Say whether a config was stored without its stages, which only a prompt can turn on."""
    is_search = stored.get("num_beams", 1) > 1 and not stored.get("do_sample")
    return "config" not in options and (is_search or options.get("do_sample") is False)


def without_an_idle_cut(
    earlier: Record,
    run: Record,
    calls: Mapping[str, Options],
    prompts: Callable[[], Iterable[Item]],
) -> Record:
    """Return a stored run without the cut that the call lacks, and refuse if that cut acts."""
    old, model = earlier["configs"], run["model"].get("generation_config")
    left_out = [config for name, config in old.items() if name not in calls]
    had_the_cut = []
    for name, options in calls.items():
        if "top_k" in options or run["configs"][name]["top_k"]:
            continue
        if name not in old:
            had = "config" not in options and any(map(_samples_with_the_cut, left_out))
        elif _has_no_stages(options, old[name]):
            had = model is not None and "top_k" not in model
        else:
            had = old[name].get("top_k") == OLD_DEFAULT_TOP_K
        if had:
            had_the_cut.append(name)

    defaults = Defaults(stored=model or {})
    for prompt in prompts() if had_the_cut else ():
        for name in had_the_cut:
            if _is_cut({**calls[name], **prompt.options}, defaults):
                raise ValueError(_refusal(name, name in old))
    lifted = {name: old[name] | {"top_k": 0} for name in had_the_cut if name in old}
    return earlier | {"configs": old | lifted}


def _samples_with_the_cut(stored: Record) -> bool:
    return stored.get("top_k") == OLD_DEFAULT_TOP_K and not is_greedy(stored)


def _is_cut(keywords: Options, defaults: Defaults) -> bool:
    """Say whether the old default would act on a prompt that has these keywords."""
    config = keywords.get("config")
    settings = {**(config.to_dict() if config is not None else {}), **keywords}
    # A user's stage may come before the temperature, and sees what the cut has left.
    is_drawn = not is_greedy(settings) or settings.get("order")
    return bool("top_k" not in keywords and defaults.samples(config, keywords) and is_drawn)


def _refusal(name: str, is_stored: bool) -> str:
    fix = "name another output" if is_stored else f"--top-k 0 (top_k=0) to run {name!r} without it"
    return (
        "the output's run samples with top_k=50, which pydecode 0.1 applied where no top_k was "
        f"named. The config {name!r} would now have no such cut. "
        f"Pass --top-k 50 (in Python, top_k=50) to go on as before, or {fix}."
    )
