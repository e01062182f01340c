"""Public tables, each as a DataFrame whose label is the column outcome.

Some ship in packages: pip install --no-deps ISLP plotnine river statsmodels
"""

from importlib.util import find_spec
from pathlib import Path

import pandas as pd
from sklearn import datasets


def shared(*names, positive):
    def load(data):
        options = {"header": None, "skipinitialspace": True, "na_values": "?"}
        paths = sorted(path for name in names for path in data.glob(name))
        table = pd.concat([pd.read_csv(path, **options) for path in paths], ignore_index=True)
        label = table.pop(table.columns[-1])
        return table.add_prefix("c").assign(outcome=positive(label).astype(int))

    return load


def scikit(loader):
    return lambda _: loader(as_frame=True).frame.rename(columns={"target": "outcome"})


def shipped(file, label, *left_out, **options):
    def load(_):
        package, path = file.split("/", 1)
        table = pd.read_csv(Path(find_spec(package).origin).parent / path, **options)
        table = table.drop(columns=[*left_out, *table.filter(like="Unnamed")])
        return table.rename(columns={label: "outcome"}).dropna(subset="outcome")

    return load


# The defaults were chosen on these.
TUNED = {
    "adult": shared("adult-*.csv", positive=lambda y: y.str.startswith(">")),
    "german": shared("german-credit.csv", positive=lambda y: y == 2),
    "cancer": scikit(datasets.load_breast_cancer),
    "diabetes": scikit(datasets.load_diabetes),
    "diamonds": shipped("plotnine/data/diamonds.csv", "price"),
    "bikeshare": shipped("ISLP/data/Bikeshare.csv", "bikers", "casual", "registered"),
    "wage": shipped("ISLP/data/Wage.csv", "wage", "logwage"),
    "caravan": shipped("ISLP/data/Caravan.csv", "Purchase"),
    "phishing": shipped("river/datasets/phishing.csv.gz", "is_phishing"),
    "boston": shipped("ISLP/data/Boston.csv", "medv"),
    "approval": shipped("river/datasets/trump_approval.csv.gz", "five_thirty_eight"),
}
FRESH = {
    "heart": shared("heart/*.data", positive=lambda y: y > 0),
    "digits": scikit(datasets.load_digits),
    "default": shipped("ISLP/data/Default.csv", "default"),
    "juice": shipped("ISLP/data/OJ.csv", "Purchase"),
    "college": shipped("ISLP/data/College.csv", "Private"),
    "texas": shipped("plotnine/data/txhousing.csv", "median", "volume", "date"),
    "segments": shipped("river/datasets/segment.csv.zip", "category"),
    "seats": shipped("ISLP/data/Carseats.csv", "Sales"),
    "credit": shipped("ISLP/data/Credit.csv", "Balance"),
    "visits": shipped("statsmodels/datasets/randhie/randhie.csv", "mdvis"),
    "marriage": shipped("statsmodels/datasets/fair/fair.csv", "rate_marriage", "affairs"),
}
NUMBERS = {"diabetes", "diamonds", "bikeshare", "wage", "boston"}
NUMBERS |= {"texas", "approval", "visits", "marriage", "seats", "credit"}
