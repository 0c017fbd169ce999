"""One progress bar for all the rounds of a `fit`."""

import shutil
import sys
import time
from collections.abc import Mapping
from typing import Any

import keras

_COUNTS = ("num_clients", "num_examples", "download_bytes", "upload_bytes", "val_num_examples")
_WIDTH = 20


class Progress(keras.callbacks.Callback):
    """Shows the progress of a `fit`.

    With `verbose=1` it is a bar, which is redrawn on a terminal and printed every few seconds elsewhere. With 2 it is a
    line per round.
    """

    def on_train_begin(self, logs: Any = None) -> None:
        self._began = self._first_done = time.monotonic()
        self._shown_at, self._done, self._length = float("-inf"), 0, 0
        self._metrics: dict[str, Any] = {}
        self._awaited, self._awaited_at = "", float("-inf")
        self._redraws = self.params["verbose"] == 1 and (sys.stdout.isatty() or "ipykernel" in sys.modules)
        if self._redraws:
            self._show(final=False)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._done += 1
        if self._awaited and self._redraws:
            self._shown_at = float("-inf")
        self._awaited = ""
        self._metrics.update(logs)  # validation results stay up until the next ones
        now = time.monotonic()
        if self._done == 1:
            self._first_done = now
        if self.params["verbose"] == 2:
            print(f"Round {epoch + 1}/{self.params['epochs']} - {self._times(False)} - {shown(logs)}", flush=True)
        elif self._done < self.params["rounds"] and now - self._shown_at >= (0.1 if self._redraws else 3):
            self._show(final=False)
            self._shown_at = now if self._done > 1 else self._shown_at  # the second round brings the first ETA

    def on_train_end(self, logs: Any = None) -> None:
        self._awaited = ""
        if self.params["verbose"] == 1:
            self._show(final=True)

    def waiting(self, clients: str, seconds: float) -> None:
        """Shows which clients the running round is waiting for. A log gets a new line when they change."""
        now = time.monotonic()
        pause = 0.5 if self._redraws else 3 if clients != self._awaited else 60
        if seconds < (1 if self._redraws else 3) or now - self._awaited_at < pause:
            return
        self._awaited, self._awaited_at = clients, now
        last = self.params["epochs"]
        number = last - self.params["rounds"] + self._done + 1
        self._print(
            f"Round {number:>{len(str(last))}}/{last} - waiting for {clients} - {_duration(seconds)}", final=False
        )

    def _times(self, final: bool) -> str:
        now, left = time.monotonic(), self.params["rounds"] - self._done
        if self._done < 2:  # the first round traces and compiles, and says nothing about the others
            return _duration(now - self._began) + (" - ETA ..." if left and not final else "")
        each = (now - self._first_done) / (self._done - 1)
        eta = f" - ETA {_duration(each * left)}" if left and not final else ""
        return f"{_duration(now - self._began)}{eta} - {f'{each * 1000:.0f}ms' if each < 1 else f'{each:.1f}s'}/round"

    def _show(self, final: bool) -> None:
        rounds, last = self.params["rounds"], self.params["epochs"]
        filled = _WIDTH * self._done // max(rounds, 1)
        count = f"Round {last - rounds + self._done:>{len(str(last))}}/{last}"
        line = f"{count} [{'=' * filled:.<{_WIDTH}}] {self._times(final)} - {shown(self._metrics)}".removesuffix(" - ")
        self._print(line, final)

    def _print(self, line: str, final: bool) -> None:
        if not self._redraws:
            print(line, flush=True)
            return
        if not final and sys.stdout.isatty():  # a line that wraps cannot be redrawn
            while len(line) >= shutil.get_terminal_size().columns and " - " in line and not self._awaited:
                line = line.rpartition(" - ")[0]
            line = line[: shutil.get_terminal_size().columns - 1]
        print(f"\r{line:<{self._length}}", end="\n" if final else "", flush=True)
        self._length = len(line)


def result_line(action: str, clients: int, metrics: Mapping[str, Any]) -> str:
    """Returns the line that `evaluate` and `reconstruct` print."""
    return f"{action} {clients:,} client{'s' * (clients != 1)} - {shown(metrics)}"


def shown(metrics: Mapping[str, Any]) -> str:
    """Formats the metrics that are single numbers. The counts of clients, examples and bytes are left out."""
    return " - ".join(
        f"{name}: {value}" if isinstance(value, int) else f"{name}: {value:{'.4f' if abs(value) >= 1e-3 else '.4g'}}"
        for name, value in metrics.items()
        if isinstance(value, int | float) and name not in _COUNTS and (not name.endswith("num_failed") or value)
    )


def _duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    return f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"
