"""The least-squares machinery that `fit` and `labels` share."""
