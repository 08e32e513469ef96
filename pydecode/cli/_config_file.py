"""``--config FILE``: each key becomes a keyword of the call, or is refused."""

import argparse
from collections.abc import Mapping
from typing import Any

from pydecode._inputs import json_files
from pydecode._rows.settings import FIELDS, refuse_stage_keywords
from pydecode.config import SamplingConfig
from pydecode.dialects import with_model_defaults
from pydecode.dialects._call import options_of_config
from pydecode.dialects._keys import ACTING, LACKING
from pydecode.dialects._translate import DIALECTS, entries, refuse_unknown, with_dialect

# A SamplingConfig refuses these, as it would sample otherwise without them.
_ONLY_IN_A_CALL = ACTING.keys() & LACKING.keys()


def keywords_of(path: str, arguments: argparse.Namespace) -> dict[str, Any]:
    """Return a file's `config` and the other keywords that it gives."""
    written = json_files.read(path)
    with json_files.blame(path):
        mapping, dialect = with_dialect(path, written, arguments.dialect)
    if arguments.model_defaults:
        mapping = with_model_defaults(
            mapping, dialect, arguments.model, revision=arguments.revision
        )
    with json_files.blame(path):
        settings = {key: value for key, value in mapping.items() if key not in _ONLY_IN_A_CALL}
        config = SamplingConfig.from_dict(settings, dialect)
        refuse_unknown(mapping, FIELDS)
        options = options_of_config(mapping, dialect)
        has_beams = "num_beams" in options and getattr(arguments, "num_beams", None) != 1
        # Only in transformers' dialect does a file say that its stages are not to run.
        if has_beams and not arguments.do_sample and dialect != "transformers":
            refuse_stage_keywords(_fields_named_in(written, dialect, config), "with num_beams")
    return {"config": config, **options}


def _fields_named_in(
    written: Mapping[str, object], dialect: str, config: SamplingConfig
) -> dict[str, object]:
    """Return the fields of a config that its file has, and not those that a dialect fills in."""
    names = [DIALECTS[dialect].renamed.get(key, key) for key, _ in entries(written)]
    return {name: getattr(config, name) for name in names if name in FIELDS}
