"""What the server refuses, and how it bears clients that misbehave."""

import json
import signal
import subprocess
import sys

import openai
import pytest

from qruntime._cli.main import main
from qruntime._engine.sampling import Sampler
from qruntime._server import gate, worker
from tests.server.servers import serving

CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
ENDLESS = dict(max_tokens=4000, extra_body={"ignore_eos": True})
TOOL = {"type": "function", "function": {"name": "f", "strict": True}}


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


def saying(content):
    return {"messages": [{"role": "user", "content": content}]}


REFUSED = [
    ({"model": "another"}, 404, "only the model"),
    ({"web_search_options": {}}, 400, "web_search_options is not supported"),
    ({"modalities": ["audio"]}, 400, "modalities"),
    ({"temperature": -1}, 400, "temperature"),
    ({"max_tokens": 0}, 400, "max_tokens"),
    ({"n": 129}, 400, "n: "),
    ({"messages": []}, 400, "messages"),
    ({"messages": [{"role": "user"}]}, 400, "needs content"),
    ({"logit_bias": {"288": 1}}, 400, "from 0 to 287"),
    ({"top_logprobs": 2}, 400, "needs logprobs"),
    ({"tools": [TOOL]}, 400, "strict"),
    ({"tool_choice": "required"}, 400, "not among the tools"),
    ({"chat_template_kwargs": {"chat_template": "x"}}, 400, "cannot set chat_template"),
    (saying([{"type": "input_audio"}]), 400, "messages.0.content.0.type"),
    (saying([{"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}]), 400, "reads no images"),
    (saying("a" * 5000), 400, "context holds 4096"),
    (saying("a" * 300_000), 400, "characters"),
    (with_schema({"type": "array", "uniqueItems": True}), 400, "uniqueItems"),
    (with_schema({"type": "integer", "minimum": 2, "maximum": 1}), 400, "schema"),
    (with_schema({"const": "a" * 200_000}), 400, "over the limit"),
    (b"{", 400, "not JSON"),
    (b"[]", 400, "JSON object"),
    (b'{"temperature": NaN}', 400, "not JSON"),
    (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400, "not JSON"),
    (b"[" * 5000, 400, "not JSON"),
    (b"[" + b"0," * (1 << 20) + b"0]", 413, "commas"),
]


def test_refusals_have_openais_form_and_harm_no_other_request(served):
    right = served.text()
    for change, status, message in REFUSED:
        found, text = served.send(CHAT, HELLO | change if isinstance(change, dict) else change)
        error = json.loads(text)["error"]
        assert found == status and message in error["message"] and error.keys() == {"message", "type", "param", "code"}
    for path, body in (("/v1/completions", {"prompt": [288]}), ("/v1/embeddings", {"input": "a"}), ("/docs", None)):
        assert json.loads(served.send(path, body)[1])["error"]["type"] == "invalid_request_error"
    assert served.text(user="me", store=False, stop=None, extra_body={"best_of": 1}) == right


def test_a_large_body_is_refused_before_it_is_read(served, monkeypatch):
    assert served.send(CHAT, b"", **{"Content-Length": str(1 << 40)})[0] == 413
    monkeypatch.setattr(gate, "MAX_BODY_BYTES", 100)
    assert served.send(CHAT, iter([b" " * 60] * 2))[0] == 413


def test_a_failure_reaches_only_its_own_client(served, monkeypatch):
    monkeypatch.setattr(Sampler, "choose", lambda *_: 1 / 0)
    with pytest.raises(openai.InternalServerError, match="ZeroDivisionError"):
        served.chat(temperature=1)
    with pytest.raises(openai.APIError, match="ZeroDivisionError"):
        list(served.chat(temperature=1, stream=True))
    assert served.chat().usage.completion_tokens == 12


def test_without_a_key_it_serves_only_this_machine(served, folder, capsys):
    assert served.send(CHAT, HELLO, Host="localhost:1", Origin="http://localhost:3000")[0] == 200
    assert served.send(CHAT, HELLO, Host="site.invalid")[0] == served.send(CHAT, HELLO, Origin="null")[0] == 403
    for flags in (["--host", "0.0.0.0"], ["--host", ""], ["--host", "0.0.0.0", "--api-key", ""]):
        assert main(["serve", folder, *flags]) == 1 and "key" in capsys.readouterr().err


def test_the_key_the_queue_leaving_clients_and_the_shutdown(folder, monkeypatch):
    monkeypatch.setattr(gate, "MAX_ANSWERS", 2)
    monkeypatch.setattr(worker, "GRACE_SECONDS", 0)
    with serving(folder, "--api-key", "secret", "--draft", "none", key="secret") as served:
        assert served.send("/health")[0] == 200
        assert served.send("/metrics")[0] == served.send(CHAT, HELLO, Authorization="Bearer secreT")[0] == 401
        send = served.send
        monkeypatch.setattr(served, "send", lambda path: send(path, Authorization="Bearer secret"))
        stream, waiting = served.chat(stream=True, **ENDLESS), served.connect()
        endless = json.dumps(HELLO | {"max_tokens": 4000, "ignore_eos": True})
        waiting.request("POST", CHAT, endless, {"Authorization": "Bearer secret"})
        served.wait_for("requests_running", 2)
        with pytest.raises(openai.RateLimitError):
            served.chat()
        stream.close()
        waiting.close()
        served.wait_for('requests_total{finish_reason="cancelled"}', 2)
        served.wait_for("cache_bytes", 0)
        stream = served.chat(stream=True, **ENDLESS)
        served.server.stop()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)


@pytest.mark.full
@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to send")
def test_sigterm_ends_it_cleanly(folder):
    command = [sys.executable, "-m", "qruntime", "serve", folder, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(word for line in process.stderr for word in line.split() if word.startswith("http://"))
            client = openai.OpenAI(base_url=url, api_key="none")
            stream = client.chat.completions.create(model=folder, stream=True, **HELLO)
            process.send_signal(signal.SIGTERM)
            assert list(stream)[-1].choices[0].finish_reason and process.wait(60) == 0 and not process.stderr.read()
        finally:
            process.kill()
