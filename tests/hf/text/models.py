"""Tiny models for a tokenizer, of which one says what it is told to."""

from tests.hf.tiny import tiny_model


def random_model(tokenizer, model_type="llama", **generation):
    model = tiny_model(model_type, vocab_size=len(tokenizer), max_position_embeddings=512)
    for name, value in generation.items():
        setattr(model.generation_config, name, value)
    return model


def scripted_model(tokenizer, *texts, **generation):
    """Make a model that says `texts`, whatever it reads. `model.read` lists its inputs."""
    script = [token for text in texts for token in continuation(tokenizer, text)]
    model = random_model(tokenizer, **generation)

    def say_next(module, args, kwargs, output):
        if kwargs.get("cache", kwargs.get("past_key_values")) is None:
            module.read = []
        output.logits[..., script[len(module.read)]] += 1000
        module.read.append(kwargs["input_ids"][0].tolist())

    model.register_forward_hook(say_next, with_kwargs=True)
    return model


def continuation(tokenizer, text):
    skip = len(tokenizer.encode("a"))
    return tokenizer.encode("a" + text)[skip:]
