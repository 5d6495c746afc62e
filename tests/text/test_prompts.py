import copy
from concurrent.futures import ThreadPoolExecutor

import pytest

import qruntime as qr
from qruntime._text import templates
from qruntime._text.prompts import encode_chat, encode_text
from qruntime._text.templates import TemplateError, TemplateLimitError, render
from tests.checkpoints.gguf import files
from tests.checkpoints.gguf.models import TEMPLATE, TEXT, exported, tiny, tokenizer

QUESTION = [{"role": "user", "content": TEXT}]
LOOP = "{% for a in range(99999) %}" * 3 + "{% endfor %}" * 3
DOUBLING = "{% set n = namespace(s='ab') %}{% for i in range(40) %}{% set n.s = n.s ~ n.s %}{% endfor %}"


def with_template(template):
    changed = copy.deepcopy(tokenizer())
    changed.chat_template = template
    return changed


def test_it_gives_transformers_tokens():
    own = with_template("{{ bos_token }}{{ tools | tojson }}" + TEMPLATE)
    tools = [{"name": "é<"}]
    assert encode_chat(own, QUESTION, tools=tools) == own.apply_chat_template(QUESTION, tools=tools).input_ids


def test_threads_share_one_process():
    worker = templates.start_worker()
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda n: render("{{ messages[0].content }}", [{"content": f"{n}\n🦙"}]), range(40)))
    assert found == [f"{n}\n🦙" for n in range(40)] and templates.start_worker() is worker


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (LOOP, "seconds"),
        (DOUBLING, "memory"),
        ("{{ 'a' * 2000000 }}", "2,000,000 characters"),
        pytest.param("{{ 9 ** (9 ** 8) }}", "seconds", marks=pytest.mark.full),
        pytest.param("{{ 'a'.ljust(10 ** 9) }}", "memory", marks=pytest.mark.full),
    ],
    ids=range(5),
)
def test_a_template_past_a_limit_harms_no_later_one(template, cause, monkeypatch):
    if cause == "seconds":
        monkeypatch.setattr(templates, "MAX_SECONDS", 0.2)
    monkeypatch.setattr(templates, "MAX_BYTES", 64 << 20)
    with ThreadPoolExecutor(1) as pool, pytest.raises(TemplateLimitError, match=cause):
        pool.submit(render, template, QUESTION).result()
    monkeypatch.undo()
    assert render("{{ messages | length }}", QUESTION) == "1"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("rwkv-world", "only the name 'rwkv-world'"),
        ("{{ 'It is so.' }}", "leaves the user's message out"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{% for %}", "template failed"),
        ({"rag": TEMPLATE}, "no default chat template, only rag"),
    ],
)
def test_a_template_that_cannot_serve_is_refused(template, cause):
    with pytest.raises(TemplateError, match=cause):
        encode_chat(with_template(template), QUESTION)


@pytest.mark.parametrize("on_system", ["", "{{ raise_exception('no system role') }}"])
def test_a_system_message_is_never_lost(on_system):
    turn = "{% if m.role == 'system' %}" + on_system + "{% else %}[{{ m.content }}]{% endif %}"
    own = with_template("{% for m in messages %}" + turn + "{% endfor %}")
    assert (
        own.decode(encode_chat(own, [{"role": "system", "content": "Be brief."}, *QUESTION])) == f"[Be brief.\n{TEXT}]"
    )


@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_a_gguf_file_and_its_folder_get_one_first_token(start, tmp_path):
    file = exported(tiny(), tmp_path / "model.gguf", "pieces")
    files.changed(file, file, keys={"tokenizer.chat_template": start + TEMPLATE})
    qr.save(qr.load(file), tmp_path / "folder")
    bare = encode_chat(tokenizer("pieces"), QUESTION)  # As in transformers, this one leaves it to the template.
    for path in (file, tmp_path / "folder"):
        assert encode_chat(qr.load_tokenizer(path), QUESTION) == [1, *bare] and bare[0] != 1


def test_a_lone_surrogate_is_refused_by_name():
    with pytest.raises(ValueError, match="not UTF-8"):
        encode_text(tokenizer(), "caf\udce9")
    with pytest.raises(ValueError, match="not UTF-8"):
        encode_chat(with_template(TEMPLATE), [{"role": "user", "content": "caf\udce9"}])
