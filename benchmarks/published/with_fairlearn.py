"""fairlearn's two methods on a `Problem`, around scikit-learn's logistic regression. Both are randomised."""

import time

from fairlearn import reductions
from fairlearn.postprocessing import ThresholdOptimizer
from sklearn.linear_model import LogisticRegression

from benchmarks.published.adult_problem import BOUNDS, ROUNDING, best, load


def regression():
    return LogisticRegression(solver="newton-cholesky")


def columns(data):
    """The features and the labels. `ThresholdOptimizer` fails on float32."""
    return data.features.astype(float), data.label.astype(int)


def reduce(problem, bound, eps=0.01):
    training, start = load()[0], time.process_time()
    moment = reductions.DemographicParity if problem.criterion == "parity" else reductions.EqualizedOdds
    model = reductions.ExponentiatedGradient(regression(), moment(difference_bound=bound), eps=eps)
    model.fit(*columns(training), sensitive_features=problem.groups(training))
    seconds = time.process_time() - start

    def predict(data):
        return sum(
            weight * model.predictors_[i].predict(data.features) for i, weight in model.weights_.items() if weight
        )

    return problem.candidate(predict, seconds, f"difference_bound={bound:g}, eps={eps:g}")


def exponentiated_gradient(problem):
    """1 / eps caps the multipliers. The cap is raised where the default misses a bound."""
    models = [reduce(problem, bound) for bound in BOUNDS]
    return models + [reduce(problem, b, 0.001) for b in BOUNDS if best(models, b).gap > b + ROUNDING]


def threshold(problem, tol=None):
    training, start = load()[0], time.process_time()
    constraints = "demographic_parity" if problem.criterion == "parity" else "equalized_odds"
    model = ThresholdOptimizer(estimator=regression(), constraints=constraints, tol=tol, predict_method="predict_proba")
    model.fit(*columns(training), sensitive_features=problem.groups(training))
    seconds = time.process_time() - start

    def predict(data):
        # The public `predict` draws from these chances, and its noise would count against the gap.
        return model._pmf_predict(columns(data)[0], sensitive_features=problem.groups(data))[:, 1]

    return problem.candidate(predict, seconds, f"tol={tol}")


def threshold_optimizer(problem):
    """`tol` bounds the range of the rates, which is from one to two times the gap. Equalised odds cannot be relaxed."""
    if problem.criterion != "parity":
        return [threshold(problem)]
    return [threshold(problem, round(bound * factor, 4)) for bound in BOUNDS for factor in (1, 1.2, 1.45)]
