"""Evaluation of trained networks: holdout metrics, baselines, model selection and intervals."""
