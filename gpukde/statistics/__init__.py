"""The statistics behind the estimators, on samples and sums alone."""
