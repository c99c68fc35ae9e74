"""Pickles of release 0.3.0 name functions by the paths of private modules that have moved."""

import sys

from softmax_xent._cross_entropy import functional, linear_functional

sys.modules["softmax_xent._functional"] = functional
sys.modules["softmax_xent._linear.functional"] = linear_functional
