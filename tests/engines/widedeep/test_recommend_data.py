"""How a log of events is read and split. Nothing here trains."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import nbtrain
from nbtrain.core.options import convert_given, declared
from nbtrain.data import samples
from nbtrain.data.findings import Findings
from nbtrain.engines.widedeep.options import WideDeepOptions
from nbtrain.engines.widedeep.recommend import data as recommend_data
from nbtrain.engines.widedeep.recommend.ids import UNKNOWN, Ids

LOG, FILMS = samples.make("viewings")[:3000], samples.make("films")


def read(data, **given):
    findings, values = Findings(), {"data": data, "task": "recommend", **given}
    dataset = recommend_data.read(WideDeepOptions(**convert_given(declared(WideDeepOptions), values)), findings)
    return dataset, " ".join([*findings.notes, *findings.warnings])


def events(*rows):
    return pd.DataFrame(rows, columns=["user", "item", "timestamp"])


def held(dataset):
    return sorted(zip(dataset.truth.frame["user"], dataset.truth.frame["item"], strict=True))


def test_check_finds_the_columns_and_shows_histories_by_title():
    report = nbtrain.widedeep(LOG.assign(browser="x"), task="recommend", items=FILMS, check=True)
    assert report.choices == ["--user user_id", "--item film_id", "--split-by time"]
    assert report.train_rows + report.eval_rows == len(LOG.drop_duplicates(["user_id", "film_id"]))
    assert all("⟦The " in example for example in report.examples) and len(report.examples) == 3
    assert "browser" in report.unused and "item.genre" in report.tables["Slots"]["slot"].tolist()


@pytest.mark.parametrize(
    ("user", "item"),
    [("userId", "movieId"), ("Customer ID", "StockCode"), ("visitorid", "itemid"), ("user_id:token", "item_id:token")],
)
def test_usual_names_need_no_flags(user, item):
    columns = read(LOG.rename(columns={"user_id": user, "film_id": item}).assign(session_id=1))[0].columns
    assert (columns.user, columns.item) == (user, item)


def test_the_latest_events_are_held_out_whatever_the_order_of_the_rows():
    dataset, _ = read(LOG, eval=0.3)
    firsts = LOG.sort_values("time").drop_duplicates(["user_id", "film_id"])
    trained, scored = firsts.drop(dataset.truth.frame.index), dataset.truth.frame
    assert (scored["time"] > scored["user_id"].map(trained.groupby("user_id")["time"].max())).all()
    assert scored["user_id"].nunique() == (firsts["user_id"].value_counts() > 1).sum()
    assert set(read(LOG[::-1], eval=0.3)[0].truth.frame.index) == set(scored.index)


def test_a_basket_stays_together_and_a_user_keeps_a_first_moment():
    basket_last = [("a", "x", 1), ("a", "y", 2), ("a", "z", 2)]
    one_basket, one_event = [("b", "x", 5), ("b", "y", 5)], [("c", "x", 9)]
    dataset, said = read(events(*basket_last, *one_basket, *one_event))
    assert held(dataset) == [("a", "y"), ("a", "z")] and "2 users with events at only one moment" in said
    basket_first = events(("a", "x", 1), ("a", "y", 1), ("a", "w", 1), ("a", "z", 2))
    assert held(read(basket_first, eval=0.6)[0]) == [("a", "z")]


def test_a_return_to_an_item_is_neither_held_out_nor_scored():
    log = events(("a", "x", 1), ("a", "y", 2), ("a", "x", 3), ("b", "y", 1), ("b", "z", 2))
    dataset, said = read(log)
    assert held(dataset) == [("a", "y"), ("b", "z")] and "in 1 of 5 events a user returns" in said
    assert "1 of 2 evaluation events are of items that have no event in training" in said
    dataset, said = read(log, eval=events(("a", "x", 7), ("a", "z", 8), ("a", "z", 9), ("new", "x", 9)))
    assert held(dataset) == [("a", "z"), ("new", "x")] and "2 of 4 events of --eval are not scored" in said


def test_without_times_the_order_of_the_rows_counts_unless_it_is_that_of_the_items():
    bare = LOG.sort_values("time").drop(columns="time")
    dataset, said = read(bare)
    assert "later rows are taken as later events" in said
    assert set(dataset.truth.frame.index) == set(read(LOG)[0].truth.frame.index)
    assert "has events at two times in time" in read(bare.assign(time=pd.Timestamp("2024-01-01")))[1]
    for order in (["user_id", "film_id"], ["film_id"]):
        dataset, said = read(bare.sort_values(order))
        highest = dataset.truth.frame["user_id"].map(bare.groupby("user_id")["film_id"].max())
        assert "random events of each user" in said and (dataset.truth.frame["film_id"] == highest).mean() < 0.5


def test_times_may_be_text_or_absent():
    spelt = LOG.assign(time=LOG["time"].dt.strftime("%d/%m/%Y %H:%M:%S"))
    assert set(read(spelt)[0].truth.frame.index) == set(read(LOG)[0].truth.frame.index)
    spelt.loc[:99, "time"] = None
    dataset, said = read(spelt)
    assert "100 events with no readable time" in said and dataset.truth.frame["time"].notna().all()


def test_eval_data_from_after_the_log_is_asked_about_as_of_its_end():
    is_late = LOG["time"] > LOG["time"].quantile(0.9)
    assert read(LOG[~is_late], eval=LOG[is_late])[0].log.asks_at_end
    assert not read(LOG[:2700], eval=LOG[2700:])[0].log.asks_at_end


def test_an_outcome_chooses_the_events_and_a_rating_does_not():
    unique = LOG.drop_duplicates(["user_id", "film_id"])
    marks = np.arange(len(unique)) % 4
    dataset, said = read(unique.assign(clicked=marks > 0))
    assert len(dataset.log) == (marks > 0).sum() and "whose clicked is not true" in said
    dataset, said = read(unique.assign(rating=marks + 1))
    assert len(dataset.log) == len(unique) and dataset.log.ratings.std() == pytest.approx(1, abs=0.01)
    assert "Every row counts as an event, whatever its rating" in said
    assert len(read(unique.assign(clicked=marks > 0), ignore="clicked")[0].log) == len(unique)
    kinds = unique.assign(event=np.array(["view", "Cart", "buy", "view"])[marks])
    assert len(read(kinds, label="event", positive="cart,buy")[0].log) == np.isin(marks, (1, 2)).sum()
    with pytest.raises(nbtrain.InputError, match=r"Say with --positive .* buy, cart"):
        read(kinds, label="event")


def test_ids_stay_as_the_user_has_them():
    huge = 2**64 + 1
    log = events((1.0, huge, 1), (1.0, huge + 1, 2), (np.nan, huge, 3), (2.0, None, 4))
    dataset, said = read(log)
    assert dataset.users.ids.values.tolist() == [1] and dataset.users.ids.values.dtype == np.int64
    assert dataset.items.ids.values.tolist() == [huge, huge + 1]
    assert "1 row with no user" in said and "1 row with no item" in said
    assert "too large to be exact" in read(events((1, 1e17, 1), (1, 2e17, 2)))[1]

    padded = Ids.of(pd.Series(["007", "010", "x"]))
    assert padded.find(pd.Series([7, "10", 10.0, " x", 8, None])).tolist() == [0, 1, 1, 2, UNKNOWN, UNKNOWN]
    assert Ids.of(pd.Series(["007", "07"])).find(pd.Series(["07", "7"])).tolist() == [1, UNKNOWN]
    assert Ids.of(pd.Series([5, 3])).with_more(pd.Series(["3", "9"])).values.tolist() == [3, 5, 9]


def test_files_with_double_colons_and_no_header():
    seconds = LOG["time"].astype("datetime64[s]").astype(int)
    rows = zip(LOG["user_id"], LOG["film_id"], seconds, strict=True)
    Path("ratings.dat").write_text("".join(f"{user}::{film}::{user % 5}::{time}\n" for user, film, time in rows))
    Path("movies.dat").write_text("".join(f"{row.film_id}::{row.title}::{row.genre}\n" for row in FILMS.itertuples()))
    dataset, _ = read("ratings.dat", items="movies.dat")
    assert dataset.columns.used == ["0", "1", "3", "2"]
    assert dict(zip(dataset.items.ids.values, dataset.titles(), strict=True)) == dict(
        FILMS[["film_id", "title"]].values
    )


def test_an_untidy_table_of_items():
    """pandas has read its ids as numbers, and it has a copy, a gap and too few rows."""
    lacking = LOG["film_id"].iloc[0]
    films = FILMS[FILMS["film_id"] != lacking].astype({"film_id": float}).rename(columns={"film_id": "id"})
    films = pd.concat([films, films[:1].assign(title="A copy"), films[:1].assign(id=np.nan)], ignore_index=True)
    dataset, said = read(LOG, items=films, ignore="minutes")
    assert "1 row whose id an earlier row has" in said and "1 row with no id" in said and "no row for 1 of" in said
    assert f"adds {len(FILMS) - LOG['film_id'].nunique()} items without events" in said
    titles, wanted = dataset.titles()[dataset.items.ids.find(FILMS["film_id"])], FILMS["film_id"] != lacking
    assert titles.fillna("").tolist() == FILMS["title"].where(wanted, "").tolist()
    assert [slot.name for slot in dataset.items.slots] == ["item.title", "item.genre"]


def test_limit_keeps_whole_users():
    dataset, _ = read(LOG, limit=500)
    whole = LOG[LOG["user_id"].isin(dataset.users.ids.values)]
    assert 500 <= len(whole) < 550 and len(dataset.log) == len(whole.drop_duplicates(["user_id", "film_id"]))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"task": "classify", "user": "user_id"}, "--user is for --task recommend"),
        ({"task": "recommend,classify"}, "Give it alone"),
        ({"group": "user_id"}, "--group does not go with --task recommend. Each user's latest"),
        ({"user": "usr_id"}, "no column 'usr_id' .for --user.* user_id"),
        ({"user": "film_id"}, "both film_id"),
        ({"best_by": "auc"}, "Choose from ndcg"),
        ({"positive": "1"}, "--positive needs --label"),
        ({"ignore": "genr", "items": FILMS}, "--ignore names 'genr'"),
        ({"items": FILMS.set_index("film_id")[["title"]]}, "no column with the ids in film_id.*reset_index"),
        ({"test": LOG[:50]}, "Every --test event is in"),
        ({"eval": LOG[:50]}, "Every --eval event is in"),
        ({"data": LOG.rename(columns={"user_id": "who"})}, "Which column .* is the user"),
        ({"data": LOG.drop_duplicates("user_id")}, "No user .* has two items"),
        ({"data": LOG.groupby("user_id", as_index=False)["film_id"].agg(list)}, "holds lists.*explode"),
    ],
)
def test_a_mistake_is_refused_at_once_with_its_fix(given, message):
    with pytest.raises(nbtrain.InputError, match=message):
        nbtrain.widedeep(**{"data": LOG, "task": "recommend"} | given)
