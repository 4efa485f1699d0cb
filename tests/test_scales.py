"""Columns as they come: text, categories, times, and log and asinh scales."""

import datetime
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import ndtr
from sklearn.model_selection import GridSearchCV, GroupKFold

import gpukde
from gpukde import KernelDensity, KernelRegression
from tests import oracle

SIZES = ["small", "medium", "large"]
START = np.datetime64("2024-03-01T00:00", "us")
HOUR = np.timedelta64(1, "h")


@pytest.fixture
def plain(rng):
    """Days, a nominal factor's numbers, an ordinal one's, and y."""
    days, shop, size = rng.integers(0, 40, 80), rng.integers(0, 3, 80), rng.integers(0, 3, 80)
    return np.c_[days, shop, size].astype(float), np.sin(days / 5) + shop + size


def frames(X):
    dates, shops = START + (X[:, 0] * 24).astype(int) * HOUR, np.array(["a", "b", "c"])[X[:, 1].astype(int)]
    sizes = np.array(SIZES)[X[:, 2].astype(int)]
    table = pd.DataFrame({"day": dates, "shop": shops, "size": pd.Categorical(sizes, SIZES, ordered=True)})
    yield table
    yield table.astype({"shop": "category", "day": "M8[ns]"})
    yield table.assign(shop=table.shop.astype(object), day=table.day.dt.date)
    yield pa.Table.from_pandas(table)
    polars = pl.DataFrame({"day": dates, "shop": shops, "size": pl.Series(sizes, dtype=pl.Enum(SIZES))})
    yield polars
    yield polars.with_columns(pl.col("day").dt.date(), pl.col("shop").cast(pl.Categorical))


def test_each_librarys_own_types_set_the_scales(backend, plain):
    X, y = plain
    expected = KernelRegression([2, 0.2, 0.4], scales=["linear", "nominal", "ordinal"]).fit(X, y).predict(X)

    for fitted in frames(X):
        model = KernelRegression({"day": pd.Timedelta(hours=48), "shop": 0.2, "size": 0.4}, backend=backend).fit(
            fitted, y
        )
        assert_allclose(model.bandwidth_, [2, 0.2, 0.4])
        for asked in frames(X):
            assert_allclose(model.predict(asked), expected, atol=1e-5)


def test_a_grid_and_draws_come_in_the_columns_own_types(plain):
    for frame in frames(plain[0]):
        model = KernelDensity([2, 0.2, 0.4]).fit(frame)
        grid, draws = model.pdf_grid({"day": 90, "shop": ["c", "a"]}), model.sample(50, 0)

        assert (grid.axes[0].dtype.kind, list(grid.axes[1]), list(grid.axes[2])) == ("M", ["c", "a"], SIZES)
        assert_allclose(model.pdf_grid(list(grid.axes)).values, grid.values)
        assert "shop: c to a" in repr(grid) and grid.to_xarray().sel(shop="a", size="large").shape == (90,)
        assert type(draws) is type(frame) and (model.pdf(draws) > 0).all()


def test_an_ordinal_level_with_no_rows_keeps_its_place():
    frame = pd.DataFrame({"size": pd.Categorical(["small", "large"], SIZES, ordered=True)})

    found = KernelRegression(0.5).fit(frame, [0, 1]).predict(pd.DataFrame({"size": SIZES}))

    assert_allclose(found, [0.2, 0.5, 0.8])


def test_arrays_and_lists_of_text_are_factors_by_their_scales():
    rows = [[0.5, "a"], [0.7, "b"], [0.9, "b"]]

    for X in (rows, np.array(rows, dtype=object), np.array(rows)):
        model = KernelRegression([10.0, 0], scales=["linear", "nominal"]).fit(X, [1, 2, 4])
        assert_allclose(model.predict([[0.8, "b"], [0.8, "a"]]), [3, 1])


