"""Every key of a config or a request that is no setting: it acts, is refused, or changes nothing.

They are those of transformers' generation config, and of requests to OpenAI, vLLM and llama.cpp.
A key that is in no table here, and that no dialect renames, is refused as unknown.
"""

from pydecode._inputs.call_options import options_taken_by
from pydecode._inputs.option_kinds import TakenBy
from pydecode.dialects import _readers as read
from pydecode.dialects._dialect import USE_A_MASK, Lacking
from pydecode.dialects._structure import STRUCTURE, structure_of

# Other libraries' names for an option, and ours.
_ALIASES = {
    "max_tokens": "max_new_tokens",
    "n_predict": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "max_output_tokens": "max_new_tokens",
    "n": "num_return_sequences",
    "n_cmpl": "num_return_sequences",
    "stop_strings": "stop",
    "reasoning_budget_start_tag": "thinking_start",
    "reasoning_budget_end_tag": "thinking_end",
    "instructions": "system",
}
_OPTION_OF_KEY = {name: name for name in options_taken_by(TakenBy.RUN)} | _ALIASES

# The keys that give options of the call, in any dialect, and what reads each.
ACTING: dict[str, read.Reader] = {
    **{key: read.declared(name, key) for key, name in _OPTION_OF_KEY.items()},
    **dict.fromkeys(STRUCTURE, structure_of),
    # What is reported. Requests have more forms for the first two than pydecode's calls have.
    "logprobs": read.logprobs,
    "top_logprobs": read.top_logprobs,
    "n_probs": read.top_logprobs,
    "post_sampling_probs": read.post_sampling_probs,
    # What the chat template reads.
    **dict.fromkeys(("tools", "functions"), read.tools),
    "documents": read.documents,
    "reasoning": read.reasoning,
    **dict.fromkeys(("reasoning_effort", "chat_template"), read.template_text),
    **dict.fromkeys(("add_generation_prompt", "continue_final_message"), read.template_switch),
    "enable_thinking": read.template_switch,
}

# Those that act beside the prompt in a row of prompts too.
COLUMN_KEYS = frozenset(
    key for key, name in _OPTION_OF_KEY.items() if name in options_taken_by(TakenBy.COLUMN)
)

# Only transformers' own loop applies these. The first two are options of a call on text too.
OF_TRANSFORMERS = {
    "guidance_scale": Lacking(1, "Remove it, and give it to the call."),
    "encoder_no_repeat_ngram_size": Lacking(0, "Remove it, and give it to the call."),
    "encoder_repetition_penalty": Lacking(1),
    "exponential_decay_length_penalty": Lacking(),
    "penalty_alpha": Lacking(0),
    "dola_layers": Lacking(),
    "watermarking_config": Lacking(),
    "remove_invalid_values": Lacking(False),
}

# Unless it is off, each is refused wherever settings are read.
LACKING = {
    **OF_TRANSFORMERS,
    # OpenAI and vLLM.
    "best_of": Lacking(1, "Remove it, draw that many samples, and keep the best by logprob."),
    "tool_choice": Lacking("auto", USE_A_MASK, also_off=("none",)),
    **dict.fromkeys(
        ("structural_tag", "allowed_token_ids", "guided_grammar", "grammar"),
        Lacking(fix=USE_A_MASK),
    ),
    **dict.fromkeys(("extra_args", "vllm_xargs", "trace_decode_token_ids"), Lacking()),
    "bad_words": Lacking(fix="Remove it, encode the words, and pass them as bad_words_ids."),
    "ignore_eos": Lacking(False, "Remove it, and set min_new_tokens to the length limit."),
    "include_stop_str_in_output": Lacking(
        False, "Remove it. The tokens of a result include the stop string.", changes="the text"
    ),
    "truncate_prompt_tokens": Lacking(None, "Remove it, and cut the prompt.", changes="the prompt"),
    "use_beam_search": Lacking(False, "Remove it, and set num_beams."),
    "watermarking": Lacking(False),
    # llama.cpp.
    **dict.fromkeys(
        ("n_indent", "t_max_predict_ms"), Lacking(0, also_off=(-1,), changes="the length")
    ),
    "reasoning_budget_message": Lacking(fix="Remove it, and start thinking_close with it."),
    # Samplers of other programs, and those that llama.cpp once had.
    **dict.fromkeys(("tfs", "tfs_z", "tail_free_sampling"), Lacking(1, keeps_best=True)),
    **dict.fromkeys(("top_a", "smoothing_factor"), Lacking(0, keeps_best=True)),
    **dict.fromkeys(("cfg_scale", "repetition_penalty_slope", "rep_pen_slope"), Lacking(1)),
    **dict.fromkeys(("temperature_last", "dynamic_temperature"), Lacking(False, keeps_best=True)),
    **dict.fromkeys(
        ("sampler_order", "sampler_priority"), Lacking(fix="Remove it, and pass order.")
    ),
    **dict.fromkeys(
        ("banned_tokens", "custom_token_bans"), Lacking(fix="Remove it, and pass suppress_tokens.")
    ),
    **dict.fromkeys(("logits_processor", "logits_processors", "banned_strings"), Lacking()),
    "skew": Lacking(0),
    "penalize_nl": Lacking(True),
}

