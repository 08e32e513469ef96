"""A tool loop as a program: the model may call a calculator before it answers.

Set it against the same model with no tool:

    python examples/problems.py large.jsonl.gz --count 24 --largest 9999
    pydecode run large.jsonl.gz --model HuggingFaceTB/SmolLM2-135M-Instruct --output tool.jsonl \
        --sweep program=examples/calculator.py:solve,examples/calculator.py:unaided \
        --max-new-tokens 64
    pydecode report tool.jsonl --answer answer --extract number
"""

import ast
import operator
import re
from fractions import Fraction

MAX_TOOL_CALLS = 4
# With no powers, the length of an expression bounds its numbers, and so its time.
MAX_CHARACTERS = 200
OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


# A small model learns the tool from examples. Its results come as the user's messages, which every
# chat template takes.
INSTRUCTIONS = [{"role": "system", "content": "Write calc(...) to use a calculator. Then answer."}]
WITHOUT_TOOL = []
for question, working, total in [
    ("Joe has 847 cards and gives away 269. How many cards does Joe have?", "847 - 269", "578"),
    ("Mia has 36 bags with 58 nuts in each. How many nuts does Mia have?", "36 * 58", "2088"),
    ("Sam has 415 shells and buys 97 more. How many shells does Sam have?", "415 + 97", "512"),
]:
    answer = f"The answer is {total}."
    INSTRUCTIONS += [user(question), assistant(f"calc({working})"), user(total), assistant(answer)]
    WITHOUT_TOOL += [user(question), assistant(f"{working} = {total}. {answer}")]


def value_of(node):
    """Work out a parsed expression, exactly. Nothing that the model wrote is run as code."""
    match node:
        case ast.Constant(int() | float() as number):
            return Fraction(str(number))
        case ast.UnaryOp(ast.USub(), operand):
            return -value_of(operand)
        case ast.BinOp(left, sign, right) if type(sign) in OPERATORS:
            return OPERATORS[type(sign)](value_of(left), value_of(right))
    raise SyntaxError("this is no arithmetic")


def calculate(expression):
    """Return an expression's value as text, or an error that the model can act on."""
    usage = f"Error: use only numbers, + - * / and brackets, in up to {MAX_CHARACTERS} characters."
    if len(expression) > MAX_CHARACTERS or not re.fullmatch(r"[0-9.+\-*/() ]+", expression):
        return usage
    try:
        value = value_of(ast.parse(expression.strip(), mode="eval").body)
    except SyntaxError:
        return usage
    except ZeroDivisionError:
        return "Error: division by zero."
    return str(value) if value.denominator == 1 else f"{float(value):.12g}"


def tool_result(reply):
    """Return what the calculator says to a reply, or None if the reply does not call it."""
    call = re.search(r"calc\((.*)\)", reply)
    return None if call is None else calculate(call[1])


def solve(row, lm):
    """Answer a row's question with the calculator."""
    messages = [*INSTRUCTIONS, user(row["question"])]
    for tool_calls in range(MAX_TOOL_CALLS + 1):
        reply = lm.complete(messages).reply or ""  # None if it was cut off while thinking
        result = tool_result(reply)
        if result is None:
            return {"text": reply, "tool_calls": tool_calls}
        messages += [assistant(reply), user(result)]
    return {"text": "", "tool_calls": MAX_TOOL_CALLS}  # it never came to an answer


def unaided(row, lm):
    """Answer a row's question in one call, after the same examples."""
    reply = lm.complete([*WITHOUT_TOOL, user(row["question"])])
    return {"text": reply.text, "tool_calls": 0}
