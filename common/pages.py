"""Offline HTML pages, for the server's reports and the clients'."""

from pathlib import Path
from typing import Any

import jinja2

from fedsieve.common.storage.files import write_atomically

REPORT = "report.html"

_METRIC_NAMES = {"auc": "AUC", "f1": "F1", "rmse": "RMSE", "mae": "MAE"}
_METRIC_NAMES |= {
    "average_precision": "average precision",
    "calibration_error": "calibration error",
}


def write_page(folder: Path, package: str | None, template: str, **values: Any) -> None:
    """From a template in `package`, which extends this package's base.html."""
    loaders = [jinja2.PackageLoader(str(name), ".") for name in (package, __package__)]
    pages = jinja2.Environment(loader=jinja2.ChoiceLoader(loaders), autoescape=True)
    write_atomically(folder / REPORT, pages.get_template(template).render(**values).encode())


def metric_name(name: str) -> str:
    return _METRIC_NAMES.get(name, name)


def metric_text(name: str, value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.1%}" if name in ("accuracy", "recall") else f"{value:#.3g}"
