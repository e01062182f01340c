"""`fedsieve check`, and what a site hears when it joins."""

import csv

import numpy as np
import pandas
from support import InMemory, fedsieve

from fedsieve import api


def patients(seed, count=200):
    rng = np.random.default_rng(seed)
    age, fat = rng.integers(30, 80, count), rng.normal(240, 40, count).round(2)
    ill = age + rng.normal(0, 8, count) > 55
    return pandas.DataFrame(
        {"ref": [f"{i:04}" for i in range(count)], "age": age, "fat": fat, "label": ill}
    )


def test_a_tidy_table_draws_no_warning():
    found = api.check(patients(0))
    assert found.warnings == []
    assert [column[:2] for column in found.columns] == [
        ("ref", "left out"),
        ("age", "number"),
        ("fat", "number"),
    ]


def test_the_command_names_each_oddity(tmp_path):
    frame = patients(0)
    frame.loc[:30, "fat"] = 0
    frame.assign(site="[red]north", treated=frame.label, spare=None).to_csv(
        tmp_path / "t.csv", index=False
    )
    result = fedsieve("check", "--data", tmp_path / "t.csv")
    wanted = ["200 samples (table)", "age number 30 to 79", "'fat' has the value 0"]
    wanted += ["'site' is '[red]north' in every row", "'treated' alone tells", "missing in 100%"]
    assert (result.returncode, [text for text in wanted if text not in result.stdout]) == (0, [])


def test_a_site_is_told_of_its_unlike_column_and_predictions_keep_columns(tmp_path, caplog):
    paths = [tmp_path / f"{seed}.csv" for seed in range(4)]
    for seed, path in enumerate(paths):
        frame = patients(seed)
        frame.assign(fat=frame.fat * (seed < 3)).to_csv(path, index=False)
    run = InMemory(tmp_path, data=paths, ignore=["ref"], rounds=20, audit={"enabled": False})
    run.run()
    (told,) = [line for line in caplog.messages if "unlike the other parties" in line]
    assert "'fat'" in told
    predictor = api.Predictor(run.out)
    predictor.write(paths[0], tmp_path / "out.csv", keep=["Ref", "age"])
    with (tmp_path / "out.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["Ref"] for row in rows] == patients(0).ref.tolist()
    assert [float(row["p_true"]) for row in rows] == predictor(patients(0))[:, 1].tolist()
