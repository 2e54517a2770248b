"""How the fields that nothing reads are told. The Jupyter server imports this, and should not pay for pandas."""

from nbtrain.core.errors import listing

UNUSED, UNUSED_FILE = "Nothing reads", "unused.json"


def unused_notes(fields: list[str]) -> list[str]:
    return (
        [f"{UNUSED} {'this field' if len(fields) == 1 else 'these fields'}: {listing(fields, 30)}."] if fields else []
    )
