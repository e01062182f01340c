"""scikit-learn's boosted trees and linear model, with their default settings."""

from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler


def predictions(train, test, is_number, seed):
    """Each one's numbers or probabilities for `test`."""
    words = train.drop(columns="outcome").select_dtypes(exclude="number")
    kinds = {name: words[name].astype("category").dtype for name in words}
    x, unseen = (part.drop(columns="outcome").astype(kinds) for part in (train, test))
    encoder = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), make_column_selector(dtype_exclude="number")),
        remainder=make_pipeline(SimpleImputer(), StandardScaler()),
        sparse_threshold=0,
    )
    trees = HistGradientBoostingRegressor if is_number else HistGradientBoostingClassifier
    linear = make_pipeline(encoder, RidgeCV() if is_number else LogisticRegression(max_iter=2000))
    return {
        name: getattr(model.fit(x, train.outcome), "predict" if is_number else "predict_proba")(
            unseen
        )
        for name, model in {"trees": trees(random_state=seed), "linear": linear}.items()
    }


def score(truth, predicted):
    """R² for numbers. For classes, the mean of each one's AUC against the rest."""
    if predicted.ndim == 1:
        return r2_score(truth, predicted)
    chances = predicted[:, 1] if predicted.shape[1] == 2 else predicted
    return roc_auc_score(truth, chances, multi_class="ovr")
