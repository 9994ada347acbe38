"""Other libraries on tensors, against themselves on NumPy's arrays. It needs SCIPY_ARRAY_API=1.

Arguments name the cases to run. The tests run a few, since most of the time goes to new shaders.
"""

import sys

import numpy as np
import sklearn
from einops.array_api import pack, rearrange, reduce, repeat
from scipy import fft, special, stats
from sklearn import metrics, preprocessing
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.naive_bayes import GaussianNB

import wgpu_runtime as wr


def cases(x, y, labels):
    return {
        "PCA": lambda: PCA(2, svd_solver="full").fit_transform(x),
        "PCA by eigh": lambda: PCA(2, svd_solver="covariance_eigh").fit_transform(x),
        "Ridge": lambda: Ridge(solver="svd").fit(x, y).predict(x),
        "LDA": lambda: LinearDiscriminantAnalysis().fit(x, labels).predict_proba(x),
        "LogisticRegression": lambda: LogisticRegression().fit(x, labels).predict(x),
        "GaussianNB": lambda: GaussianNB().fit(x, labels).predict_proba(x),
        "StandardScaler": lambda: preprocessing.StandardScaler().fit_transform(x),
        "MinMaxScaler": lambda: preprocessing.MinMaxScaler().fit_transform(x),
        "MaxAbsScaler": lambda: preprocessing.MaxAbsScaler().fit_transform(x),
        "accuracy_score": lambda: metrics.accuracy_score(labels > 0, y > 0),
        "f1_score": lambda: metrics.f1_score(labels > 0, y > 0),
        "r2_score": lambda: metrics.r2_score(y, x[:, 0]),
        "roc_curve": lambda: metrics.roc_curve(labels > 0, y)[1],
        "rfft": lambda: fft.rfft(x, axis=0),
        "fft2": lambda: fft.fft2(x),
        "dct": lambda: fft.dct(x),
        "logsumexp": lambda: special.logsumexp(x, axis=1),
        "softmax": lambda: special.softmax(x, axis=1),
        "erf": lambda: special.erf(x),
        "zscore": lambda: stats.zscore(x),
        "skew": lambda: stats.skew(x),
        "pearsonr": lambda: stats.pearsonr(x, y[:, None]).statistic,
        "ttest_1samp": lambda: stats.ttest_1samp(x, 0.0).pvalue,
        "rearrange": lambda: rearrange(x, "(a b) c -> b (c a)", a=4),
        "reduce": lambda: reduce(x, "(a b) c -> b", "max", a=4),
        "repeat": lambda: repeat(x, "a b -> a c b", c=2),
        "pack": lambda: pack([x, y], "a *")[0],
    }


if __name__ == "__main__":
    random = np.random.default_rng(0)
    x = random.standard_normal((40, 4), np.float32) * np.float32([1, 2, 3, 4])
    arrays = x, x.sum(1) + random.standard_normal(40, np.float32), random.integers(0, 3, 40)
    on_host, on_device = cases(*arrays), cases(*map(wr.tensor, arrays))
    for name in sys.argv[1:] or on_host:
        with sklearn.config_context(array_api_dispatch=True):
            value = on_device[name]()
        assert isinstance(value, float if name.endswith("_score") else wr.Tensor), name
        np.testing.assert_allclose(np.asarray(value), on_host[name](), 1e-4, 1e-4, err_msg=name)
        print(name, "agrees")
