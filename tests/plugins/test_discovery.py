import json
import sys
import threading

import pytest
import torch

import qruntime as qr
from qruntime._cli.main import main
from qruntime.backend import API_VERSION, Backend

HOOK = "@hookimpl\ndef qruntime_backend():\n    "
BROKEN = {
    "import error": ("import a_library_that_is_missing", "No module named 'a_library_that_is_missing'"),
    "syntax error": ("def (", "SyntaxError"),
    "exits": ("raise SystemExit('no licence')", "no licence"),
    "hook raises": (HOOK + "raise OSError('the driver is too old')", "the driver is too old"),
    "misspelt hook": ("@hookimpl\ndef qruntime_backends(): ...", "qruntime_backends"),
    "unmarked hook": ("def qruntime_backend(): ...", "marked with @hookimpl"),
    "hook takes arguments": ("@hookimpl\ndef qruntime_backend(config): ...", "config"),
    "wrong answer": (HOOK + "return [Linear()]", "returned list"),
    "no version": (HOOK + "return Backend('bad', device_type='cpu', kernels=[])", "api_version"),
    "built-in name": (HOOK + "return Unavailable('reference', 'mine now')", "already provides"),
    "runs ops while loading": (HOOK + "__import__('qruntime').list_backends()", "while it is being loaded"),
    "reserved layout": (
        HOOK + "return Backend('bad', api_version=1, device_type='cpu', kernels=[], layouts=[Flipped('canonical')])",
        "already taken",
    ),
    "unavailable": (HOOK + "return Unavailable('bad', 'no such chip here')", "no such chip here"),
}


def statuses():
    return {backend.name: backend for backend in qr.list_backends()}


@pytest.mark.parametrize(("source", "reason"), BROKEN.values(), ids=BROKEN)
def test_a_broken_plugin_is_listed_and_breaks_nothing_else(install, install_backend, source, reason):
    install("bad", source)
    install_backend("good", priority=5)
    found = statuses()
    assert not found["bad"].available and reason in found["bad"].reason
    assert found["reference"].available and found["good"].available
    assert qr.explain(torch.ones(1, 8), qr.quantize(torch.ones(4, 8), "int8")).backend == "good"
    with pytest.raises(qr.BackendError, match="'bad' is not available"), qr.use_backend("bad"):
        pass


def test_a_broken_plugin_cannot_hide_a_built_in_backend(install):
    module = install("reference", "raise ValueError('oops')")
    found = statuses()
    assert found["reference"].available and "oops" in found[f"reference ({module})"].reason


def test_a_plugin_cannot_take_the_layout_name_of_another(install_backend):
    install_backend("first", layouts="[Flipped()]")
    install_backend("second", layouts="[Flipped()]")
    found = statuses()
    assert found["first"].available and "'flipped'" in found["second"].reason


def test_a_plugin_may_answer_nothing(install):
    install("quiet", HOOK + "return None")
    assert "quiet" not in statuses()


def test_doctor_reports_another_api_version(install_backend, capsys):
    install_backend("future", api_version=API_VERSION + 1, priority=5)
    message = f"plugin API version {API_VERSION + 1}, and this qruntime has version {API_VERSION}"
    main(["doctor"])
    assert message in capsys.readouterr().out
    main(["doctor", "--json"])
    assert message in json.dumps(json.loads(capsys.readouterr().out))
    assert qr.explain(torch.ones(1, 8), qr.quantize(torch.ones(4, 8), "int8")).backend != "future"


def test_a_backend_object_of_another_api_version_is_refused():
    old = Backend("old", api_version=0, device_type="cpu", kernels=[])
    with pytest.raises(qr.BackendError, match="API version 0"), qr.use_backend(old):
        pass


def test_threads_share_one_discovery(install):
    module = install("slow", "import time\nasked = []\n" + HOOK + "asked.append(time.sleep(0.05))")
    threads = [threading.Thread(target=qr.list_backends) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(sys.modules[module].asked) == 1


def test_discovery_starts_again_after_ctrl_c(install):
    source = "asked = []\n" + HOOK + "asked.append(1)\n    if len(asked) == 1: raise KeyboardInterrupt\n"
    install("interrupted", source + "    return Unavailable('interrupted', 'asked twice')")
    with pytest.raises(KeyboardInterrupt):
        qr.list_backends()
    assert statuses()["interrupted"].reason == "asked twice"
