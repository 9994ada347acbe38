"""Other libraries on tensors. It runs in a process of its own, with SCIPY_ARRAY_API=1."""

import numpy as np
import sklearn
from einops.array_api import rearrange, reduce
from scipy import fft, special, stats
from sklearn import metrics
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge
from sklearn.preprocessing import MinMaxScaler, StandardScaler

import wgpu_runtime as wr


def results(x, y, labels):
    predicted = LinearDiscriminantAnalysis().fit(x, labels).predict(x)
    return {
        "PCA": PCA(2, svd_solver="full").fit_transform(x),
        "Ridge": Ridge(solver="svd").fit(x, y).predict(x),
        "LinearDiscriminantAnalysis": predicted,
        "StandardScaler": StandardScaler().fit_transform(x),
        "MinMaxScaler": MinMaxScaler().fit_transform(x),
        "accuracy_score": metrics.accuracy_score(labels, predicted),
        "r2_score": metrics.r2_score(y, x[:, 0]),
        "roc_curve": metrics.roc_curve(labels > 0, y)[1],
        "rfft": fft.rfft(x, axis=0),
        "logsumexp": special.logsumexp(x, axis=1),
        "zscore": stats.zscore(x),
        "ttest_1samp": stats.ttest_1samp(x, 0.0).pvalue,
        "rearrange": rearrange(x, "(a b) c -> b (c a)", a=4),
        "reduce": reduce(x, "(a b) c -> b", "max", a=4),
    }


if __name__ == "__main__":
    random = np.random.default_rng(0)
    x = random.standard_normal((40, 4), np.float32) * np.float32([1, 2, 3, 4])
    arrays = x, x.sum(1) + random.standard_normal(40, np.float32), random.integers(0, 3, 40)
    expected = results(*arrays)
    with sklearn.config_context(array_api_dispatch=True):
        actual = results(*map(wr.tensor, arrays))
    for name, value in actual.items():
        assert isinstance(value, float if name.endswith("_score") else wr.Tensor), name
        np.testing.assert_allclose(np.asarray(value), expected[name], 1e-4, 1e-4, err_msg=name)
