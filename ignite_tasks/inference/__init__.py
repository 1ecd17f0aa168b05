"""Running a model without training it: validation, evaluation, prediction and export."""