def test_large_identifiers_stay_distinct():
    ids = pd.DataFrame({"id": [2**60, 2**60 + 1]})

    assert_allclose(KernelRegression(0, scales="nominal").fit(ids, [1, 2]).predict(ids), [1, 2])


@pytest.mark.parametrize("scale", ["log", "asinh"])
def test_a_curved_scale_gives_results_in_the_datas_units(backend, rng, scale):
    x = rng.lognormal(3, 1.5, 301) * (rng.choice([-1, 1], 301) if scale == "asinh" else 1)
    q, divisor = np.array([0.5, 30, 2000]), np.median(abs(x))
    even = np.log if scale == "log" else lambda v: np.arcsinh(v / divisor)
    slope = 1 / q if scale == "log" else 1 / np.hypot(q, divisor)
    model, shares = (
        KernelDensity(0.3, scales=scale, backend=backend).fit(x),
        ndtr((even(q)[:, None] - even(x)) / 0.3).mean(axis=1),
    )
    fit = KernelRegression(0.3, degree=1, scales=scale, backend=backend).fit(x, 2 * even(x))

    assert_allclose(model.pdf(q), np.exp(oracle.log_density(even(q), even(x), 0.3)) * slope, rtol=1e-5)
    assert_allclose(model.pdf_grid(q).values, model.pdf(q), rtol=1e-5)
    assert_allclose(model.cdf(q), shares, atol=1e-5)
    assert_allclose(model.ppf(shares[:2]), q[:2], rtol=1e-3)
    assert_allclose((model.sample(20_000, 0) <= q).mean(axis=0), shares, atol=0.01)
    assert_allclose((model.pdf(model.sample(20_000, 1)) >= model.level(0.8)).mean(), 0.8, atol=0.01)
    assert_allclose(fit.gradient(q[:2])[:, 0], 2 * slope[:2], rtol=1e-3)
    left_out = [KernelDensity(0.3).fit(np.delete(even(x), k)).score_samples(even(x[k]))[0] for k in range(301)]
    jacobian = -np.log(x if scale == "log" else np.hypot(x, divisor))
    assert_allclose(model.cv_scores(0.3, "mlcv"), np.mean(left_out + jacobian), atol=1e-4)


def test_a_log_density_is_zero_outside_its_scale_and_its_cells_hold_its_mass(backend, rng):
    x = rng.lognormal(0, 2, 400)
    model = KernelDensity(0.02, scales="log", bounds=(0, x.max()), backend=backend).fit(x)
    grid = model.pdf_grid(12)
    edges = np.sqrt(grid.axes[0][1] / grid.axes[0][0]) ** np.array([[-1], [1]]) * grid.axes[0]

    assert_array_equal([model.pdf([-1, 0, 2 * x.max()]), model.pdf_grid([-2.0, -1, 0]).values], 0)
    assert_array_equal(model.cdf([-1, 0]), 0)
    assert model.score_samples([0]) == -np.inf
    assert grid.averaged and grid.values @ (edges[1] - edges[0]) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(
    "width", [np.timedelta64(36, "h"), np.timedelta64(129600 * 10**9, "ns"), datetime.timedelta(1.5), 1.5]
)
def test_a_density_of_dates_is_per_day(backend, rng, width):
    hours = rng.integers(0, 500, 100)
    dates, numbers = START + hours * HOUR, KernelDensity(1.5, bounds=(0, None)).fit(hours / 24)

    model = KernelDensity(width, bounds=(datetime.date(2024, 3, 1), None), backend=backend).fit(pd.DatetimeIndex(dates))

    assert_allclose(model.pdf(list(dates[:5])), numbers.pdf(hours[:5] / 24), rtol=1e-5)
    assert_allclose(model.cdf(dates[0]), numbers.cdf(hours[0] / 24), atol=1e-5)
    assert_allclose((model.ppf([0.3]) - START) / HOUR, 24 * numbers.ppf([0.3]), rtol=1e-4)
    assert_allclose((model.sample(5, 0) - START) / HOUR, 24 * numbers.sample(5, 0), atol=1e-6)
    for criterion in ("lscv", "mlcv"):
        assert_allclose(model.cv_scores([width], criterion), numbers.cv_scores([1.5], criterion), rtol=1e-4)


