"""An open file in `loans/`, where each write is one message and is safe to repeat."""

from uemfs.client.files import SessionFile
from uemfs.ninep.blocking import BlockingFile


class MessageFile(SessionFile):
    def send(self, message: bytes) -> None:
        self._repeat(lambda file: file.write(message))

    def ask(self, request: bytes) -> bytes:
        def attempt(file: BlockingFile) -> bytes:
            file.write(request)
            return file.read(0, file.max_io)

        return self._repeat(attempt)
