"""Does your own model pass the audit online, once aif360 has made it fair offline?

Needs the aif360 extra: pip install ".[aif360]" in a clone of fairaudit-online.
"""

from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier

import fairaudit
from fairaudit.baselines import Reweighing, ThresholdOptimizer
from fairaudit.datasets import load_adult, logistic_model

X, y = load_adult()
X, y = X[:8000], y[:8000]
model = make_pipeline(logistic_model()[0], DecisionTreeClassifier(max_depth=6, random_state=0))

methods = {
    "reweighing": "reweighing",
    "exponentiated_gradient": "exponentiated_gradient",
    "thresholds_at_parity": ThresholdOptimizer(ratio=1.0),
}
print(fairaudit.compare(X, y, group_by="sex", estimator=model, methods=methods))

# A baseline that gives scores can be given the guarantee too.
X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=0)
baseline = Reweighing(model, group_by="sex", random_state=0)
wrapped = fairaudit.OnlineSelector(baseline, group_by="sex").fit(X_train, y_train)
print("\nReweighing alone:  ", wrapped.estimator_.stream().decide_many(X_test).report)
print("In OnlineSelector: ", wrapped.select(X_test).report)
