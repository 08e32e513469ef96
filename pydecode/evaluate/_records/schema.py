"""The keys of the two stored files, in the order in which they are written.

docs/evaluations.md says what each key means. These types say what a run writes today. What is read
back is checked only in the keys that name it, and an earlier release wrote fewer keys.
"""

from typing import Any, Literal, NotRequired, TypedDict

FORMAT_VERSION = 1
CUT_OFF = ("length", "context")  # the finish reasons of a text that hit a limit
# The keys of a config that hold a function of the user's, besides the stages in its ``order``.
FUNCTION_KEYS = ("program", "stop_fn")

PromptId = str | int
# Every resolved setting of a config, as JSON. Its keys follow from the settings and call options.
StoredConfig = dict[str, Any]
# All that decides a model's logits, as JSON. Its keys depend on the kind of model.
StoredModel = dict[str, Any]


class StoredFunction(TypedDict):
    """What stands for a user's function in a stored config: its name and its fingerprint."""

    function: str
    source: str
    rest: str


class OptionalFields(TypedDict, total=False):
    """The keys that a record has only under some options."""

    score: float | None
    top_logprobs: list[dict[int, float]] | None
    processed_logprobs: list[float] | None
    kept_tokens: list[list[int]]
    negative_prompt_tokens: list[int]
    healed: bool


class PromptPiece(TypedDict, total=False):
    """A part of a call's prompt: new `ids`, or a stretch of an earlier call's prompt and tokens."""

    ids: list[int]
    call: int
    start: int
    stop: int


class StoredCall(OptionalFields, total=False):
    """One generation of a program, or one continuation that it had scored."""

    kind: Literal["complete", "score"]
    text: str | None
    finish_reason: str | None
    error: str | None
    logprob: float | None
    tokens: list[int]
    logprobs: list[float] | None
    is_greedy: bool | None
    settings: StoredConfig  # only those in which the call differs from its config
    stream: str | None
    prompt_pieces: list[PromptPiece]


class Record(OptionalFields):
    """One line of the output: a sample of a prompt under a config, or why there is none.

    In the file, the `OptionalFields` stand between `logprobs` and `index`. A program's record has
    its own fields there.
    """

    id: PromptId
    config: str
    sample: int
    text: str | None
    thinking: NotRequired[str | None]  # release 0.1 stored neither this nor `reply`
    reply: NotRequired[str | None]
    finish_reason: str
    error: str | None
    logprob: float | None
    tokens: list[int]
    logprobs: list[float] | None
    index: int
    turn: NotRequired[int]
    last_turn: NotRequired[int]  # in a program's record, if its row has several turns
    prompt: str | list[dict[str, Any]] | None  # a program's row may have none
    prompt_tokens: list[int]
    metadata: dict[str, Any]
    settings: StoredConfig  # only those in which the prompt differs from its config
    stream: str | None
    digest: str
    calls: NotRequired[list[StoredCall]]  # only a program's record has them


class Environment(TypedDict):
    """What can change the model's rounding without being a setting."""

    pydecode: str
    numpy: str
    torch: str
    transformers: str
    tokenizers: str
    python: str
    machine: str
    device: str | None
    runner: str
    kernels: str | None
    attention: str | None
    ray: NotRequired[str]


class RunSettings(TypedDict):
    """All that decides a run's records, apart from its prompts. A resume compares these."""

    seed: int
    stream_version: int
    model: StoredModel
    vocabulary: str
    tokenizer: NotRequired[dict[str, str]]
    chat: bool
    system: str | None
    chat_template: str | dict[str, str] | None
    chat_template_kwargs: dict[str, Any]
    logprobs: str
    top_logprobs: int
    kept_tokens: NotRequired[bool]
    template: NotRequired[str]
    configs: dict[str, StoredConfig]


class RunHistory(TypedDict):
    """What the calls of a run have added to its settings."""

    indices: NotRequired[str]
    totals: NotRequired[dict[str, int]]
    began: NotRequired[str]
    environments: list[Environment]


class RunRecord(RunSettings, RunHistory):
    """The run's own record, ``OUTPUT.run.json``, less its format version."""
