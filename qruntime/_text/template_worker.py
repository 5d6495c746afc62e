"""The process that renders chat templates. It is run as a script, and answers each line of JSON with another."""

import faulthandler
import json
import os
import signal
import sys
from typing import Any

_ORPHAN_SECONDS = 120


def _answer(render: Any, request: dict[str, Any]) -> dict[str, str]:
    try:
        (text,), _ = render(**request["arguments"])
    except MemoryError:
        return {"limit": "asked for more memory than there is"}
    except Exception as error:  # Whatever the template's own code raises.
        return {"error": (str(error) or type(error).__name__)[:1000]}
    if len(text) > request["max_characters"]:
        return {"limit": f"made {len(text):,} characters, and the limit is {request['max_characters']:,}"}
    return {"text": text}


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent.
    replies, sys.stdout = sys.stdout, sys.stderr
    modules: dict[str, Any] = sys.modules
    modules["torch"] = None  # transformers would import it for one annotation, which takes seconds.
    from transformers.utils.chat_template_utils import render_jinja_template

    print("{}", file=replies, flush=True)
    with open(os.devnull, "w") as nowhere:
        for line in sys.stdin:
            # If the parent is killed, nobody else ends a template that loops.
            faulthandler.dump_traceback_later(_ORPHAN_SECONDS, exit=True, file=nowhere)
            reply = _answer(render_jinja_template, json.loads(line))
            faulthandler.cancel_dump_traceback_later()
            print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