def test_times_of_day_and_daily_dates_are_in_hours(rng):
    minutes = (rng.normal(1380, 90, 300) % 1440).astype(int)
    numbers = KernelDensity(periods=24).fit(minutes / 60)
    dates = START + minutes.astype("m8[m]") + rng.integers(0, 99, 300) * 24 * HOUR

    for X, period in ((dates, 24 * HOUR), (dates, 1), ([datetime.time(*divmod(m, 60)) for m in minutes], 24)):
        model = KernelDensity(periods=period).fit(X)
        grid = model.pdf_grid(49)
        assert_allclose(model.bandwidth_, numbers.bandwidth_, rtol=0.02)
        assert_allclose(grid.axes[0] / HOUR, np.arange(49) / 2)
        assert_allclose(
            grid.values, KernelDensity(model.bandwidth_, periods=24).fit(minutes / 60).pdf(np.arange(49) / 2), rtol=1e-4
        )


def test_a_row_one_bandwidth_away_is_outside_and_slopes_are_per_day():
    dates, y = START + np.arange(50) * HOUR, np.arange(50.0)

    assert_allclose(KernelRegression(HOUR, kernel="rectangular").fit(dates, y**2).predict(dates), y**2, atol=1e-9)
    assert_allclose(KernelRegression(0.1, degree=1).fit(dates - START, y).gradient(dates[:3] - START), 24, rtol=1e-4)
    assert_allclose(gpukde.KNeighborsRegressor(2).fit(dates, y).kneighbors(dates[:1])[0], [[0, 1 / 24]])


def zoned_forms(dates):
    tokyo = pd.DatetimeIndex(dates, tz="UTC").tz_convert("Asia/Tokyo")
    series = pd.Series(tokyo.tz_convert("America/Lima"))
    return [tokyo, series, pl.from_pandas(series), pa.chunked_array([series]), list(tokyo.to_pydatetime())]


def test_times_with_a_zone_and_times_without_do_not_mix():
    dates, y = START + np.arange(4) * HOUR, np.arange(4.0)
    zoned, naive = zoned_forms(dates), [dates, pd.Series(dates), pl.Series(dates), dates.tolist()]

    for alike, others, word in ((zoned, naive, "without"), (naive, zoned, "with")):
        for fitted in alike:
            model = KernelRegression(HOUR, kernel="rectangular").fit(fitted, y)
            assert_allclose([model.predict(asked) for asked in alike], [y] * len(alike), atol=1e-9)
            for asked in (*others, others[0][0], [alike[-1][0], others[-1][0]]):
                with pytest.raises(ValueError, match=f"X holds times {word} a zone in column 0"):
                    model.predict(asked)
    with pytest.raises(ValueError, match="grid holds times without a zone"):
        KernelDensity(HOUR).fit(zoned[0]).pdf_grid(dates)
    with pytest.raises(ValueError, match="bounds holds times without a zone"):
        KernelDensity(HOUR, bounds=(START, None)).fit(zoned[0])
    with pytest.raises(ValueError, match="y holds times without a zone"):
        gpukde.ConditionalDensity([1, HOUR]).fit(y, zoned[0]).pdf(y, dates)
    with pytest.raises(ValueError, match="Some times in column 0 have a zone"):
        KernelDensity(HOUR).fit([zoned[-1][0], naive[-1][1]])


def test_a_model_of_times_with_a_zone_gives_such_times_and_takes_them_back():
    dates = START + np.arange(4) * HOUR
    naive, times = KernelDensity(HOUR).fit(dates), zoned_forms(dates)[0]

    for X in (times, pd.DataFrame({0: times})):
        model = pickle.loads(pickle.dumps(KernelDensity(HOUR).fit(X)))
        assert_allclose(model.pdf(model.sample(5, 0)), naive.pdf(naive.sample(5, 0)))
        assert_allclose(model.pdf_grid(model.pdf_grid(30).axes).values, naive.pdf_grid(30).values)
        assert abs(model.ppf([0.5])[0] - times.mean()) < datetime.timedelta(seconds=1)


