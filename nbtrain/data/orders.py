"""The built-in sample of orders in English and German. Both sides come from the code below.

Spelt numbers make it hard enough for compression to cost something: German puts the ones before the tens, in one word.
"""

from random import Random
from typing import Any

_ONES = (
    "one two three four five six seven eight nine ten "
    "eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen"
)
_EINER = (
    "eins zwei drei vier fünf sechs sieben acht neun zehn "
    "elf zwölf dreizehn vierzehn fünfzehn sechzehn siebzehn achtzehn neunzehn"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_ZEHNER = "zwanzig dreißig vierzig fünfzig sechzig siebzig achtzig neunzig"
_GOODS = "lamps:Lampen chairs:Stühle cups:Tassen books:Bücher ropes:Seile boxes:Kisten keys:Schlüssel bags:Taschen"
_KINDS = "red:rote small:kleine new:neue heavy:schwere cheap:billige green:grüne"
_PLACES = "Munich:München Cologne:Köln Vienna:Wien Prague:Prag Milan:Mailand Geneva:Genf"
_ORDER_VERBS = "send:schicken bring:bringen deliver:liefern"
_REASONS = "the shop is empty:der Laden leer ist,the fair begins:die Messe beginnt,the road is open:die Straße frei ist"


def _number(number: int) -> tuple[str, str]:
    """From 1 to 999."""
    if number < 20:
        return _ONES.split()[number - 1], _EINER.split()[number - 1]
    if number < 100:
        tens, ones = (_TENS.split()[number // 10 - 2], _ZEHNER.split()[number // 10 - 2]), _number(number % 10 or 1)
        return (f"{tens[0]} {ones[0]}", f"{ones[1].replace('eins', 'ein')}und{tens[1]}") if number % 10 else tens
    hundreds, rest = _number(number // 100), _number(number % 100) if number % 100 else ("", "")
    return f"{hundreds[0]} hundred {rest[0]}".strip(), f"{hundreds[1].replace('eins', 'ein')}hundert{rest[1]}"


def order(random: Random) -> dict[str, Any]:
    def one_of(pairs: str, between: str = " ") -> list[str]:
        return random.choice(pairs.split(between)).split(":")

    def item() -> list[str]:
        parts = _number(random.choice([random.randint(2, 99), random.randint(2, 999)])), one_of(_KINDS), one_of(_GOODS)
        return [" ".join(side) for side in zip(*parts, strict=True)]

    items, verb, place = [item() for _ in range(random.randint(1, 2))], one_of(_ORDER_VERBS), one_of(_PLACES)
    goods = " and ".join(english for english, _ in items), " und ".join(german for _, german in items)
    if random.random() < 0.5:
        return {
            "en": f"We must {verb[0]} {goods[0]} to {place[0]}.",
            "de": f"Wir müssen {goods[1]} nach {place[1]} {verb[1]}.",
        }
    reason = one_of(_REASONS, ",")
    return {
        "en": f"We {verb[0]} {goods[0]} to {place[0]} because {reason[0]}.",
        "de": f"Weil {reason[1]}, {verb[1]} wir {goods[1]} nach {place[1]}.",
    }