_SCORE = "Remove it. pydecode.evaluate.score gives the logprobs of a text that you have."
_WRITE_OUT = "Remove it, and write out all that the model is to read."
_TEXT_ONLY = "Remove it: only text goes in and comes out."

# No sampler reads these, so they are refused only where the call is read.
LACKING_IN_CALL = {
    # transformers.
    "max_time": Lacking(fix="Remove it, and set max_new_tokens.", changes="the length"),
    "constraints": Lacking(fix="Remove it, and set force_words."),
    "cache_implementation": Lacking(only_on=("quantized",), changes="the logits"),
    **dict.fromkeys(
        ("output_scores", "output_logits"),
        Lacking(False, "Remove it, and set top_logprobs.", changes="the result"),
    ),
    **dict.fromkeys(
        ("output_attentions", "output_hidden_states"), Lacking(False, changes="the result")
    ),
    # OpenAI.
    "echo": Lacking(False, _SCORE, changes="the text"),
    "suffix": Lacking(
        fix="Remove it, and write the model's fill-in-the-middle tokens into the prompt.",
        changes="the prompt",
    ),
    "function_call": Lacking("auto", USE_A_MASK, also_off=("none",)),
    "parallel_tool_calls": Lacking(True, USE_A_MASK),
    "verbosity": Lacking("medium", "Remove it, and say so in the prompt.", changes="the prompt"),
    "modalities": Lacking(["text"], _TEXT_ONLY, changes="the result"),
    **dict.fromkeys(("audio", "image"), Lacking(fix=_TEXT_ONLY, changes="the result")),
    "moderation": Lacking(changes="the result"),
    "web_search_options": Lacking(fix=_WRITE_OUT, changes="the prompt", empty_is_off=False),
    **dict.fromkeys(
        ("previous_response_id", "conversation", "context_management"),
        Lacking(fix=_WRITE_OUT, changes="the prompt"),
    ),
    # vLLM.
    **dict.fromkeys(
        ("prompt_logprobs", "prompt_logprob_token_ids", "prompt_logprob_start"),
        Lacking(fix=_SCORE, changes="the result"),
    ),
    "logprob_token_ids": Lacking(fix="Remove it, and set top_logprobs.", changes="the result"),
    "add_special_tokens": Lacking(
        fix="Remove it. A chat template writes its own, and other text gets the tokenizer's.",
        changes="the prompt",
    ),
    **dict.fromkeys(
        ("prompt_embeds", "previous_input_messages"), Lacking(fix=_WRITE_OUT, changes="the prompt")
    ),
    "guided_whitespace_pattern": Lacking(),
    # llama.cpp.
    "lora": Lacking(fix="Remove it, and name the adapter as the model.", changes="the logits"),
    "generation_prompt": Lacking(fix=_WRITE_OUT, changes="the prompt"),
    "reasoning_budget_end_tags": Lacking(fix="Remove it, and set thinking_end."),
}

# The caller gives the model and the prompt.
GIVEN_APART = ("model", "prompt", "messages", "input")

