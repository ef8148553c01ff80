"""Showing a user's text on a terminal."""


def shortened(prompt: str) -> str:
    return prompt if len(prompt) <= 80 else prompt[:77] + "..."


def escaped(text: str) -> str:
    """A caption must not steer the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
