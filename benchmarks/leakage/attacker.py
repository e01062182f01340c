"""An outside attacker. It shares the training code with the product, and nothing of the audit."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.special import expit, log_expit
from scipy.stats import beta, binom
from sklearn.metrics import roc_auc_score, roc_curve

from fedsieve.common.data import Samples, Schema
from fedsieve.common.settings import Method
from fedsieve.common.task.alone import train_alone
from fedsieve.common.task.building import task_for
from fedsieve.common.task.evaluation import errors_of

REFERENCES = 16


def confidence(model: torch.nn.Module, samples: Samples) -> np.ndarray:
    """The logit of the probability of each sample's own label."""
    with torch.no_grad():
        outputs = model.eval()(torch.from_numpy(np.asarray(samples.x))).double()
    own = torch.from_numpy(samples.y)[:, None]
    return (outputs.gather(1, own)[:, 0] - outputs.scatter(1, own, -1e9).logsumexp(1)).numpy()


def rates(scores: np.ndarray, member: np.ndarray) -> dict[str, float]:
    false, true, _ = roc_curve(member, scores, drop_intermediate=False)
    return {
        "auc": 100 * roc_auc_score(member, scores),
        "tpr": 100 * true[false <= 0.01].max(),
        "tpr 0.1": 100 * true[false <= 0.001].max(),
        "at least": 100 * at_least(true[false <= 0.01].max(), member.sum(), (~member).sum()),
    }


def at_least(found: float, members: int, others: int) -> float:
    """A lower bound, at 95%, on the share that is truly found at 1% false positives.

    The cut is one of the others' scores, so its true false-positive rate follows a beta law. Where
    that is over 1%, the share found grows at most in step with it, since a ROC curve is concave.
    """
    above, shares = others // 100, np.arange(0, 1, 0.001)[:, None]
    widening = np.maximum(1, 100 * beta.ppf(np.arange(0.0025, 1, 0.005), above + 1, others - above))
    chances = binom.sf(round(found * members) - 1, members, np.minimum(1, shares * widening))
    return float(shares[np.argmax(chances.mean(axis=1) > 0.05), 0])


@dataclass
class Attacker:
    """It trains on random halves of `pool`, which holds every member and as many others."""

    pool: Samples
    schema: Schema
    method: Method

    @cached_property
    def seen(self) -> np.ndarray:
        rng = np.random.default_rng(self.method.seed)
        half = rng.random((REFERENCES // 2, len(self.pool))) < 0.5
        return np.concatenate([half, ~half])

    @cached_property
    def references(self) -> np.ndarray:
        return self._train(self.seen, "attacker")

    def repeating(self, shares: list[float]) -> np.ndarray:
        """References that went through the same revisions as the model."""
        kept, latest = self.seen.copy(), self.references
        usual = np.log(expit(latest).mean(axis=0, where=~self.seen))
        for cycle, share in enumerate(shares):
            scores = log_expit(latest) - usual
            for row, score in zip(kept, scores, strict=True):
                count = round(share * self.seen[0].sum())
                row[np.argsort(np.where(row, -score, np.inf))[:count]] = False
            latest = self._train(kept, f"attacker-{cycle}")
        return latest

    def best(
        self, target: np.ndarray, references: np.ndarray, judged: np.ndarray, member: np.ndarray
    ) -> dict[str, float]:
        """The better of online LiRA, with pooled variances, and RMIA's ratio, figure by figure."""
        fits = []
        for side in (self.seen, ~self.seen):
            mean = references.mean(axis=0, where=side)
            fits.append((target - mean) ** 2 / ((references - mean) ** 2).mean(where=side))
        attacks = fits[1] - fits[0], log_expit(target) - np.log(expit(references).mean(axis=0))
        found = [rates(scores[judged], member[judged]) for scores in attacks]
        return {name: max(figures[name] for figures in found) for name in found[0]}

    def _train(self, sets: np.ndarray, name: str) -> np.ndarray:
        rows = []
        for index, chosen in enumerate(sets):
            task = task_for(self.schema, self.method.model)
            *_, model = train_alone(self.method, task, self.pool[chosen], f"{name}-{index}")
            rows.append(confidence(model, self.pool))
        return np.stack(rows)


def attack_users(
    model: torch.nn.Module, pool: Samples, schema: Schema, method: Method
) -> np.ndarray:
    """Each user's scores under three attacks on a recommender, in the order of `pool.units`."""
    task, users = task_for(schema, method.model), pool.units
    half = np.random.default_rng(method.seed).random((REFERENCES // 2, len(users))) < 0.5
    seen, rows = np.concatenate([half, ~half]), []
    for index, chosen in enumerate(seen):
        *_, reference = train_alone(method, task, pool[chosen[users.index]], f"attacker-{index}")
        rows.append(users.mean(-errors_of(task, reference, pool)))
    references, target = np.stack(rows), users.mean(-errors_of(task, model, pool))
    inside, outside = (references.mean(axis=0, where=side) for side in (seen, ~seen))
    spread = (references - np.where(seen, inside, outside)).std(axis=0)
    lira = ((target - outside) ** 2 - (target - inside) ** 2) / spread**2
    return np.stack([lira, (target - outside) / spread, target - references.mean(axis=0)])
