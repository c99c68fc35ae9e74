"""`softmax`, `log_softmax` and `logsumexp`."""

# Pickles of release 0.3.0 name the functions here.
from softmax_xent._softmax.functional import log_softmax, logsumexp, softmax

__all__ = ["log_softmax", "logsumexp", "softmax"]
