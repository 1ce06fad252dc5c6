import io
import logging
import sys

from corl_bench.utils.progress import show_progress


def test_progress_in_a_log_prints_once_per_minute_with_an_estimate_that_excludes_resumed_work(monkeypatch, capsys):
    now = 0.0
    for clock_path in ("time.monotonic", "rich.console.monotonic"):
        monkeypatch.setattr(clock_path, lambda: now)
    with show_progress("Run") as bar:
        for completed in (50, 60, 70):
            now += 25
            bar.update(completed, 100)
    assert capsys.readouterr().err == "Run\nRun: 70%, 0:01:15 left\n"


def test_live_bar_leaves_the_terminal_to_an_unfinished_line_and_returns_after_it(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(logging.root, "handlers", [handler := logging.StreamHandler()])
    with show_progress("Run"):
        logging.error("logged")
        for text in ("[/first]\n", "\r1/2", "\r2/2", "\n"):
            sys.stderr.write(text)
            sys.stderr.flush()
    before, after = terminal.getvalue().split("\r1/2\r2/2\n")
    assert "[/first]\nRun" in before and "Run" in after
    assert "logged\nRun" in before and handler.stream is terminal
