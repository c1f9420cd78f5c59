"""The text that both engines get."""

import random

from refold.basics.errors import RefoldError
from refold.storage.locate import Location, local_path

MOST_BYTES = 4 * 2**20
# Tokenizers go wrong on digits, runs of spaces, contractions, and characters of several bytes.
_LINES = (
    "The ferry left the harbour at dawn, and by noon nobody on board could see the coast.",
    "She said, \"I'm sure they'll wait, but we've no time, so DON'T stop.\"",
    "In 1987 the line carried 1234567 tonnes, or 3.14159% of 40,000,000.",
    "def mean(values):\n    total = 0\n\tfor x in values:\n        total += x  # running sum",
    "Water boils at a lower temperature on a mountain, because the air there is thinner.",
    "Der Bär überquert die Straße. Où est le café? ¡Mañana!",
    "Привет, мир. 今天天气很好。こんにちは、안녕하세요. مرحبا नमस्ते",
    "A library lends books, and a bank lends money; both of them expect to get it back.",
    "Three   spaces, a blank line\n\nand a Windows line\r\nthen camelCaseName and snake_case_name.",
    'See {"path": "/usr/local/bin", "ok": true} or <b>a@example.com</b>!!! 🦙 → ∞',
    "When the rain stopped, the children ran outside to look for the rainbow.",
)


def built_in_text(at_least_words: int = 0) -> str:
    """Return the awkward lines, followed by their words in random order until there are enough."""
    text = "\n".join(_LINES)
    words = text.split()
    more = random.Random(0).choices(words, k=max(at_least_words - len(words), 0))
    return " ".join([text, *more])


def read_text(location: Location) -> str:
    try:
        with local_path(location).open("rb") as file:
            data = file.read(MOST_BYTES + 1)
        text = data.decode("utf-8-sig") if len(data) <= MOST_BYTES else None
    except OSError as error:
        raise RefoldError(f"--text {location}: cannot be read ({error.strerror}).") from error
    except UnicodeDecodeError:
        raise RefoldError(f"--text {location}: is not UTF-8. Save it in that encoding.") from None
    if text is None:
        raise RefoldError(f"--text {location}: is over the limit of {MOST_BYTES // 2**20} MiB.")
    if not text.strip():
        raise RefoldError(f"--text {location}: is empty.")
    return text
