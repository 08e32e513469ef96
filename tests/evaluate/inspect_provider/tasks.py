"""The tasks that the tests give to ``inspect eval``."""

import asyncio
from typing import Literal

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import ToolFunction, tool


@tool
def door():
    async def execute(side: Literal["left", "right"]):
        """Open a door.

        Args:
            side: Which one.
        """
        return f"Behind the {side} door is a goat."

    return execute


@solver
def wait_by_id(seconds):
    async def solve(state, generate):
        await asyncio.sleep(seconds[state.sample_id])
        return state

    return solve


def doors(seconds):
    """Two samples with one prompt, which begin at these times and must call a tool."""
    return Task(
        dataset=[Sample("Open a door.", target="goat", id=name) for name in seconds],
        solver=[
            wait_by_id(seconds),
            use_tools(door(), tool_choice=ToolFunction("door")),
            generate(),
        ],
        scorer=includes(),
        epochs=2,
    )


@task
def a_first():
    return doors({"a": 0, "b": 0.2})


@task
def b_first():
    return doors({"b": 0, "a": 0.2})
