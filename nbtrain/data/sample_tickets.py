"""The sample of support tickets, generated from word lists. No person wrote or labelled it."""

from datetime import datetime, timedelta
from random import Random
from typing import Any

_OPENINGS = ("Hello.", "Good morning.", "Hi team.", "Sorry to bother you.", "Quick one.", "", "")
_GOODS = ("lamp", "kettle", "tent", "desk", "rug", "clock", "jacket", "chair", "guitar", "bicycle", "vase", "kite")
_WISHES = {
    "refund": (
        *("I want my money back for the {}", "Please refund the {}", "Can you reverse the charge for the {}"),
        *("I am returning the {} and expect to be repaid", "The {} is no use to me, so credit my card"),
    ),
    "damage": (
        *("The {} arrived broken", "There is a crack in the {}", "My {} fell apart on the first day"),
        *("The box was crushed and so was the {}", "The {} came with a piece snapped off"),
    ),
    "question": (
        *("Does the {} come in blue", "When will the {} be sent", "How do I clean the {}"),
        *("I need no refund, but is there a manual for the {}", "Nothing is broken, but can the {} be folded"),
    ),
}
_ENDINGS = ("Thanks", "Please reply soon", "Kind regards", "I have the receipt", "It was a gift", "I am home all week")
_URGENT_ABOVE = {"refund": 180.0, "damage": 60.0, "question": float("inf")}


def ticket(random: Random) -> dict[str, Any]:
    """A ticket is urgent above an amount that depends on what it asks, so neither the text nor the number is enough."""
    wish, amount = random.choice(list(_WISHES)), round(random.lognormvariate(4.8, 0.9), 2)
    sentence = random.choice(_WISHES[wish]).format(random.choice(_GOODS))
    return {
        "text": f"{random.choice(_OPENINGS)} {sentence}. {random.choice(_ENDINGS)}.".strip(),
        "amount": amount,
        "plan": random.choice(("free", "free", "plus", "business", None)),
        "opened": f"{datetime(2024, 1, 1) + timedelta(minutes=random.randrange(500_000)):%Y-%m-%d %H:%M}",
        "label": "urgent" if amount > _URGENT_ABOVE[wish] else "routine",
    }
