"""What the estimators share: their base classes, and how rows and queries reach the sums."""
