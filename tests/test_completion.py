import pytest


@pytest.mark.slow
@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("ex", ["extract", "export"]),
        ("extract --max-w", ["--max-windows"]),
        ("serve --quantize i", ["int8", "int4"]),
        ("export store --format k", ["kohya"]),
    ],
)
def test_the_shell_completes_commands_flags_and_choices(hachimi, typed, offered):
    words = {"COMP_WORDS": f"hachimi {typed}", "COMP_CWORD": str(len(typed.split()))}
    assert hachimi(env={"_HACHIMI_COMPLETE": "complete_bash", **words}).stdout.split() == offered