def test_a_time_of_day_with_a_zone_counts_in_utc():
    dates, zone = zoned_forms(START + np.arange(24) * HOUR)[0], datetime.timezone(datetime.timedelta(hours=9))
    model = KernelRegression(HOUR, kernel="rectangular", periods=1).fit(dates, np.arange(24.0))

    assert_allclose([model.predict([datetime.time(8, tzinfo=zone)]), model.predict([23 * HOUR])], 23)
    with pytest.raises(ValueError, match="times without a zone"):
        model.predict([datetime.time(8)])


TABLE = pd.DataFrame({"price": [1.0, 2, 3, 5], "shop": list("abab"), "day": START + np.arange(4) * HOUR})
WIDTHS = [1, 0.5, 1]
MONTHS = pd.period_range("2024-03", periods=4, freq="M")


@pytest.mark.parametrize(
    ("settings", "groups", "queries", "message"),
    [
        ({}, None, TABLE.assign(shop="z"), "'z' in column 'shop', a level not seen in fit. Its levels are 'a', 'b'"),
        ({"scales": {"price": "nominal"}}, None, TABLE.assign(price=4), "has 4 in column 'price', a level not seen"),
        ({"scales": {"price": "log"}}, None, TABLE.assign(price=-2), "-2 in column 'price', whose log scale"),
        ({}, None, TABLE.assign(day=1.0), "holds numbers in column 'day', and the model was fitted with dates"),
        ({}, None, TABLE.assign(day="2024-03-01"), "text such as '2024-03-01' in column 'day'.* pandas.to_datetime"),
        ({}, None, TABLE.assign(day=MONTHS), "periods in column 'day', such as 2024-03, .*to_timestamp"),
        ({}, None, TABLE.assign(price=TABLE.day), "holds dates in column 'price'"),
        ({}, pd.Series(["x"] * 4, name="firm"), None, "column 'firm'. has the one value 'x'"),
        ({}, [1, 2, None, 1], None, "groups has a missing value, first in row 2"),
        ({}, [1, 2], None, "groups has 2 rows but X has 4"),
        ({"scales": {"day": "log"}}, None, None, "column 'day' holds dates"),
        ({"scales": {"shop": "log"}}, None, None, "column 'shop'"),
        ({"scales": "logs"}, None, None, "scales must be among"),
        ({"scales": ["log"]}, None, None, "one for each of the 3 columns"),
        ({"bandwidth": 2}, None, None, "column 'shop', a factor, must be a number from 0 .* got 2"),
        ({"bandwidth": [HOUR, 0.5, HOUR]}, None, None, "duration for column 'price', which holds numbers"),
        ({"periods": {"shop": 2}}, None, None, "periods cannot be set for column 'shop'"),
        ({"periods": {"price": HOUR}}, None, None, "duration for column 'price'"),
        ({"bandwidth": gpukde.Nearest(2)}, None, None, "a factor cannot be combined with"),
        (
            {"bandwidth": "auto", "bandwidth_form": "scalar"},
            None,
            None,
            "times or places beside numbers cannot be combined",
        ),
    ],
)
def test_a_mistake_names_its_column_and_value(settings, groups, queries, message):
    with pytest.raises(ValueError, match=message):
        KernelRegression(**{"bandwidth": WIDTHS, **settings}).fit(TABLE, TABLE.price, groups=groups).predict(queries)


