"""Default fits straight from real tables with factors, and to tables with their groups given."""

import numpy as np
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score

from bench.quality import real, tables
from bench.table import Row
from gpukde import ConditionalDensity, KernelRegression

# The response is last.
WITH_FACTORS = {
    "AER/CPS1985": "education experience gender occupation union region wage",
    "ISLR/Wage": "age year education jobclass health maritl logwage",
    "ggplot2/diamonds": "carat cut color clarity price",
    "modeldata/ames": "Gr_Liv_Area Year_Built Neighborhood Central_Air Bldg_Type Sale_Price",
    "palmerpenguins/penguins": "flipper_length_mm species sex island body_mass_g",
    "ggplot2/mpg": "displ year drv class manufacturer hwy",
    "ISLR/Carseats": "Price CompPrice Advertising Age ShelveLoc Urban US Sales",
    "Ecdat/Computers": "speed hd ram trend cd premium price",
    "modeldata/Sacramento": "sqft beds zip type price",
    "mosaicData/Births78": "day_of_year wday births",
}


def factor_rows(backend):
    import pandas as pd

    for name, columns in WITH_FACTORS.items():
        frame = tables.frame_of(name)[columns.split()].dropna().sample(frac=1, random_state=0)[: 2 * tables.MOST_ROWS]
        X, y, old = frame.iloc[:, :-1], frame.iloc[:, -1], np.arange(len(frame)) < 0.6 * len(frame)
        texts, indicators = X.select_dtypes(exclude="number"), pd.get_dummies(X).astype(float)
        new = ~old & texts.apply(lambda column, old=old: column.isin(column[old])).all(axis=1)
        fits = [real.fitted(KernelRegression(degree=degree, backend=backend), X[old], y[old]) for degree in (0, 1)]
        ours = [model.score(X[new], y[new]) for model, _ in fits]
        line, forest = (
            r2_score(y[new], peer.fit(indicators[old], y[old]).predict(indicators[new]))
            for peer in (LinearRegression(), RandomForestRegressor(random_state=0))
        )
        ends = ConditionalDensity(backend=backend).fit(X[old], y[old]).ppf(X[new], [0.05, 0.95]).T
        note = f"R² {ours[0]:.2f}, at degree 1 {ours[1]:.2f}; least squares {line:.2f}, random forest {forest:.2f}; "
        note += f"{np.mean((ends[0] <= y[new]) & (y[new] <= ends[1])):.0%} within the conditional 90%"
        yield Row(f"Factors: {name}", max(seconds for _, seconds in fits), note=note)


def group_rows(backend):
    """The same tables and held-out groups as `real` has, but with ``groups`` passed to ``fit``."""
    densities = [table for table in tables.DENSITIES + tables.FRESH_DENSITIES if table.groups]
    responses = [table for table in tables.RESPONSES + tables.FRESH_RESPONSES if table.groups]
    yield from real.density_rows("with their groups", densities, backend, grouped=True)
    yield from real.response_rows("with their groups", responses, backend, grouped=True)


def rows(backend):
    yield from factor_rows(backend)
    yield from group_rows(backend)
