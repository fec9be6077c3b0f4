"""The `--output` of `stepgraph generate`: a line for each reply, which a later run can add to.

Users store these files. So a new key leaves the version alone, and a change of meaning, or of how
a job's digests are made, raises it.
"""

import fcntl
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import stepgraph as sg
from stepgraph.tools.cli.json_lines import numbered_lines, parsed_object

FORMAT, VERSION = "stepgraph-replies", 1
_OTHER_JOB = {
    "input": "to other prompts",
    "model": "of another model, or of other weights or tokenizer files",
    "settings": (
        "made with another --system, --raw, --max-tokens, --temperature, --top-k, --top-p, "
        "--seed, --stop, --max-length, --dtype or other flag that changes a reply"
    ),
}
_DIGEST_CHARACTERS = 12
_ADVICE = "It is left as it is: give another --output"


class RepliesFile:
    """Reads the replies that `file` already has, and changes it only once they prove this job's.

    `file` is open to read and append, and `job` has a digest for each key of `_OTHER_JOB`.
    """

    def __init__(self, path: Path, file: IO[bytes], job: dict[str, str], prompts: int) -> None:
        self.count = self.errors = 0
        self._path, self._file, self._prompts = path, file, prompts
        self._job = {key: job[key][:_DIGEST_CHARACTERS] for key in _OTHER_JOB}
        self._head = {"format": FORMAT, "version": VERSION, "job": self._job}
        self._answered = bytearray(prompts // 8 + 1)  # a bit for each prompt
        with suppress(OSError):  # some clusters' file systems have no locks
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(f"another run is writing {path}") from None
        self._read()

    def __contains__(self, index: int) -> bool:
        return bool(self._answered[index // 8] >> index % 8 & 1)

    def add(self, index: int, name: Any, request: sg.Request) -> None:
        """`name` is the prompt's "id"."""
        reply = {
            "index": index,
            "id": name,
            "text": request.text,
            "tokens": request.tokens,
            "reason": request.reason,
            "prompt_length": len(request.prompt_tokens),
        }
        for key in "logprobs", "top_logprobs", "prompt_logprobs":
            if (values := getattr(request, key)) is not None:
                reply[key] = values
        self._write(json.dumps(self._head | reply).encode() + b"\n")
        self._count(index, request.reason)

    def _write(self, raw: bytes) -> None:
        """Past the file's buffer, so that a killed run loses at most this line."""
        try:
            while raw:
                raw = raw[os.write(self._file.fileno(), raw) :]
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self._path)) from None

    def _count(self, index: int, reason: object) -> None:
        self._answered[index // 8] |= 1 << index % 8
        self.count += 1
        self.errors += reason == "error"

    def _read(self) -> None:
        ended = True
        for where, line in numbered_lines(self._file, self._path):
            ended = line.endswith((b"\n", b"\r"))
            try:
                reply = parsed_object(line, where)
            except ValueError as error:
                if ended or not self._could_begin_a_reply(line):
                    raise ValueError(f"{error}. {_ADVICE}") from None
                self._file.truncate(self._file.tell() - len(line))  # a run was killed here
                return
            if reply is not None:
                self._check(reply, where)
                self._count(reply["index"], reply.get("reason"))
        if not ended:
            self._write(b"\n")

    def _could_begin_a_reply(self, line: bytes) -> bool:
        head = json.dumps(self._head).encode().removesuffix(b"}")
        return head.startswith(line) or line.startswith(head)

    def _check(self, reply: dict[str, Any], where: str) -> None:
        version, job, index = (reply.get(key) for key in ("version", "job", "index"))
        if reply.get("format") != FORMAT or type(version) is not int or not isinstance(job, dict):
            raise ValueError(f"{where} is not a reply of stepgraph generate. {_ADVICE}")
        if version != VERSION:
            raise ValueError(
                f"{where} has format version {version}, but this stepgraph writes version "
                f"{VERSION}: upgrade stepgraph to go on with it"
            )
        for key, other in _OTHER_JOB.items():
            if job.get(key) != self._job[key]:
                raise ValueError(f"{self._path} holds replies {other}. {_ADVICE}")
        if type(index) is not int or not 0 <= index < self._prompts:
            raise ValueError(f"{where}: index is missing or damaged: got {index!r:.60}")
        if index in self:
            raise ValueError(f"{where} is a second reply with the index {index}: remove one")