def test_pandas_periods_are_refused_with_their_remedy_unless_they_are_levels():
    y = [1, 2, 3, 4]

    for X, response in ((MONTHS, y), (list(MONTHS), y), (TABLE.assign(day=MONTHS), y), (y, pd.Series(MONTHS))):
        with pytest.raises(ValueError, match=r"periods in .*, such as 2024-03, .*to_timestamp"):
            KernelRegression(1).fit(X, response)
    with pytest.raises(ValueError, match="periods in X, such as 2024-03"):
        KernelRegression(1).fit(MONTHS.to_timestamp(), y).predict(MONTHS[0])
    assert_allclose(KernelRegression(0, scales="ordinal").fit(MONTHS, y).predict(MONTHS), y)


def test_a_training_value_outside_its_scale_is_named_in_chunks_too(take_path, backend):
    for chunk_rows in (None, 2):
        take_path(chunk_rows=chunk_rows)
        with pytest.raises(ValueError, match="has 0 in column 'price'"):
            KernelDensity(WIDTHS, scales={"price": "log"}, backend=backend).fit(TABLE.assign(price=[1, 0, 2, 3]))


def test_a_streamed_frame_gives_what_one_in_memory_does(backend, take_path, plain):
    frame, y = next(frames(plain[0])).assign(amount=np.exp(plain[1])), plain[1]
    model = KernelRegression([3, 0.2, 0.4, 0.5], scales={"amount": "log"}, backend=backend)
    expected = model.fit(frame, y, groups=frame.day).loo_predict()
    take_path(chunk_rows=30)

    model = pickle.loads(pickle.dumps(model.fit(frame, y, groups=frame.day)))

    assert not model.model_.plan.rows.resident
    assert_allclose(model.loo_predict(), expected, atol=1e-4)


def test_groups_are_routed_as_scikit_learn_does(plain):
    (X, y), groups = plain, np.arange(80) // 8
    with sklearn.config_context(enable_metadata_routing=True):
        search = GridSearchCV(KernelRegression().set_fit_request(groups=True), {"bandwidth": [1.0]}, cv=GroupKFold(2))
        search.fit(X, y, groups=groups)

    assert_allclose(search.best_estimator_.loo_predict(), KernelRegression(1.0).fit(X, y, groups=groups).loo_predict())


@pytest.mark.parametrize("texts", [["1.5", "2.25", "?"], ["2024-01-01", "2024-01-02", "2024-02-01"]])
def test_amounts_and_dates_in_text_do_not_pass_for_names(texts):
    X = pd.DataFrame({"a": texts})

    with pytest.raises(ValueError, match="Convert it to numbers or dates"):
        KernelDensity(0.1).fit(X)
    for model in (KernelDensity(0.1, scales="nominal").fit(X), KernelDensity(0.1).fit(X.astype("category"))):
        assert_allclose(model.pdf(X), 1 / 3, rtol=1e-5)


def test_an_arrow_backed_frame_keeps_its_order(plain):
    frame = pa.Table.from_pandas(next(frames(plain[0]))).to_pandas(types_mapper=pd.ArrowDtype)

    assert list(KernelDensity([2, 0.2, 0.4]).fit(frame).pdf_grid(4).axes[2]) == SIZES


def test_y_names_the_response_unless_a_column_has_that_name(rng):
    X, price = pd.DataFrame({"x": rng.random(9)}), pd.Series(rng.lognormal(size=9), name="price")

    assert gpukde.ConditionalDensity(1.0, scales={"y": "log"}).fit(X, price).pdf(X[:1], -1.0) == 0
    with pytest.raises(ValueError, match="both a column of X and the response"):
        gpukde.ConditionalDensity(1.0, scales={"y": "log"}).fit(X.assign(y=X.x), price.to_numpy())


def test_dates_on_a_daily_axis_give_their_time_of_day():
    hours = np.array([6, 7, 8], "m8[h]")
    model = KernelDensity(1, periods=1).fit(np.datetime64("2023-05-05") + hours)
    grid = model.pdf_grid([np.datetime64("2024-01-01") + hours])

    assert list(grid.axes[0]) == list(hours)
    assert_allclose(grid.values, model.pdf(hours), rtol=1e-4)
