"""A token for each character, as in nanoGPT's smallest models."""

from collections.abc import Mapping

from engine.errors import UnknownCharacter
from engine.text.tokenizer import Tokenizer


class CharacterTokenizer(Tokenizer):
    def __init__(self, ids: Mapping[str, int]) -> None:
        self._ids = ids
        self._characters = {token: character for character, token in ids.items()}
        self.size = max(self._characters) + 1
        self.unused_token_ids = [token for token in range(self.size) if token not in self._characters]
        self.added = {}
        self.special = frozenset()
        self.start = []

    def encode(self, text: str) -> list[int]:
        try:
            return [self._ids[character] for character in text]
        except KeyError as error:
            raise UnknownCharacter(error.args[0]) from None

    def encode_plain(self, text: str) -> list[int]:
        return self.encode(text)

    def token_bytes(self, token: int) -> bytes:
        return self._characters.get(token, "").encode()
