"""A generated log of who watched which film, with tables about both. No person or film in it is real."""

from functools import cache
from random import Random
from typing import Any

import pandas as pd

FILMS, VIEWERS, VIEWINGS = 480, 1500, 20_000
_SUBJECTS = {
    "Western": "Canyon Sheriff Saddle Frontier Outlaw Prairie",
    "Science fiction": "Orbit Android Nebula Signal Colony Comet",
    "Romance": "Promise Letter Waltz Summer Kiss Wedding",
    "Crime": "Alibi Witness Heist Verdict Informer Ransom",
    "Horror": "Cellar Curse Scarecrow Crypt Fog Lodger",
    "Comedy": "Uncle Picnic Mix-up Holiday Neighbour Parrot",
    "Animation": "Otter Balloon Dragon Teapot Robot Acorn",
    "Documentary": "Glacier Harvest Reef Factory River Election",
}
_GENRES = list(_SUBJECTS)
_QUALITIES = "Last Silent Golden Broken Hidden Distant Crimson Little Endless Second"
_AGES = ("under 18", "18 to 34", "35 to 54", "over 54")
_DAYS = 360


@cache
def _film(number: int) -> dict[str, Any]:
    genre, within = _GENRES[number % len(_GENRES)], number // len(_GENRES)
    subjects = _SUBJECTS[genre].split()
    title = f"The {_QUALITIES.split()[within // len(subjects)]} {subjects[within % len(subjects)]}"
    return {"film_id": f"{number + 1:05}", "title": title, "genre": genre, "minutes": Random(number).randint(70, 160)}


@cache
def _tastes(viewer: int) -> tuple[str, int, int]:
    """Return a viewer's age and two favourite genres, of which the first goes with the age."""
    random = Random(viewer)
    age = random.randrange(len(_AGES))
    return _AGES[age], (6 - 2 * age + random.randrange(2)) % len(_GENRES), random.randrange(len(_GENRES))


def film(random: Random) -> dict[str, Any]:
    return dict(_film(random.randrange(FILMS)))


def viewer(random: Random) -> dict[str, Any]:
    number = random.randint(1, VIEWERS)
    return {"user_id": number, "age": _tastes(number)[0]}


def viewing(random: Random) -> dict[str, Any]:
    """Viewers mostly keep to their genres, and watch new films or classics. The last 50 have watched nothing."""
    user, progress = 1 + int((VIEWERS - 50) * random.random() ** 1.5), random.random()
    genre = random.choices([*_tastes(user)[1:], random.randrange(len(_GENRES))], (6, 3, 1))[0]
    released = int(FILMS // len(_GENRES) * (0.4 + 0.6 * progress))
    distance = min(int(random.expovariate(1 / 6)), released)
    within = distance if random.random() < 0.35 else released - distance
    return {
        "time": pd.Timestamp("2024-01-01") + pd.Timedelta(seconds=int(progress * _DAYS * 86_400)),
        "user_id": user,
        "film_id": _film(within * len(_GENRES) + genre)["film_id"],
    }
