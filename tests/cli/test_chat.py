import io
import sys

import decoders
import numpy as np
import pytest
from decoders import bigrams, greedy, save

import wgpu_runtime as wr
from wgpu_runtime import cli


@pytest.fixture
def chat(tmp_path, monkeypatch, capsys):
    """Runs the command on the model in `tmp_path`. Gives its status, its lines and its errors."""
    save(tmp_path, decoders.optimum())
    monkeypatch.setattr("warnings.formatwarning", None)

    def call(*arguments, typed="", is_terminal=False):
        monkeypatch.setattr(sys, "argv", ["wgpu-runtime", "chat", str(tmp_path), *arguments])
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        sys.stdin.isatty = lambda: is_terminal
        with pytest.raises(SystemExit) as caught:
            cli.main()
        out, err = capsys.readouterr()
        return caught.value.code, out.splitlines(), err

    return call


def reply(text, count=3):
    return " ".join(greedy(decoders.optimum(), f"<s> {text} </s> assistant", count))


def test_a_conversation_remembers_its_turns_until_it_is_cleared(chat):
    first = reply(opening := "system w6 </s> user w9")
    second = reply(f"{opening} </s> assistant {first} </s> user w20")
    result = chat("--system=w6", "--max-new-tokens=3", typed="w9\n\nw20\n/clear\nw9\n")
    assert result[:2] == (0, [first, second, first])


def test_ctrl_c_ends_a_reply_and_the_conversation_goes_on(chat, monkeypatch):
    peek, calls = wr.Worker.peek_output, []

    def interrupted_at_the_third_token(worker, name):
        calls.append(name)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return peek(worker, name)

    monkeypatch.setattr(wr.Worker, "peek_output", interrupted_at_the_third_token)
    first = reply("user w9", 2)
    second = reply(f"user w9 </s> assistant {first} </s> user w20")
    assert chat("--max-new-tokens=3", typed="w9\nw20\n")[:2] == (0, [first, second])
    calls.clear()
    assert chat("w9") == (130, [first], "")


def test_a_full_context_ends_a_script_but_not_a_conversation_at_a_terminal(chat):
    typed = "w9 " * decoders.CONTEXT + "\nw9\n"
    assert "InputError: The prompt has 604 tokens" in chat(typed=typed)[0]
    status, lines, errors = chat("--max-new-tokens=3", typed=typed, is_terminal=True)
    assert (status, lines[0]) == (0, f"> > {reply('user w9')}")
    assert "holds 600" in errors


def test_a_model_cannot_drive_the_terminal(chat, tmp_path):
    tokenizer = decoders.word_tokenizer().to_str().replace("w10", "\\u001b]0;title")
    save(tmp_path, bigrams(np.eye(40)[[10] * 40]), {"tokenizer.json": tokenizer})
    assert chat("w9", "--max-new-tokens=1")[1] == ["\\x1b]0;title"]
