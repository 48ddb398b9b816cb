"""`rushlight chat`, through pipes and in a pseudo-terminal."""

import os
import pty
import re
import select
import subprocess
import sys
from contextlib import contextmanager
from urllib.request import HTTPErrorProcessor

import psutil
import pytest

from app.terminal.replies import ChatClient
from tests.support.models import engine_for
from tests.support.notices import WRONG_BASE, adapter_of_another_base
from tests.support.programs import free_port
from tests.support.puppets import Gate, record_requests
from tests.support.serving import eventually, serving, serving_models, user

CHAT = [sys.executable, "-m", "app", "chat"]
GREEDY = ["--temperature", "0", "--max-tokens", "8"]
ESCAPES = re.compile(r"\x1b\[[0-9;?]*[a-zA-Z]")


def piped(text, *arguments):
    given = text if isinstance(text, bytes) else text.encode()
    return subprocess.run([*CHAT, *map(str, arguments)], input=given, capture_output=True, timeout=120)


class Terminal:
    def __init__(self, descriptor):
        self._descriptor, self._unread = descriptor, ""

    def expect(self, wanted):
        while wanted not in ESCAPES.sub("", self._unread):
            assert select.select([self._descriptor], [], [], 60)[0], self._unread
            self._unread += os.read(self._descriptor, 65536).decode(errors="replace")
        self._unread = ESCAPES.sub("", self._unread).partition(wanted)[2]

    def type(self, keys):
        os.write(self._descriptor, keys.encode(errors="surrogateescape"))

    def ask(self, keys, then=None):
        self.expect(">>>")
        self.type(keys)
        if then:
            self.expect(then)


@contextmanager
def in_terminal(*arguments):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    line = [*CHAT, *map(str, arguments)]
    with subprocess.Popen(line, preexec_fn=lambda: os.login_tty(theirs), env=environment) as process:
        terminal = Terminal(ours)
        terminal.process = process
        try:
            yield terminal
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


@pytest.mark.parametrize("has_server", [True, False])
def test_piped_input_gets_one_plain_answer(client, tiny, has_server):
    ended = piped("\ufeffHello\r\n", client.url if has_server else tiny, *GREEDY)
    assert (ended.returncode, ended.stdout.decode()) == (0, client.text().removesuffix("\n") + "\n")


def test_a_mistake_gives_one_line(client):
    mistakes = {
        ("Hi", f"http://127.0.0.1:{free_port()}"): "Cannot reach",
        ("Hi", client.url, "--model", "other"): "is not served here",
        ("Hi", client.url, "--threads", "1"): "--threads shapes a server",
        ("Hi " * 2000, f"{client.url}/v1/"): "prompt is too long",
        ("", client.url): "input is empty",
        ("Hi", "./nothing", "--adapter", "a", "--adapter", "b"): "Give --adapter once",
        ("Hi", "./nothing"): "no file or folder",
    }
    for arguments, cause in mistakes.items():
        ended = piped(*arguments)
        [line] = ended.stderr.decode().splitlines()
        assert (ended.returncode, ended.stdout, cause in line) == (1, b"", True), line


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16", "utf-16-le"])
def test_piped_text_that_is_not_utf_8_is_named(client, encoding):
    for text in ("café\r\n", "Ça va"):
        ended = piped(text.encode(encoding), client.url)
        assert (ended.returncode, ended.stdout, b"not UTF-8" in ended.stderr) == (1, b"", True)


def test_plain_letters_in_utf_16_are_not_taken_for_utf_8(client):
    assert b"not UTF-8" in piped("Hello".encode("utf-16-le"), client.url).stderr


@pytest.mark.parametrize("flag", ["--config", "--chat-template", "--system-prompt", "--stop"])
def test_a_file_or_a_flag_that_is_not_utf_8_is_named(tiny, tmp_path, flag):
    content = 'system_prompt = "café"'.encode("latin-1")
    (tmp_path / "file").write_bytes(content)
    value = tmp_path / "file" if flag in ("--config", "--chat-template") else os.fsdecode(content)
    ended = piped("Hi", tiny, flag, value)
    [line] = ended.stderr.decode().splitlines()
    assert (ended.returncode, "UTF-8" in line) == (1, True), line


@pytest.mark.parametrize("names", [[], ["--served-name", "a", "--served-name", "b"]])
def test_the_adapter_answers_and_its_notice_is_shown(client, tiny, tmp_path, names):
    adapter = adapter_of_another_base(tmp_path, tiny)
    with serving_models(tiny, adapter) as both:
        expected = both.text(model="tuned")
    assert expected != client.text()
    ended = piped("Hello", tiny, "--adapter", adapter, *names, *GREEDY)
    assert ended.stdout.decode() == expected.removesuffix("\n") + "\n"
    assert WRONG_BASE in ended.stderr.decode()


def test_turns_editing_history_and_stopping(tiny, tmp_path):
    engine = engine_for(tiny, draft_tokens=0)
    requests = record_requests(engine)

    def last_prompt():
        return b"".join(engine.model.tokenizer.prompt_bytes(requests[-1].prompts[0])).decode(errors="replace")

    with serving(engine, api_key=("key",)) as client:
        arguments = [client.url, "--api-key", "key", "--data-dir", tmp_path, *GREEDY]
        with in_terminal(*arguments) as terminal:
            terminal.ask("irst\x01f\r", then="cut off")  # Ctrl-A goes to the start of the line
            terminal.ask("too long " * 400 + "\r", then="prompt is too long")
            terminal.ask("caf\udce9 au lait\r", then="not UTF-8")
            terminal.ask("two\x1b\rlines\r", then="cut off")
            assert re.search(r"(?s)user\nfirst<.*assistant.*user\ntwo\nlines<", last_prompt())
            assert "too long" not in last_prompt()

            terminal.ask("/new\r", then="new chat")
            gate, asked = Gate(engine), len(requests)
            terminal.ask("endless\r")
            eventually(lambda: len(requests) > asked)
            assert "first" not in last_prompt()
            terminal.type("\x03")
            terminal.expect("Stopped.")
            eventually(lambda: client.metric("requests_total", outcome="cancelled") == 1)
            gate.let()
            terminal.ask("\x04")
            assert terminal.process.wait(30) == 0

        with in_terminal(*arguments) as terminal:
            terminal.ask("\x12firs", then="first")  # Ctrl-R searches what earlier chats typed
    assert (tmp_path / "chat_history").stat().st_mode & 0o077 == 0


def test_ctrl_c_just_as_the_headers_arrive_stops_the_reply_on_the_server(tiny, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    engine = engine_for(tiny)
    gate = Gate(engine)
    with serving(engine) as client:
        chat = ChatClient(client.url, None, None, {})
        # urllib looks at the status before any `with` block has taken on the closing of the response.
        with monkeypatch.context() as patch:
            patch.setattr(HTTPErrorProcessor, "http_response", interrupt)
            with pytest.raises(KeyboardInterrupt):
                next(chat.reply(user("Hello")))
        eventually(lambda: client.metric("requests_total", outcome="cancelled") == 1)
        gate.let()


def test_ctrl_c_spares_the_chats_own_server_which_ends_with_it(tiny):
    with in_terminal(tiny, *GREEDY) as terminal:
        terminal.ask("half a thought\x03", then="half a thought")
        [server] = psutil.Process(terminal.process.pid).children()
        terminal.ask("Hello\r", then="cut off")
        terminal.ask("/exit\r")
        assert (terminal.process.wait(30), server.is_running()) == (0, False)
