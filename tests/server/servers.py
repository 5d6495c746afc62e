"""`qruntime serve` on a thread of the test's own process, on loopback, with tiny models."""

import contextlib
import http.client
import json
import threading
import time
from urllib.parse import urlsplit

import openai
import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import qruntime as qr
from qruntime._cli.main import _parser
from qruntime._cli.serve import open_server
from tests.optimize.families import SIZES, randomized

END = 256
TEMPLATE = (
    "{% for t in tools or [] %}{{ t.function.name }}?{% endfor %}"
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{% for c in m.tool_calls or [] %}"
    "<tool_call>{{ c.function.name }}{{ c.function.arguments.city }}{% endfor %};{% endfor %}a:"
    "{% if enable_thinking %}<think>\n{% endif %}"
)


def byte_tokenizer(template=TEMPLATE, specials=(), **options):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(["<end>", *specials])
    return tf.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", chat_template=template, **options)


def saved(folder, model=None, tokenizer=None):
    torch.manual_seed(0)
    config = tf.LlamaConfig(**SIZES | dict(vocab_size=288, max_position_embeddings=4096))
    model = randomized(model or tf.LlamaForCausalLM(config))
    qr.quantize_model(model, "w8a8", method="round")
    qr.save(model, folder, tokenizer=tokenizer or byte_tokenizer())
    return str(folder)


class Served:
    def __init__(self, server, name, key):
        self.server, self.name = server, name
        self.client = openai.OpenAI(base_url=server.url, api_key=key, max_retries=0, timeout=120)

    def chat(self, text="Hello", **options):
        messages = [{"role": "user", "content": text}]
        defaults = dict(model=self.name, messages=messages, max_tokens=12, temperature=0)
        return self.client.chat.completions.create(**defaults | options)

    def text(self, text="Hello", **options):
        return self.chat(text, **options).choices[0].message.content

    def connect(self):
        return http.client.HTTPConnection(urlsplit(self.server.url).netloc, timeout=120)

    def send(self, path, body=None, **headers):
        """The status and the text of the response, for what the `openai` client would not send."""
        with contextlib.closing(self.connect()) as connection:
            data = json.dumps(body) if isinstance(body, dict) else body
            connection.request("GET" if body is None else "POST", path, data, headers)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def metric(self, name):
        lines = self.send("/metrics")[1].splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"qruntime_{name} "))

    def wait_for(self, name, value):
        for _ in range(10_000):
            if self.metric(name) == value:
                return
            time.sleep(0.005)
        raise AssertionError(f"{name} stays at {self.metric(name)}")


@contextlib.contextmanager
def serving(folder, *flags, key="none"):
    command = ["serve", str(folder), "--port", "0", *flags]
    server, _ = open_server(_parser(command).parse_args(command))
    (thread := threading.Thread(target=server.run)).start()
    try:
        with (served := Served(server, str(folder), key)).client:
            yield served
    finally:
        server.stop()
        thread.join()
