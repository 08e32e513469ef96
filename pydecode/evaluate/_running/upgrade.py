"""Going on with a run of pydecode 0.1, which cut to a top-k of 50 where nobody named one.

In such a run, ``top_k=50`` brings that default back. Unlike the keyword, a default does not turn
sampling on, and yields to a config's own top-k. Without it, the run goes on only if the cut acted
on no prompt.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from pydecode._engine.resolve import Defaults
from pydecode.dialects._dialect import is_greedy
from pydecode.evaluate._prompts.items import RunPrompt
from pydecode.evaluate._records.schema import RunRecord, RunSettings, StoredConfig
from pydecode.evaluate._running.spec import RunSpec

Options = Mapping[str, Any]  # the keywords of one config of a call

OLD_DEFAULT_TOP_K = 50


def asks_for_the_old_default(spec: RunSpec, earlier: RunRecord) -> bool:
    """Say whether a call has ``top_k=50`` for a config of 0.1 that the keyword would change."""
    stored = earlier["configs"]
    asking = {
        name: options
        for name, options in spec.configs.items()
        if name in stored and _has_old_top_k(options)
    }
    shows_the_default = any(map(_has_old_top_k, stored.values()))
    may_hide_the_default = any(
        _was_stored_without_stages(asking[name], stored[name]) for name in asking
    )
    all_fit = all(_fits_with_the_keyword(asking[name], stored[name]) for name in asking)
    return (shows_the_default or may_hide_the_default) and not all_fit


def restore_the_old_default(
    spec: RunSpec, earlier: RunRecord, without_keyword: Mapping[str, Options]
) -> None:
    """Make a call's ``top_k=50`` the default, given its configs as they are `without_keyword`."""
    spec.default_top_k = OLD_DEFAULT_TOP_K
    for name, options in spec.configs.items():
        stored = earlier["configs"].get(name)
        if stored is None or not _fits_with_the_keyword(options, stored):
            spec.configs[name] = dict(without_keyword[name])
            if _has_old_top_k(spec.configs[name]):  # in the config's own dict of keywords
                del spec.configs[name]["top_k"]


def without_idle_top_k(
    earlier: RunRecord,
    call: RunSettings,
    options: Mapping[str, Options],
    prompts: Iterable[RunPrompt],
) -> RunRecord:
    """Return a stored run without the top-k that the call lacks, and refuse if that cut acts.

    `options` holds the keywords of the call's configs. The `prompts` are read only if need be.
    """
    stored = earlier["configs"]
    losing_the_cut = [name for name in options if _loses_the_cut(name, earlier, call, options)]
    if not losing_the_cut:
        return earlier
    defaults = Defaults(stored=call["model"].get("generation_config") or {})
    for prompt in prompts:
        for name in losing_the_cut:
            if _old_default_acts({**options[name], **prompt.options}, defaults):
                raise _missing_top_k_error(name, is_stored=name in stored)
    uncut = {name: stored[name] | {"top_k": 0} for name in losing_the_cut if name in stored}
    return earlier | {"configs": stored | uncut}


def _loses_the_cut(
    name: str, earlier: RunRecord, call: RunSettings, options: Mapping[str, Options]
) -> bool:
    """Say whether a config of the call has no top-k, where release 0.1 gave it the default."""
    stored = earlier["configs"]
    if "top_k" in options[name] or call["configs"][name]["top_k"]:
        return False
    if name not in stored:  # it joins the run, and should be like those that it joins
        left_out = [stored[other] for other in stored if other not in options]
        return "config" not in options[name] and any(map(_samples_with_the_cut, left_out))
    if _was_stored_without_stages(options[name], stored[name]):
        generation_config = call["model"].get("generation_config")
        return generation_config is not None and "top_k" not in generation_config
    return _has_old_top_k(stored[name])


def _has_old_top_k(settings: Mapping[str, object]) -> bool:
    return settings.get("top_k") == OLD_DEFAULT_TOP_K


def _samples_with_the_cut(stored: StoredConfig) -> bool:
    return _has_old_top_k(stored) and not is_greedy(stored)


def _fits_with_the_keyword(options: Options, stored: StoredConfig) -> bool:
    """Say whether ``top_k=50`` as a keyword gives the stored config. It may turn sampling on."""
    names_a_temperature = "config" in options or "temperature" in options
    return _has_old_top_k(stored) and (names_a_temperature or not is_greedy(stored))


def _was_stored_without_stages(options: Options, stored: StoredConfig) -> bool:
    """Say whether a config was stored without its stages, which only a prompt can turn on."""
    is_beam_search = stored.get("num_beams", 1) > 1 and not stored.get("do_sample")
    return "config" not in options and (is_beam_search or options.get("do_sample") is False)


def _old_default_acts(keywords: Options, defaults: Defaults) -> bool:
    """Say whether the old default would act on a prompt that has these keywords."""
    config = keywords.get("config")
    if "top_k" in keywords or not defaults.should_sample(config, keywords):
        return False
    settings = dict(keywords) if config is None else {**config.to_dict(), **keywords}
    # A user's stage may come before the temperature, and sees what the cut has left.
    return not is_greedy(settings) or bool(settings.get("order"))


def _missing_top_k_error(name: str, *, is_stored: bool) -> ValueError:
    fix = "name another output" if is_stored else f"--top-k 0 (top_k=0) to run {name!r} without it"
    return ValueError(
        "the output's run samples with top_k=50, which pydecode 0.1 applied where no top_k was "
        f"named. The config {name!r} would now have no such cut. "
        f"Pass --top-k 50 (in Python, top_k=50) to go on as before, or {fix}."
    )
