/* The two calls of llama.cpp that take their settings as a struct. Those structs change often, so
 * this is compiled against the header of the build in use. */
#include "llama.h"

#include <stdio.h>

static void log_errors(enum ggml_log_level level, const char *text, void *user_data)
{
    (void)user_data;
    if (level == GGML_LOG_LEVEL_ERROR) {
        fputs(text, stderr);
    }
}

/* Load a GGUF file for the CPU. NULL on failure. */
struct llama_model *load_model(const char *path)
{
    llama_log_set(log_errors, NULL);
    llama_backend_init();
    struct llama_model_params params = llama_model_default_params();
    params.n_gpu_layers = 0;
    return llama_model_load_from_file(path, params);
}

/* Make a context in which each sequence has room for `length` tokens, all of which may come in one
 * batch. NULL on failure. */
struct llama_context *new_context(struct llama_model *model, uint32_t sequences, uint32_t length,
                                  int32_t threads)
{
    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = sequences * length;
    params.n_batch = params.n_ctx;
    params.n_seq_max = sequences;
    params.n_threads = threads;
    params.n_threads_batch = threads;
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
    return llama_init_from_model(model, params);
}
