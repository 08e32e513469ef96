"""Rollouts of several turns for TRL's GRPOTrainer: the model learns to use calculator.py's tool.

A rollout grows as token ids. Decoding a turn and tokenising the conversation again can give other
ids, and the trainer would then learn from tokens that were never sampled.

Run it with: python examples/rollouts.py
"""

import argparse
import dataclasses
import random
import re
from concurrent.futures import ThreadPoolExecutor

import torch
from calculator import INSTRUCTIONS, assistant, tool_result, user
from datasets import Dataset
from problems import problem
from trl import GRPOConfig, GRPOTrainer

import pydecode


@dataclasses.dataclass
class Rollout:
    """One episode. Its fields have the names that TRL knows, and it hands `reply` to the reward."""

    prompt_ids: list[int]
    completion_ids: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)
    env_mask: list[int] = dataclasses.field(default_factory=list)  # 1 for a token of the model's
    reply: str = ""  # the model's last turn

    def add_turn(self, turn):
        self.completion_ids += turn.tokens
        self.logprobs += turn.logprobs
        self.env_mask += [1] * len(turn.tokens)
        self.reply = turn.reply or ""

    def add_feedback(self, ids):
        self.completion_ids += ids
        self.logprobs += [0.0] * len(ids)
        self.env_mask += [0] * len(ids)


def chat_text(trainer, messages):
    return trainer.processing_class.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True, **trainer.chat_template_kwargs
    )


def feedback_ids(trainer, feedback, last_token):
    """Return what the chat template puts between two turns of the model, around this feedback."""
    mark = "THE MODEL'S TURN"
    text = chat_text(trainer, [user("?"), assistant(mark), user(feedback)]).split(mark, 1)[1]
    ids = trainer.processing_class.encode(text, add_special_tokens=False)
    return ids[1:] if ids[0] == last_token else ids  # the model has closed its turn itself


def play(engine, trainer, messages, seed, environment):
    """Let the model and the environment take turns, until either is done or the tokens run out."""
    arguments = trainer.args
    config = pydecode.SamplingConfig(  # which replaces the model's own settings
        temperature=arguments.temperature,
        top_k=arguments.top_k,
        top_p=arguments.top_p,
        min_p=arguments.min_p or 0,
        repetition_penalty=arguments.repetition_penalty,
    )
    prompt = chat_text(trainer, messages)
    rollout = Rollout(trainer.processing_class.encode(prompt, add_special_tokens=False))
    while True:
        [[turn]] = engine.complete(
            rollout.prompt_ids + rollout.completion_ids,
            config,
            max_new_tokens=arguments.max_completion_length - len(rollout.completion_ids),
            seed=seed,
            logprobs="processed",  # at the temperature, as the trainer's own are
        )
        rollout.add_turn(turn)
        feedback = environment(rollout.reply) if turn.finish_reason == "eos" else None
        if feedback is None:
            return rollout
        ids = feedback_ids(trainer, feedback, turn.tokens[-1])
        if len(rollout.completion_ids) + len(ids) >= arguments.max_completion_length:
            return rollout
        rollout.add_feedback(ids)


def rollout_func(prompts, trainer, environment=tool_result):
    """Return a rollout for each conversation. TRL has repeated each for the samples of its group.

    `environment` answers a turn of the model with a message, or with None to end the episode.
    """
    # The trainer seeds torch's generator for each process, and restores it from a checkpoint.
    seeds = torch.randint(2**62, [len(prompts)]).tolist()
    # An engine for each round leaves the memory of its KV cache to the backward pass.
    with (
        ThreadPoolExecutor(len(prompts)) as threads,
        pydecode.hf.Engine(trainer.model, trainer.processing_class) as engine,
    ):
        episodes = [
            threads.submit(play, engine, trainer, messages, seed, environment)
            for messages, seed in zip(prompts, seeds, strict=True)
        ]
        rollouts = [vars(episode.result()) for episode in episodes]
    return {field: [rollout[field] for rollout in rollouts] for field in rollouts[0]}


def is_right(reply, answer, **_):
    """Reward the model's last turn. TRL's `completions` also hold what the calculator said."""
    return [
        float(re.findall(r"-?\d+", text)[-1:] == [worked.split()[-1]])
        for text, worked in zip(reply, answer, strict=True)
    ]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--output", default="grpo")
    arguments = parser.parse_args(argv)

    rng = random.Random(0)
    rows = [problem(rng, largest=999) for _ in range(200)]
    for row in rows:
        row["prompt"] = [*INSTRUCTIONS, user(row["question"])]
    config = GRPOConfig(
        arguments.output,
        max_steps=arguments.steps,
        num_generations=4,
        per_device_train_batch_size=4,
        max_completion_length=64,
        learning_rate=1e-5,
        bf16=False,
        disable_dropout=True,  # with which a model in training mode can be packed
        logging_steps=1,
        save_strategy="no",
    )
    dataset = Dataset.from_list(rows)
    GRPOTrainer(arguments.model, is_right, config, dataset, rollout_func=rollout_func).train()


if __name__ == "__main__":
    main()
