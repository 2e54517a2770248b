"""Built-in samples, generated from word lists by the seeded code below. No person wrote or labelled them."""

import io
import math
from collections.abc import Callable
from random import Random
from typing import Any

import pandas as pd

from nbtrain.core.errors import InputError, did_you_mean, listing
from nbtrain.data import sample_events
from nbtrain.data.sample_tickets import ticket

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
SIDE = 160
_SHAPES = ("circle", "square", "triangle", "cross")
_COLOURS = {"red": "#d62828", "blue": "#1d5fd1", "green": "#2a9d3f", "yellow": "#f2b705", "black": "#202020"}
_CORNERS = ((42, 42), (118, 42), (42, 118), (118, 118))
_THINGS = (
    "soup",
    "bread",
    "coffee",
    "curry",
    "salad",
    "pasta",
    "dessert",
    "service",
    "staff",
    "terrace",
    "menu",
    "music",
)
_GOOD = (
    "lovely",
    "excellent",
    "superb",
    "wonderful",
    "delightful",
    "perfect",
    "great",
    "pleasant",
    "outstanding",
    "fine",
)
_BAD = ("awful", "dreadful", "poor", "terrible", "disappointing", "dull", "horrible", "miserable", "mediocre", "grim")
_ASIDES = (
    "We came on a Tuesday.",
    "It was raining.",
    "My sister chose the place.",
    "We sat by the window.",
    "",
    "",
    "",
)
_SYLLABLES = ("ba", "dor", "el", "fin", "ka", "lo", "mar", "ni", "os", "pel", "ra", "sun", "ta", "vi", "wen", "zo")
_ANIMALS = ("fox", "heron", "otter", "badger", "hare", "owl", "tortoise", "magpie")
_HOMES = ("by the river", "under the old oak", "behind the mill", "on the windy hill", "at the edge of the marsh")
_FINDS = ("a brass key", "a torn map", "a silver bell", "a red boot", "a jar of honey", "a paper boat")
_MORALS = (
    "A thing shared is never lost",
    "Slow feet still reach home",
    "Ask before you borrow",
    "Small friends matter",
)
_CHORES = ("clean", "mend", "store", "paint", "move", "sell", "pack", "dry")
_BELONGINGS = ("kettle", "bicycle", "tent", "guitar", "lamp", "rug", "desk", "clock", "jacket", "kite", "vase", "chair")
_USES = (
    *("boils water", "has two wheels", "we camp in", "I play songs on", "lights the room", "lies on the floor"),
    *("I write at", "tells the time", "keeps me warm", "flies on a string", "holds flowers", "I sit on"),
)
_FIRST_STEPS = (
    "clear some space",
    "look it over for damage",
    "wipe off the dust",
    "find a friend to help",
    "take a photo",
)
_TOPICS = ("sport", "travel", "food", "games")
_ENDINGS = (
    ("Good luck!", "Happy to help!", "You can do it!"),
    ("That is all.", "Then go on.", "And so forth."),
    ("Obviously?", "Why ask me?", "Is that so hard?"),
)
# English, German, and the German noun's gender: masculine, feminine or neuter.
_DOERS = (
    *(("dog", "Hund", 0), ("bird", "Vogel", 0), ("fox", "Fuchs", 0), ("cat", "Katze", 1), ("goat", "Ziege", 1)),
    *(("owl", "Eule", 1), ("child", "Kind", 2), ("horse", "Pferd", 2), ("sheep", "Schaf", 2)),
)
_OBJECTS = (
    *(("ball", "Ball", 0), ("tree", "Baum", 0), ("apple", "Apfel", 0), ("flower", "Blume", 1)),
    *(("bridge", "Brücke", 1), ("house", "Haus", 2), ("boat", "Boot", 2), ("book", "Buch", 2)),
)
_QUALITIES = (("small", "klein"), ("big", "groß"), ("old", "alt"), ("red", "rot"), ("black", "schwarz"), ("new", "neu"))
_VERBS = (("sees", "sieht"), ("finds", "findet"), ("likes", "mag"), ("paints", "malt"), ("needs", "braucht"))
_TIMES = (("", ""), ("", ""), ("today", "heute"), ("now", "jetzt"), ("sometimes", "manchmal"))


