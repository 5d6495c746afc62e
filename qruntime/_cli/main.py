"""Parse the command line, run one subcommand, and print its result as text or JSON."""

import argparse
import atexit
import contextlib
import gc
import importlib
import io
import json
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import qruntime
from qruntime._errors import printable

COMMANDS = ("doctor", "generate", "chat", "serve", "quantize", "compare", "bench", "check-backend")

# The library's advice names the keywords of `quantize_model`, and a command's user needs the flags.
_FLAGS = {
    "bits_per_weight=": "--bits-per-weight ",
    "calibration=": "--calibration ",
    "method=": "--method ",
    "overrides=": "--override flags ",
    "rotate=True": "--rotate",
    "skip=": "--skip ",
}
_KEYWORD = re.compile(rf"(?<!\S)({'|'.join(_FLAGS)})")


def _one_line(message: object) -> str:
    return printable(" ".join(_KEYWORD.sub(lambda found: _FLAGS[found[0]], str(message)).split()))


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def _parser(argv: Sequence[str] = ()) -> argparse.ArgumentParser:
    """Only the command that is named is imported."""
    parser = _Parser(prog="qruntime", description=qruntime.__doc__)
    parser.add_argument("--version", action="version", version=f"qruntime {qruntime.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in argv[:1] if argv and argv[0] in COMMANDS else COMMANDS:
        module = importlib.import_module(f"qruntime._cli.{name.replace('-', '_')}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print the result as JSON, and nothing else")
        command.set_defaults(command=module)
    return parser


@contextlib.contextmanager
def _printable_diagnostics() -> Iterator[None]:
    """Escape control codes in warnings and logs, which may quote a file. Progress bars need theirs on the stream."""
    format_warning, make_record = warnings.formatwarning, logging.getLogRecordFactory()

    def printable_record(*arguments: Any, **options: Any) -> logging.LogRecord:
        record = make_record(*arguments, **options)
        with contextlib.suppress(TypeError, ValueError):  # logging itself reports a message that does not format.
            record.msg, record.args = printable(record.getMessage()), None
        return record

    def short_warning(message: Warning | str, *_: Any, **__: Any) -> str:
        """A file and a line of source mean nothing to someone who ran a command."""
        return f"qruntime: warning: {_one_line(message)}\n"

    warnings.formatwarning = short_warning
    logging.setLogRecordFactory(printable_record)
    try:
        yield
    finally:
        warnings.formatwarning = format_warning
        logging.setLogRecordFactory(make_record)


def main(argv: Sequence[str] | None = None) -> int:
    """A subcommand's `run` returns a JSON-ready dict; `"ok": False` in it makes the exit status 1."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Windows gives a pipe a code page, which lacks most characters.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    if argv is None:
        argv = sys.argv[1:]
        atexit.register(gc.freeze)  # Python's last collections would walk all of torch and transformers.
        if os.path.isdir("/sys/kernel/mm/transparent_hugepage"):  # Page faults are a fifth of a conversion's time.
            os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch reads it when it makes its first tensor.
    arguments = _parser(argv).parse_args(argv)
    try:
        with contextlib.redirect_stdout(sys.stderr if arguments.json else sys.stdout), _printable_diagnostics():
            result = arguments.command.run(arguments)
        print(json.dumps(result, indent=2) if arguments.json else printable(arguments.command.show(result)))
    except KeyboardInterrupt:
        print("qruntime: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # As in `qruntime doctor | head -1`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if os.environ.get("QRUNTIME_TRACEBACK"):
            raise
        cause = _one_line(error) or type(error).__name__
        print(f"qruntime: error: {cause}", file=sys.stderr)
        return 1
    return 0 if result.get("ok", True) else 1
