"""The ``pydecode`` command."""

import functools
import os
import signal
import sys
import warnings
from collections.abc import Sequence

from pydecode._rows.user_stages import message_of
from pydecode._version import __version__
from pydecode.cli import _explain, _generate, _info, _lm_eval, _report, _run
from pydecode.cli._parser import Parser, UsageError
from pydecode.cli._terminal import say, with_flags

__all__ = ["main"]

# Each has HELP, EXAMPLE, add_arguments(parser) and run(arguments).
_COMMANDS = {
    "generate": _generate,
    "explain": _explain,
    "run": _run,
    "report": _report,
    "lm-eval": _lm_eval,
    "info": _info,
}

# The library words these itself. Any other error is shown with its type.
_SELF_EXPLAINING = (ValueError, TypeError, OSError, ImportError)

_FAILED = 1
_BAD_USAGE = 2
_SIGNALLED = 128  # shells add the signal's number to this


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status.

    Parameters
    ----------
    argv : sequence of str, optional
        The arguments after the program's name; by default, those of this process.

    Examples
    --------
    >>> from pydecode.cli import main
    >>> status = main(["info"])
    version: ...
    """
    flags: list[str] = []  # of the command, for its messages to name in place of keywords
    try:
        arguments = _build_parser().parse_args(argv)
        flags = arguments.flags
        with warnings.catch_warnings():
            warnings.showwarning = functools.partial(_show_warning, flags)
            _COMMANDS[arguments.command].run(arguments)
        sys.stdout.flush()
    except UsageError as error:
        return _fail(with_flags(str(error), flags), _BAD_USAGE)
    except KeyboardInterrupt:
        return _fail("interrupted", _SIGNALLED + signal.SIGINT)
    except BrokenPipeError:
        # Python flushes stdout again as it exits, which would fail a second time.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _fail("the output pipe was closed", _SIGNALLED + signal.SIGPIPE)
    except Exception as error:
        if os.environ.get("PYDECODE_TRACEBACK") == "1":
            raise
        message = message_of(error)
        if not isinstance(error, _SELF_EXPLAINING):
            message = f"{type(error).__name__}: {message}"
        return _fail(with_flags(message, flags), _FAILED)
    return 0


def _build_parser() -> Parser:
    about = "Turn a language model's logits into text."
    parser = Parser(_generate.EXAMPLE, prog="pydecode", description=about)
    parser.add_argument("--version", action="version", version=f"pydecode {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, command in _COMMANDS.items():
        command_parser = commands.add_parser(
            name, help=command.HELP, description=command.HELP, example=command.EXAMPLE
        )
        command.add_arguments(command_parser)
        command_parser.set_defaults(flags=command_parser.known_flags())
    return parser


def _show_warning(flags: list[str], message: Warning | str, *where: object, **also: object) -> None:
    """Stand in for `warnings.showwarning`, without the file and the line."""
    say("warning", with_flags(str(message), flags))


def _fail(message: str, status: int) -> int:
    say("error", message)
    return status
