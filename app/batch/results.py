"""The file of results. Each is appended as it comes, so a run that is killed loses none."""

import codecs
import fcntl
import os
import shutil
import tempfile
from pathlib import Path

import msgspec

from app.batch.ledger import Ledger
from app.batch.lines import ID_PREFIX, ResultLine
from app.errors import StartupError
from app.http.sse import LINE_BREAKS

RESULT_START = f'{{"id":"{ID_PREFIX}'.encode()


class Results:
    def __init__(self, path: Path, ledger: Ledger) -> None:
        """What an earlier run has left in the file goes into the ledger."""
        self.first_failure: str | None = None  # its message
        self._path = path
        self._ledger = ledger
        # A pipe or a terminal can be neither resumed nor put in order.
        self._is_file = not path.exists() or (path.is_file() and str(path.parent) not in ("/dev", "/dev/fd"))
        self._file = path.open("a+b" if self._is_file else "ab")
        if self._is_file:
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StartupError(f"Another batch is writing to {path}. Wait for it, or stop it.") from None
            self._read_earlier()

    def close(self) -> None:
        self._file.close()

    def append(self, number: int, result: ResultLine) -> None:
        offset = self._file.seek(0, os.SEEK_END) if self._is_file else 0
        self._file.write(on_one_line(msgspec.json.encode(result)))
        self._file.flush()
        self._ledger.record(number, offset, failed=result.error is not None)
        if result.error and not self.first_failure:
            self.first_failure = result.error.message

    def put_in_order(self) -> None:
        """Leave one result for each request, in the order of the requests."""
        if not self._is_file:
            return
        path = self._path.resolve()
        descriptor, name = tempfile.mkstemp(prefix=f".{path.name}.", dir=path.parent)
        try:
            with os.fdopen(descriptor, "wb") as ordered:
                for offset in self._ledger.offsets():
                    self._file.seek(offset)
                    ordered.write(self._file.readline().removeprefix(codecs.BOM_UTF8))
                ordered.flush()
                os.fsync(descriptor)
            shutil.copymode(path, name)
            Path(name).replace(path)
        finally:
            Path(name).unlink(missing_ok=True)

    def _read_earlier(self) -> None:
        self._file.seek(0)
        offset, line = 0, b"\n"
        for line in self._file:
            try:
                if text := line.removeprefix(codecs.BOM_UTF8).strip():
                    self._recall(msgspec.json.decode(text, type=ResultLine), offset)
            except ValueError:
                is_cut_off = not line.endswith(b"\n") and RESULT_START.startswith(line[: len(RESULT_START)])
                if not is_cut_off:
                    raise self._refusal("something other than a batch's results") from None
                self._file.truncate(offset)
                return
            offset += len(line)
        if not line.endswith(b"\n"):
            self._file.write(b"\n")

    def _recall(self, result: ResultLine, offset: int) -> None:
        """Every failure is tried again, since it may have lacked only room. Most cost no work to repeat."""
        if result.error and result.id.startswith(ID_PREFIX):
            return
        number = self._ledger.number_of(result.id)
        if number is None:
            raise self._refusal(
                f"a result for {result.custom_id!r}, whose request is changed or gone, "
                "or was run with another model or other settings"
            )
        self._ledger.record(number, offset, failed=False)

    def _refusal(self, content: str) -> StartupError:
        return StartupError(f"{self._path} holds {content}. Name another file, or delete that one.")


def on_one_line(json: bytes) -> bytes:
    for line_break, escape in LINE_BREAKS.items():
        json = json.replace(line_break, escape)
    return json + b"\n"