def _number(number: int) -> tuple[str, str]:
    """Spell a number from 1 to 999 in both languages."""
    if number < 20:
        return _ONES.split()[number - 1], _EINER.split()[number - 1]
    if number < 100:
        tens, ones = (_TENS.split()[number // 10 - 2], _ZEHNER.split()[number // 10 - 2]), _number(number % 10 or 1)
        return (f"{tens[0]} {ones[0]}", f"{ones[1].replace('eins', 'ein')}und{tens[1]}") if number % 10 else tens
    hundreds, rest = _number(number // 100), _number(number % 100) if number % 100 else ("", "")
    return f"{hundreds[0]} hundred {rest[0]}".strip(), f"{hundreds[1].replace('eins', 'ein')}hundert{rest[1]}"


# Spelt numbers make this hard enough for compression to cost something: German puts the ones before the tens.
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


def scene(random: Random) -> dict[str, Any]:
    """Draw one or two shapes. `boxes` says where each is, as shape, left, top, right and bottom."""
    from PIL import Image, ImageDraw

    count = random.choice((1, 2, 2))
    image = Image.new("RGB", (SIDE, SIDE), tuple(random.randint(228, 250) for _ in range(3)))
    pen, names, boxes = ImageDraw.Draw(image), [], []
    places = sorted(random.sample(range(4), count))
    for shape, colour, place in zip(
        random.sample(_SHAPES, count), random.sample(list(_COLOURS), count), places, strict=True
    ):
        x, y = (centre + random.randint(-6, 6) for centre in _CORNERS[place])
        reach, fill = random.randint(22, 30), _COLOURS[colour]
        left, top, right, bottom = box = (x - reach, y - reach, x + reach, y + reach)
        if shape == "triangle":
            pen.polygon([(left, bottom), (right, bottom), (x, top)], fill)
        elif shape == "cross":
            pen.rectangle((left, y - 7, right, y + 7), fill)
            pen.rectangle((x - 7, top, x + 7, bottom), fill)
        else:
            (pen.ellipse if shape == "circle" else pen.rectangle)(box, fill)
        names.append(f"a {colour} {shape}")
        boxes.append([shape, *box])
    captions = [f"{names[0]} on its own"] if count == 1 else [" and ".join(names), " and ".join(reversed(names))]
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return {"image": buffer.getvalue(), "caption": captions, "boxes": boxes}


def _shape(random: Random) -> dict[str, Any]:
    while len((drawn := scene(random))["boxes"]) > 1:
        pass
    return {"image": drawn["image"], "label": drawn["boxes"][0][0]}


def _remark(random: Random, thing: str, good: bool) -> str:
    if random.random() < 0.25:
        return (
            f"the {thing} was {random.choice(('not', 'far from', 'hardly'))} {random.choice(_BAD if good else _GOOD)}"
        )
    return f"the {thing} was {random.choice(('', '', 'really ', 'quite '))}{random.choice(_GOOD if good else _BAD)}"


def _review(random: Random) -> dict[str, Any]:
    """Negation flips a remark and "mixed" needs two of them, so counting words is not enough."""
    label = random.choice(("positive", "positive", "negative", "negative", "mixed"))
    verdicts = random.sample((True, False), 2) if label == "mixed" else [label == "positive"] * random.choice((1, 2))
    remarks = [_remark(random, thing, good) for thing, good in zip(random.sample(_THINGS, 2), verdicts, strict=False)]
    opinion = random.choice((" and ", "; ", ", while ")).join(remarks).capitalize()
    if random.random() < 0.02:  # Real labels are noisy too.
        label = random.choice(("positive", "negative", "mixed"))
    before, after = random.sample(_ASIDES, 2)
    return {"text": f"{before} {opinion}. {after}".strip(), "label": label}


def _rating(random: Random) -> dict[str, Any]:
    verdicts = [random.random() < 0.5 for _ in range(3)]
    remarks = [_remark(random, thing, good) for thing, good in zip(random.sample(_THINGS, 3), verdicts, strict=True)]
    return {
        "text": ", ".join(remarks).capitalize() + ".",
        "score": round(1 + 1.3 * sum(verdicts) + random.gauss(0, 0.2), 2),
    }


def _made_up_name(random: Random) -> str:
    return "".join(random.choices(_SYLLABLES, k=3)).capitalize()


def _trip(random: Random) -> dict[str, Any]:
    """People and places have made-up names of one style, so only the sentence tells them apart."""
    pattern = random.choice(
        (
            "PERSON flew from PLACE to PLACE on Monday .",
            "The train to PLACE was late , so PERSON walked .",
            "PERSON met PERSON at a market in PLACE .",
            "Nobody told PERSON that the ferry had left .",
            "It rained all week in PLACE .",
        )
    )
    tokens, tags = [], []
    for slot in pattern.split():
        is_entity = slot in ("PERSON", "PLACE")
        words = [_made_up_name(random) for _ in range(random.choice((1, 1, 2)))] if is_entity else [slot]
        tokens += words
        tags += [f"{'I' if position else 'B'}-{slot.lower()}" if is_entity else "O" for position in range(len(words))]
    return {"tokens": tokens, "tags": tags}


def _fable(random: Random) -> dict[str, Any]:
    (hero, friend), find = random.sample(_ANIMALS, 2), random.choice(_FINDS)
    thing = find.split()[-1]
    ending = random.choice((f"carried the {thing} home together", f"traded the {thing} for supper", f"hid the {thing}"))
    return {
        "text": f"Once a {hero} lived {random.choice(_HOMES)}. One {random.choice(('morning', 'evening', 'winter'))} "
        f'the {hero} found {find}. "Whose {thing} is this?" asked the {hero}. "Not mine," said the {friend}. '
        f"So the {hero} and the {friend} {ending}. Moral: {random.choice(_MORALS)}.".replace(" a o", " an o")
    }


def _mentions(random: Random) -> dict[str, Any]:
    """A review is about any of three things, or about none."""
    things = random.sample(_THINGS, random.choice((0, 1, 2, 2, 3)))
    remarks = ", and ".join(_remark(random, thing, random.random() < 0.5) for thing in things).capitalize()
    kinds = {"service": "service", "staff": "service", "terrace": "setting", "music": "setting"}
    text = " ".join(filter(None, [random.choice(_ASIDES[:4]), remarks and f"{remarks}.", random.choice(_ASIDES)]))
    return {"text": text, "labels": sorted({kinds.get(thing, "food") for thing in things})}


def _question(random: Random) -> dict[str, Any]:
    """One question in five asks for what the story does not tell."""
    hero, friend = random.sample(_ANIMALS, 2)
    home, find = random.choice(_HOMES), random.choice(_FINDS)
    facts = {
        f"Where did the {hero} live?": (f"The {hero} lived {home}.", home),
        f"What did the {hero} find?": (f"One morning the {hero} found {find}.", find),
        f"Who came to see the {hero}?": (f"In the evening the {friend} came by.", friend),
    }
    question = random.choice(list(facts))
    told = [asked for asked in random.sample(list(facts), 3) if asked != question or random.random() < 0.8]
    context = " ".join([random.choice(_ASIDES[:4]), *(facts[asked][0] for asked in told)])
    return {"context": context, "question": question, "answer": facts[question][1] if question in told else ""}


def _summary(random: Random) -> dict[str, Any]:
    story = _fable(random)["text"]
    hero, find = story.split()[2], next(find for find in _FINDS if find in story)
    return {"text": story, "summary": f"The {hero} found {find}. {story.partition('Moral: ')[2]}"}


def _search(random: Random) -> dict[str, Any]:
    """A query describes its thing, and the passage only names it, so matching words is not enough."""
    number, verb = random.randrange(len(_BELONGINGS)), random.choice(_CHORES)
    opening = random.choice(("How do I", "Best way to", "Help me", "I need to", "Who can", "Tips to", "Where to"))
    return {
        "query": f"{opening} {verb} the thing that {_USES[number]}",
        "positive": f"To {verb} a {_BELONGINGS[number]}, first {_FIRST_STEPS[number % len(_FIRST_STEPS)]}.",
    }


def _preference(random: Random) -> dict[str, Any]:
    """Both replies give the same advice, and the better one ends more kindly."""
    verb, thing, step = random.choice(_CHORES), random.choice(_BELONGINGS), random.choice(_FIRST_STEPS)
    question = random.choice(
        ("How do I {} my {}?", "What is the best way to {} a {}?", "Can you help me {} an old {}?")
    )
    advice = f"To {verb} the {thing}, first {step}."
    better, worse = (random.choice(_ENDINGS[tone]) for tone in random.choice(((0, 1), (0, 2), (1, 2), (1, 2))))
    return {
        "prompt": f"{random.choice(('', 'Hello! ', 'Quick question. ', 'I am stuck. '))}{question.format(verb, thing)}",
        "chosen": f"{advice} {better}",
        "rejected": f"{advice} {worse}",
    }


def _sum(random: Random) -> dict[str, Any]:
    first, second = random.randint(1, 49), random.randint(1, 49)
    return {"question": f"What is {first} + {second}?", "answer": first + second}


def _impression(random: Random) -> dict[str, Any]:
    """Ads differ in appeal, and each does best on sites of its own topic: a pattern that no linear model can learn."""
    user, ad, site = int(1000 * random.random() ** 2), int(80 * random.random() ** 1.5), random.randrange(10)
    topic, position = _TOPICS[ad % len(_TOPICS)], random.choice((1, 1, 2, 3, 4, 6))
    interests = random.sample(_TOPICS, random.randrange(3))
    device = random.choice(("phone", "phone", "laptop", "tablet", None))
    logit = math.sin(ad * 12.9) + 0.6 * math.sin(user * 7.7) - 0.25 * position + 0.3 * (device == "phone") - 1.9
    logit += 2.5 * (ad % len(_TOPICS) == site % len(_TOPICS)) + 1.2 * (topic in interests)
    return {
        "impression_id": f"{random.getrandbits(48):012x}",
        "user_id": 10**15 + user * 7919,
        "ad": f"{topic}-{ad}",
        "site": f"{_TOPICS[site % len(_TOPICS)]}-site-{site}",
        "device": device,
        "interests": interests,
        "position": position,
        "clicked": int(random.random() < 1 / (1 + math.exp(-logit))),
    }


def _phrase(random: Random) -> dict[str, Any]:
    """German needs gender and case, and puts the verb second even after an opening adverb."""

    def noun_phrase(nouns: tuple[tuple[str, str, int], ...], case: int) -> tuple[str, str]:
        (noun, german, gender), (quality, stem) = random.choice(nouns), random.choice(_QUALITIES)
        article = (("der", "die", "das"), ("den", "die", "das"))[case][gender]
        if random.random() < 0.4:
            return f"the {noun}", f"{article} {german}"
        return f"the {quality} {noun}", f"{article} {stem}{'en' if article == 'den' else 'e'} {german}"

    who, what, verb = noun_phrase(_DOERS, 0), noun_phrase(_DOERS + _OBJECTS, 1), random.choice(_VERBS)
    when = random.choice(_TIMES)
    english = f"{when[0]} {who[0]} {verb[0]} {what[0]}.".strip()
    german = f"{when[1]} {verb[1]} {who[1]} {what[1]}." if when[0] else f"{who[1]} {verb[1]} {what[1]}."
    return {"en": english[0].upper() + english[1:], "de": german[0].upper() + german[1:]}


SAMPLES: dict[str, tuple[Callable[[Random], dict[str, Any]], int]] = {
    "reviews": (_review, 4000),
    "ratings": (_rating, 3000),
    "tickets": (ticket, 1500),
    "shapes": (_shape, 200),
    "trips": (_trip, 1500),
    "fables": (_fable, 600),
    "mentions": (_mentions, 2000),
    "questions": (_question, 1200),
    "summaries": (_summary, 600),
    "searches": (_search, 600),
    "preferences": (_preference, 900),
    "sums": (_sum, 2000),
    "clicks": (_impression, 40_000),
    "viewings": (sample_events.viewing, sample_events.VIEWINGS),
    "films": (sample_events.film, sample_events.FILMS),
    "viewers": (sample_events.viewer, sample_events.VIEWERS),
    "scenes": (scene, 700),
    "phrases": (_phrase, 3000),
    "orders": (order, 4000),
}


def make(name: str) -> pd.DataFrame:
    if name not in SAMPLES:
        raise InputError(f"There is no sample:{name}.{did_you_mean(name, SAMPLES)} The samples: {listing(SAMPLES)}.")
    make_row, rows = SAMPLES[name]
    random = Random(0)
    by_text: dict[str, dict[str, Any]] = {}
    while len(by_text) < rows:
        row = make_row(random)
        by_text.setdefault(str(next(iter(row.values()))), row)
    return pd.DataFrame(list(by_text.values()))