IDLE = frozenset(
    (
        # Labels, accounts and queues.
        *("format_version", "transformers_version", "_from_model_config", "_commit_hash"),
        *("metadata", "user", "safety_identifier", "request_id", "session_id", "store"),
        *("service_tier", "priority", "background", "background_options", "access_programs"),
        *("storage_routing", "id_slot", "verbose"),
        # How a result is sent. Ours have their ids, their text and their thinking in any case.
        *("stream", "stream_options", "stream_interval", "sse_ping_interval", "output_kind"),
        *("return_dict_in_generate", "return_tokens", "return_token_ids", "return_progress"),
        *("return_tokens_as_token_ids", "return_token_offsets", "return_prompt_text"),
        *("return_weight_versions", "routed_experts_prompt_start", "timings_per_token"),
        *("response_fields", "include", "include_reasoning", "enable_response_messages"),
        *("detokenize", "flat_logprobs", "output_text_buffer_length", "skip_clone"),
        *("spaces_between_special_tokens", "chat_format", "chat_parser", "parse_tool_calls"),
        *("reasoning_format", "reasoning_in_content", "reasoning_control", "thinking_forced_open"),
        # Caches, and other ways to the same tokens.
        *("use_cache", "cache_config", "max_cache_len", "return_legacy_cache", "low_memory"),
        *("compile_config", "disable_compile", "continuous_batching_config", "prefill_chunk_size"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_salt"),
        *("skip_reading_prefix_cache", "kv_transfer_params", "ec_transfer_params"),
        *("cache_prompt", "n_cache_reuse", "backend_sampling", "guided_decoding_backend"),
        # Speculative decoding.
        *("prediction", "use_mtp", "speculation_type", "is_assistant", "num_assistant_tokens"),
        *("num_assistant_tokens_schedule", "assistant_confidence_threshold", "target_lookbehind"),
        *("assistant_early_exit", "assistant_lookbehind", "assistant_ensemble_weight"),
        *("prompt_lookup_num_tokens", "max_matching_ngram_size"),
        *(f"speculative.{name}" for name in ("n_max", "n_min", "p_min", "type", "ngram_size_n")),
        *(f"speculative.ngram_{name}" for name in ("size_m", "min_hits", "m_hits", "c_rate")),
        # These tune what is refused: a prompt that is too long, a grammar, pictures, hosted tools.
        *("truncation", "truncation_side", "n_keep", "n_discard"),
        *("grammar_lazy", "grammar_type", "grammar_triggers", "preserved_tokens"),
        *("media_io_kwargs", "mm_processor_kwargs", "mm_payload", "return_mm_kwargs"),
        "max_tool_calls",
        # The tokenizer and the model have these themselves, and vLLM derives its private ones.
        *("bos_token_id", "sep_token_id", "task_specific_params"),
        *("_eos_token_id", "_all_stop_token_ids", "_stop_token_ids_set", "_bad_words_token_ids"),
        *("_watermarking_skipped", "_detokenize_logprobs"),
    )
)

KNOWN = frozenset((*ACTING, *LACKING, *LACKING_IN_CALL, *GIVEN_APART, *IDLE))

# Names from flags and other programs, too unlike ours to be caught as misspelt.
OTHER_NAMES = {
    **dict.fromkeys(("temp", "greedy"), "temperature"),
    **dict.fromkeys(("typical", "typ_p"), "typical_p"),
    **dict.fromkeys(("rep_pen", "rep_penalty"), "repetition_penalty"),
    **dict.fromkeys(("rep_pen_range", "repetition_penalty_range"), "penalty_window"),
    **dict.fromkeys(("max_token", "max_new_token", "num_predict"), "max_new_tokens"),
    "stop_sequences": "stop",
    "nucleus": "top_p",
    "nsigma": "top_n_sigma",
    "mirostat_mode": "mirostat",
    "mirostat_lr": "mirostat_eta",
    "mirostat_ent": "mirostat_tau",
    "dry_range": "dry_window",
    "reasoning_budget": "thinking_budget",
    "xtc": "xtc_probability",
    "dry": "dry_multiplier",
}
